"""Asks Kafka whether topics are compacted, and how large a batch they take. The answers arrive in the background."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from itertools import islice

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ConfigEntry, ConfigResource, ResourceType

from relay.failure import Cause, Failure
from relay.kafka import errors, settings
from relay.kafka.topic import Settings, Topic

_TIMEOUT = 3
_MOST_AT_ONCE = 200
_TOO_OLD_AFTER = 15
_DENIAL_HOLDS_FOR = 30  # each one is a line in the broker's log
_PATIENCE = 10  # after that long without an answer, the topic's queues say what they wait for
# Only these mean that the settings cannot be had. After any other error a compacted topic must not pass for unknown.
_WHY_UNREAD = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "the relay's user lacks DescribeConfigs on it",
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: "the relay's user lacks DescribeConfigs on it",
    KafkaError._UNSUPPORTED_FEATURE: "the broker does not tell them",
    KafkaError.UNSUPPORTED_VERSION: "the broker does not tell them",
    KafkaError.INVALID_REQUEST: "the broker does not tell them",
    KafkaError.POLICY_VIOLATION: "the broker does not tell them",
}


class TopicSettings:
    def __init__(self, properties: Mapping[str, str], on_news: Callable[[], None]) -> None:
        self._compresses = settings.compresses(properties)
        self._on_news = on_news
        self._known: dict[str, Settings] = {}
        self._wanted: dict[str, None] = {}
        self._asked: set[str] = set()
        self._failing: dict[str, tuple[float, str]] = {}  # since when, and why

    @property
    def has_questions(self) -> bool:
        return bool(self._wanted)

    def get(self, name: str) -> Settings | None:
        return self._known.get(name)

    def is_too_old(self, name: str) -> bool:
        """To publish by, while newer ones can be had."""
        known = self._known.get(name)
        if known is None or known.why_unread or name in self._failing:
            return False
        return time.monotonic() > known.asked_at + _TOO_OLD_AFTER

    def obstacle(self, name: str) -> Topic | None:
        since, error = self._failing.get(name, (time.monotonic(), ""))
        if time.monotonic() < since + _PATIENCE:
            return None
        return Topic(
            failure=Failure(Cause.topic_error, f"topic {name}: Kafka does not answer for its settings: {error}")
        )

    def want(self, name: str) -> None:
        known = self._known.get(name)
        is_denied = known and known.why_unread and time.monotonic() < known.asked_at + _DENIAL_HOLDS_FOR
        if not (is_denied or name in self._asked):
            self._wanted[name] = None

    def forget(self, name: str) -> None:
        self._known.pop(name, None)
        self._failing.pop(name, None)

    def ask(self, client: AdminClient) -> None:
        names, now = list(islice(self._wanted, max(0, _MOST_AT_ONCE - len(self._asked)))), time.monotonic()
        if not names:
            return
        for name in names:
            del self._wanted[name]
        self._asked.update(names)
        resources = [ConfigResource(ResourceType.TOPIC, name) for name in names]
        for resource, answer in client.describe_configs(resources, request_timeout=_TIMEOUT).items():
            answer.add_done_callback(partial(self._learn, resource.name, now))

    def forget_questions(self) -> None:
        """The client that they were put to is gone."""
        self._asked.clear()

    def _learn(self, name: str, asked_at: float, answer: Future[dict[str, ConfigEntry]]) -> None:
        try:
            self._known[name] = self._read({key: entry.value for key, entry in answer.result().items()}, asked_at)
            self._failing.pop(name, None)
        except KafkaException as error:
            if why := _WHY_UNREAD.get(error.args[0].code()):
                self._known[name] = Settings(why_unread=why, asked_at=asked_at)
            elif error.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART or name in self._known:
                self._failing.setdefault(name, (asked_at, errors.describe(error)))
        finally:
            self._asked.discard(name)
        self._on_news()

    def _read(self, values: Mapping[str, str | None], asked_at: float) -> Settings:
        policy, limit = values.get("cleanup.policy"), values.get("max.message.bytes")
        if policy is None:
            return Settings(why_unread="the broker does not tell its cleanup.policy", asked_at=asked_at)
        most_bytes = int(limit) if limit and not self._compresses else None
        return Settings("compact" in policy, most_bytes, int(values.get("min.insync.replicas") or 1), asked_at=asked_at)
