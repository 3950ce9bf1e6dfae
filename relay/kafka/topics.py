"""What a relay knows of its topics, and of whether Kafka can be reached at all.

Lookups block, so they have a thread of their own. They have their own client too: on the producer's connections they
would wait behind its records, and a slow link would look like an outage.
"""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ClusterMetadata, TopicMetadata

from relay.config.model import topic_problem
from relay.errors import SecretError
from relay.failure import Cause, Failure
from relay.kafka import errors, settings
from relay.kafka.topic import Settings, Topic
from relay.kafka.topic_settings import TopicSettings

_LOOKUP_TIMEOUT = 2
_LOOKUP_TRIES = 3  # one silent broker is not an outage
_PING_EVERY = 2
_FRESH_FOR = 5
_SETTINGS_FRESH_FOR = 2
_BAD_NEWS_FRESH_FOR = 0.25
_SERVE_EVERY = 0.5  # token refreshes are delivered only when the client is polled
_MOST_ONE_BY_ONE = 50
_LEAST_GAP = 0.005


class Topics:
    """One serves a whole process, and any thread may use it."""

    def __init__(self, properties: Mapping[str, str]) -> None:
        self._properties = properties
        self.listeners: set[Callable[[], None]] = set()  # called when there is news
        self._client: AdminClient | None = None
        self._known: dict[str, Topic] = {}
        self._settings = TopicSettings(properties, self._on_news)
        self._joined: dict[str, Topic] = {}
        self._wanted: dict[str, None] = {}
        self._wake = threading.Event()
        self._is_closed = False
        self._last_error = ""
        self._asked_at = self._vouched_at = 0.0
        self.cluster_id: str | None = None
        self.brokers = 0
        self.has_answer = False  # whether Kafka can be reached is known
        self.outage: Failure | None = None
        self.thread = threading.Thread(target=self._run, name="lookups", daemon=True)
        self.thread.start()

    def get(self, name: str, fresh_for: float = _FRESH_FOR) -> Topic | None:
        """What is known, at once. Knowledge that is missing, old or bad news is asked for again."""
        known, its_settings = self._known.get(name), self._settings.get(name)
        if known and (known.failure or known.offline or not its_settings):
            fresh_for = min(fresh_for, _BAD_NEWS_FRESH_FOR)
        if not known or time.monotonic() - known.asked_at > fresh_for:
            self._wanted[name] = None
            self._wake.set()
        if self.outage:
            return Topic(failure=self.outage)
        if known is None or known.failure:
            return known
        if self._settings.is_too_old(name):  # the topic may have become compacted
            self.settings_of(name)
            return None
        return self._with_settings(name, known, its_settings) if its_settings else self._settings.obstacle(name)

    def settings_of(self, name: str) -> Settings | None:
        """The last that were found. It asks for them again, which never creates the topic."""
        known = self._settings.get(name)
        if not known or time.monotonic() > known.asked_at + _SETTINGS_FRESH_FOR:
            self._settings.want(name)
            self._wake.set()
        return known

    def vouch(self) -> None:
        """A producer has just heard from Kafka, or has reason to wait for it. A lookup under way is no outage."""
        self._vouched_at = time.monotonic()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def _on_news(self) -> None:
        for listener in list(self.listeners):
            listener()

    def _with_settings(self, name: str, known: Topic, its_settings: Settings) -> Topic:
        """The same object for as long as nothing has changed, since it is asked for in every round."""
        joined = self._joined.get(name)
        if not (joined and joined.settings is its_settings and joined.asked_at == known.asked_at):
            joined = self._joined[name] = replace(known, settings=its_settings)
        return joined

    def _run(self) -> None:
        while not self._is_closed:
            self._wake.clear()
            self._look_up_wanted()
            if self._client is not None:
                self._settings.ask(self._client)
                self._client.poll(0)
            time.sleep(_BAD_NEWS_FRESH_FOR if self.outage else _LEAST_GAP)
            self._wake.wait(0 if self.outage or self._settings.has_questions else _SERVE_EVERY)
        self._client = None  # disposing of it can take a while

    def _look_up_wanted(self) -> None:
        names = []
        for name in list(self._wanted):
            if problem := topic_problem(name):
                self._learn(name, Topic(failure=Failure(Cause.illegal_name, problem)))
            else:
                names.append(name)
        if len(names) > _MOST_ONE_BY_ONE and not settings.creates_topics(self._properties):
            self._look_up(names, asking_for=None)
        elif names:
            for name in names:
                if self._is_closed or not self._look_up([name], asking_for=name):
                    break
        elif self.outage or time.monotonic() > self._asked_at + _PING_EVERY:
            self._look_up([], asking_for=next((name for name, topic in self._known.items() if topic.partitions), None))

    def _look_up(self, names: list[str], asking_for: str | None) -> bool:
        """Asking for no topic lists them all. False if Kafka did not answer."""
        asked_at = self._asked_at = time.monotonic()
        try:
            found = self._ask(asking_for)
        except (KafkaException, SecretError) as error:
            if self._vouched_at < asked_at:
                cause = self._last_error or errors.describe(error)
                self.outage, self.has_answer = Failure(Cause.unreachable, f"Kafka cannot be reached: {cause}"), True
                self._on_news()
            return False
        self.cluster_id, self.brokers = found.cluster_id or "", len(found.brokers)
        for name in names:
            self._learn(name, _read_topic(name, found.topics.get(name), asked_at))
        if self.outage or not self.has_answer:
            self.outage, self.has_answer = None, True
            self._on_news()
        self._last_error = ""
        return True

    def _ask(self, name: str | None, tries: int = _LOOKUP_TRIES) -> ClusterMetadata:
        if self._client is None:
            self._client = AdminClient(settings.client_settings(self._properties), error_cb=self._on_error)
        settings.renew_password(self._client, self._properties)
        try:
            return self._client.list_topics(name, timeout=_LOOKUP_TIMEOUT)
        except KafkaException:
            self._client.poll(0)  # for the error that says why
            if not self._last_error:
                self._client = None  # it would keep to the connection that has gone silent
                self._settings.forget_questions()
            if tries == 1:
                raise
        return self._ask(name, tries - 1)

    def _learn(self, name: str, topic: Topic) -> None:
        if topic.failure:
            self._settings.forget(name)  # it may come back with others
        else:
            self._settings.want(name)
        self._known[name] = topic
        self._wanted.pop(name, None)
        self._on_news()

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = error.str()


def _read_topic(name: str, found: TopicMetadata | None, asked_at: float) -> Topic:
    if found is None:  # a list of all topics leaves out those that may not be described
        return Topic(
            (), Failure(Cause.missing_topic, f"topic {name} does not exist, or may not be described"), asked_at
        )
    leaders = tuple(found.partitions[number].leader for number in sorted(found.partitions))
    in_sync = {each.id: len(each.isrs) for each in found.partitions.values() if len(each.isrs) < len(each.replicas)}
    return Topic(leaders, errors.lookup_failure(found.error, name) if found.error else None, asked_at, in_sync=in_sync)
