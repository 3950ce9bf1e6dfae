"""One producer, and what it knows of its topics. Lookups block, so they have a thread of their own."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from confluent_kafka import KafkaError, KafkaException, Producer

from relay.config.model import topic_problem
from relay.config.secrets import read_secret
from relay.errors import ConfigError
from relay.kafka import settings

_LOOKUP_TIMEOUT = 2
_PING_EVERY = 2
_FRESH_FOR = 5


@dataclass(frozen=True)
class Topic:
    partitions: int = 0
    offline: frozenset[int] = frozenset()
    error: str | None = None
    asked_at: float = field(default_factory=time.monotonic)


def explain(error: KafkaError, topic: str) -> str:
    if error.code() in (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC):
        return f"topic {topic} does not exist ({error.name()}: {error.str()})"
    return f"topic {topic}: {error.str()} ({error.name()})"


class Cluster:
    def __init__(self, properties: Mapping[str, str], on_news: Callable[[], None] = lambda: None) -> None:
        self._properties = properties
        self._on_news = on_news
        self._topics: dict[str, Topic] = {}
        self._wanted: dict[str, None] = {}
        self._wake = threading.Event()
        self._closed = False
        self._cause = ""
        self.producer: Producer | None = None
        self.answered_at = 0.0
        self.reachable: bool | None = None  # None until the first lookup ends
        self.outage = ""
        self.thread = threading.Thread(target=self._run, name="lookups", daemon=True)
        self.thread.start()

    def topic(self, name: str, fresh_for: float = _FRESH_FOR) -> Topic | None:
        """What is known, at once. Knowledge that is missing, old or bad news is asked for again."""
        known = self._topics.get(name)
        if known and (known.error or known.offline):
            fresh_for = min(fresh_for, 0.25)
        if not known or time.monotonic() - known.asked_at > fresh_for:
            self._wanted[name] = None
            self._wake.set()
        return known

    def serve(self) -> None:
        """Token refreshes and errors are delivered only while someone polls or flushes."""
        if (producer := self.producer) is not None:
            producer.poll(0)

    def close(self) -> None:
        """Sends nothing more. The lookup thread disposes of the producer, which can take a while."""
        self._closed = True
        if (producer := self.producer) is not None:
            producer.purge()
        self._wake.set()

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            # With nothing wanted, any topic will do as a ping.
            ping = next((name for name, topic in self._topics.items() if topic.partitions), None)
            names: list[str | None] = [*self._wanted]
            for name in names or [ping]:
                if self._closed or not self._look_up(name):
                    break
            self._on_news()
            time.sleep(0.005 if self.reachable else 0.25)
            self._wake.wait(_PING_EVERY if self.reachable else 0)
        self.producer = None

    def _look_up(self, name: str | None) -> bool:
        asked_at = time.monotonic()
        if name and (problem := topic_problem(name)):
            self._learn(name, Topic(error=problem))
            return True
        for _ in range(2):  # one silent broker is not an outage
            try:
                found = self._connected().list_topics(name, timeout=_LOOKUP_TIMEOUT).topics
                break
            except (KafkaException, ConfigError) as error:
                cause = self._cause or (error.args[0].str() if isinstance(error, KafkaException) else str(error))
        else:
            if self.answered_at < asked_at:
                self.outage, self.reachable = f"Kafka cannot be reached: {cause}", False
                for each in [*self._topics, *self._wanted]:
                    self._learn(each, Topic(error=self.outage))
            return False
        if not self.reachable:
            self._wanted.update(dict.fromkeys(list(self._topics)))
        self.reachable, self.outage, self._cause = True, "", ""
        if name:
            topic = found[name]
            offline = frozenset(number for number, partition in topic.partitions.items() if partition.leader < 0)
            error_text = explain(topic.error, name) if topic.error else None
            self._learn(name, Topic(len(topic.partitions), offline, error_text, asked_at))
        return True

    def _learn(self, name: str, topic: Topic) -> None:
        self._topics[name] = topic
        self._wanted.pop(name, None)

    def _connected(self) -> Producer:
        if self.producer is None:
            self.producer = Producer(settings.producer_settings(self._properties) | {"error_cb": self._on_error})
        elif path := self._properties.get(settings.PASSWORD_FILE):
            self.producer.set_sasl_credentials(self._properties["sasl.username"], read_secret(path))
        return self.producer

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._cause = error.str()
