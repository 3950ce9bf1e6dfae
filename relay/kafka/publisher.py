"""Hands librdkafka exactly one record batch per partition, and reports what became of each.

Kafka appends a batch whole or not at all, but no producer setting stops a later batch from overtaking one
that failed for good. So the producer lingers for ever, sends only during flush(), and never retries.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from confluent_kafka import KafkaError, KafkaException

from relay.kafka import settings
from relay.kafka.cluster import Cluster, Topic, explain
from relay.message import Failure, Fault, Header
from relay.telemetry import logs

T = TypeVar("T")
Record = tuple[bytes | None, bytes | None, list[Header]]

_PATIENCE = 0.25  # how long a round waits for a slow partition before the next goes ahead without it
_STUCK_AFTER = 2

_FAULTS: dict[int, Fault] = {
    KafkaError.MSG_SIZE_TOO_LARGE: "message",
    KafkaError.RECORD_LIST_TOO_LARGE: "message",
    KafkaError.INVALID_RECORD: "message",
    KafkaError.INVALID_MSG: "message",
    KafkaError._INVALID_DIFFERENT_RECORD: "message",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "topic",
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: "topic",
    KafkaError.TOPIC_EXCEPTION: "topic",
    KafkaError.INVALID_TIMESTAMP: "topic",
    KafkaError.UNSUPPORTED_COMPRESSION_TYPE: "topic",
    KafkaError._UNKNOWN_TOPIC: "topic",
}


@dataclass(slots=True)
class Flight(Generic[T]):
    """Records for one partition, from the time they are handed over until each has its report."""

    tag: T
    topic: str
    partition: int
    sent_at: float = field(default_factory=time.monotonic)
    expected: int = 0
    reports: list[KafkaError | None] = field(default_factory=list)
    failure: Failure | None = None

    @property
    def landed(self) -> bool:
        return len(self.reports) >= self.expected


class Publisher(Generic[T]):
    """Use it from one thread: a produce during a flush could be sent as half a batch."""

    def __init__(self, properties: Mapping[str, str], on_news: Callable[[], None]) -> None:
        self._connect = partial(Cluster, properties, on_news)
        self._give_up_after = settings.request_timeout(properties) + 1
        self.batch_limit = settings.batch_limit(properties)
        self.cluster = self._connect()
        self.flights: list[Flight[T]] = []

    def send(self, tag: T, topic: str, known: Topic, partition: int, records: Iterable[Record]) -> None:
        flight = Flight(tag, topic, partition)
        self.flights.append(flight)
        flight.failure = _obstacle(topic, known, partition)
        if flight.failure or self.cluster.producer is None:
            return
        produce: Callable[..., None] = self.cluster.producer.produce
        append = flight.reports.append

        def report(error: KafkaError | None, _message: Any) -> None:
            append(error)

        count = 0
        try:
            for key, value, headers in records:
                produce(topic, value, key, partition, report, None, 0, headers)  # keywords cost a tenth more
                count += 1
        except KafkaException as error:
            flight.failure = _failure(error.args[0], topic)
        except BufferError:
            flight.failure = Failure("partition", "the producer's queue is full")
        flight.expected = count

    def collect(self, meanwhile: Callable[[], None] = lambda: None) -> list[Flight[T]]:
        """Sends what was handed over, waits a little for it, and returns the flights that have ended.

        `meanwhile` is called again and again during the wait, and must not send.
        """
        producer = self.cluster.producer
        try:
            if producer is not None and self.flights:
                young = [flight for flight in self.flights if flight.sent_at > time.monotonic() - _PATIENCE]
                deadline = time.monotonic() + _PATIENCE
                while producer.flush(0.002) and not all(f.landed for f in young) and time.monotonic() < deadline:
                    meanwhile()
            else:
                self.cluster.serve()
        except KafkaException as error:
            self.abandon(f"the producer failed: {error.args[0].str()}")
        for flight in self.stuck():
            known = self.cluster.topic(flight.topic, fresh_for=1)
            obstacle = _obstacle(flight.topic, known, flight.partition) if known else None
            if obstacle or time.monotonic() - flight.sent_at > self._give_up_after:
                flight.failure = obstacle
                self.abandon("Kafka did not answer in time")
                break
        ended = [flight for flight in self.flights if flight.landed]
        self.flights = [flight for flight in self.flights if not flight.landed]
        for flight in ended:
            self._judge(flight)
        return ended

    def stuck(self) -> list[Flight[T]]:
        before = time.monotonic() - _STUCK_AFTER
        return [flight for flight in self.flights if flight.sent_at < before and not flight.landed]

    def abandon(self, reason: str) -> None:
        """Takes back everything unanswered by replacing the producer: a purge alone can cut a later batch in two."""
        for flight in self.flights:
            if not flight.landed:
                flight.failure = flight.failure or Failure("partition", f"topic {flight.topic}: {reason}")
                flight.expected = 0
        self.cluster.close()
        self.cluster = self._connect()

    def _judge(self, flight: Flight[T]) -> None:
        errors = [error for error in flight.reports if error is not None]
        delivered = len(flight.reports) - len(errors)
        if delivered:
            self.cluster.answered_at = time.monotonic()
        if errors and not flight.failure:
            flight.failure = _failure(errors[0], flight.topic)
            if delivered:
                logs.event("publish.batch_split", logging.ERROR, topic=flight.topic, partition=flight.partition)
        if flight.failure and flight.failure.fault != "message":
            self.cluster.topic(flight.topic, fresh_for=0.05)


def _obstacle(topic: str, known: Topic, partition: int) -> Failure | None:
    if known.error:
        return Failure("topic", known.error)
    if partition in known.offline:
        return Failure("partition", f"topic {topic}: partition {partition} is offline: it has no leader")
    return None


def _failure(error: KafkaError, topic: str) -> Failure:
    return Failure(_FAULTS.get(error.code(), "partition"), explain(error, topic).replace("\0", ""))
