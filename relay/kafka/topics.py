"""What a relay knows of its topics, and of whether Kafka can be reached at all.

Lookups block, so they have a thread of their own. They have their own client too: on the producer's connections they
would wait behind its records, and a slow link would look like an outage.
"""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, TopicMetadata

from relay.config.model import topic_problem
from relay.errors import SecretError
from relay.failure import Cause, Failure
from relay.kafka import errors, settings

_LOOKUP_TIMEOUT = 2
_LOOKUP_TRIES = 2  # one silent broker is not an outage
_PING_EVERY = 2
_FRESH_FOR = 5
_BAD_NEWS_FRESH_FOR = 0.25
_SERVE_EVERY = 0.5  # token refreshes are delivered only when the client is polled
_NO_LEADER = -1


@dataclass(frozen=True)
class Topic:
    leaders: tuple[int, ...] = ()  # the broker of each partition
    failure: Failure | None = None
    asked_at: float = field(default_factory=time.monotonic)

    @property
    def partitions(self) -> int:
        return len(self.leaders)

    @cached_property
    def offline(self) -> frozenset[int]:
        return frozenset(partition for partition, leader in enumerate(self.leaders) if leader == _NO_LEADER)

    def leader(self, partition: int) -> int:
        return self.leaders[partition] if partition < self.partitions else _NO_LEADER


class Topics:
    def __init__(self, properties: Mapping[str, str], on_news: Callable[[], None] = lambda: None) -> None:
        self._properties = properties
        self._on_news = on_news
        self._client: AdminClient | None = None
        self._known: dict[str, Topic] = {}
        self._wanted: dict[str, None] = {}
        self._wake = threading.Event()
        self._is_closed = False
        self._last_error = ""
        self._vouched_until = 0.0
        self.has_answer = False  # whether Kafka can be reached is known
        self.outage: Failure | None = None
        self.thread = threading.Thread(target=self._run, name="lookups", daemon=True)
        self.thread.start()

    def get(self, name: str, fresh_for: float = _FRESH_FOR) -> Topic | None:
        """What is known, at once. Knowledge that is missing, old or bad news is asked for again."""
        known = self._known.get(name)
        if known and (known.failure or known.offline):
            fresh_for = min(fresh_for, _BAD_NEWS_FRESH_FOR)
        if not known or time.monotonic() - known.asked_at > fresh_for:
            self._wanted[name] = None
            self._wake.set()
        return Topic(failure=self.outage) if self.outage else known

    def vouch(self, until: float) -> None:
        """A producer has heard from Kafka, or has reason to wait for it: until then, silence is no outage."""
        self._vouched_until = until

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def _run(self) -> None:
        ping_at = 0.0
        while not self._is_closed:
            self._wake.clear()
            names: list[str | None] = [*self._wanted]
            if not names and (self.outage or time.monotonic() > ping_at):
                names = [next((name for name, topic in self._known.items() if topic.partitions), None)]
            for name in names:
                ping_at = time.monotonic() + _PING_EVERY
                if self._is_closed or not self._look_up(name):
                    break
            if self._client is not None:
                self._client.poll(0)
            time.sleep(_BAD_NEWS_FRESH_FOR if self.outage else 0.005)
            self._wake.wait(0 if self.outage else _SERVE_EVERY)
        self._client = None  # disposing of it can take a while

    def _look_up(self, name: str | None) -> bool:
        """With no name it only tests the connection. False if Kafka did not answer."""
        asked_at = time.monotonic()
        if name is not None and (problem := topic_problem(name)):
            self._learn(name, Topic(failure=Failure(Cause.illegal_name, problem)))
            return True
        try:
            found = self._ask(name)
        except (KafkaException, SecretError) as error:
            if self._vouched_until < asked_at:
                cause = self._last_error or errors.describe(error)
                self.outage, self.has_answer = Failure(Cause.unreachable, f"Kafka cannot be reached: {cause}"), True
                self._on_news()
            return False
        if name is not None:
            topic = found[name]
            leaders = tuple(topic.partitions[number].leader for number in sorted(topic.partitions))
            self._learn(
                name, Topic(leaders, errors.lookup_failure(topic.error, name) if topic.error else None, asked_at)
            )
        if self.outage or not self.has_answer:
            self.outage, self.has_answer = None, True
            self._on_news()
        self._last_error = ""
        return True

    def _ask(self, name: str | None, tries: int = _LOOKUP_TRIES) -> Mapping[str, TopicMetadata]:
        if self._client is None:
            self._client = AdminClient(settings.client_settings(self._properties), error_cb=self._on_error)
        settings.renew_password(self._client, self._properties)
        try:
            return dict(self._client.list_topics(name, timeout=_LOOKUP_TIMEOUT).topics)
        except KafkaException:
            self._client.poll(0)  # for the error that says why
            if tries == 1:
                raise
        return self._ask(name, tries - 1)

    def _learn(self, name: str, topic: Topic) -> None:
        self._known[name] = topic
        self._wanted.pop(name, None)
        self._on_news()

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error.str()
