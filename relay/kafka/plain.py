"""The at-least-once publisher. It hands librdkafka exactly one record batch for each partition.

Kafka appends a batch whole or not at all, but no producer setting stops a later batch from overtaking one
that failed for good. So the producer lingers for ever, sends only during a flush, and never retries.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic

from confluent_kafka import KafkaError, KafkaException, Producer

from relay.failure import Cause, Failure
from relay.kafka import errors, settings
from relay.kafka.producer import ProducerHandle, Throttle
from relay.kafka.publisher import Flight, T
from relay.kafka.topics import Topic, Topics
from relay.telemetry import logs

_ROUND_PATIENCE = 0.25  # how long a round waits for a slow partition before the next goes ahead without it
_OVERDUE_AFTER = 2  # from then on, the cluster is asked whether the flight can land at all
_SLOW_AFTER = 5
_MOST_BYTES_IN_FLIGHT = 24 * 2**20
# Giving up on a flight repeats it, so beyond the timeout it gets the time that its bytes take on a link this slow.
# That allowance doubles each time that it was not enough.
_SLOW_LINK_BYTES_A_SECOND = 50_000
_MOST_DOUBLINGS = 4


@dataclass(slots=True)
class _Tracked(Generic[T]):
    flight: Flight[T]
    sent_at: float  # the same for a whole round
    leader: int
    is_produced: bool = False
    acknowledged: int = 0
    errors: list[KafkaError] = field(default_factory=list)

    @property
    def has_landed(self) -> bool:
        return self.flight.failure is not None or self.acknowledged + len(self.errors) == self.flight.count


class PlainPublisher(Generic[T]):
    def __init__(self, properties: Mapping[str, str], topics: Topics, on_news: Callable[[], None]) -> None:
        self._properties = properties
        self._topics = topics
        self._on_news = on_news
        self._throttle = Throttle()
        self._producer = ProducerHandle(properties, self._throttle, on_news)
        self._timeout = settings.request_timeout(properties)
        self._tracked: list[_Tracked[T]] = []  # oldest first
        self._progress_at = 0.0  # when a flight of the oldest round last landed; later rounds wait behind it
        self._doublings = 0

    @property
    def flights(self) -> list[Flight[T]]:
        return [tracked.flight for tracked in self._tracked]

    @property
    def is_ready(self) -> bool:
        if self._tracked and self._tracked[-1].sent_at > time.monotonic() - _ROUND_PATIENCE:
            return False
        return sum(tracked.flight.bytes for tracked in self._tracked) < _MOST_BYTES_IN_FLIGHT

    @property
    def slowness(self) -> str | None:
        now = time.monotonic()
        if not self._tracked or self._tracked[0].sent_at > now - _SLOW_AFTER:
            return None
        if self._throttle.until() > self._tracked[0].sent_at:
            return "Kafka is holding the relay to its quota"
        oldest = self._tracked[0]
        return f"Kafka has not answered for {now - oldest.sent_at:.0f} s on topic {oldest.flight.topic}"

    @property
    def unanswered_for(self) -> float:
        throttled = [self._throttle.until(each.leader) for each in self._tracked if each.is_produced]
        return max(0, max(throttled, default=0) - time.monotonic())

    def send(self, flights: Iterable[Flight[T]]) -> None:
        for tracked in self._tracked:
            self._produce_if_possible(tracked)
        now = time.monotonic()
        for flight in flights:
            known = self._topics.get(flight.topic) or Topic()
            flight.failure = flight.failure or _obstacle(flight, known)
            self._tracked.append(tracked := _Tracked(flight, now, known.leader(flight.partition)))
            self._produce_if_possible(tracked)

    def wait(self, timeout: float) -> None:
        flying = [tracked for tracked in self._tracked if not tracked.has_landed]
        # Records are handed over only while no others are just being sent, which could take half of them along.
        if not any(each.is_produced and each.sent_at > time.monotonic() - _ROUND_PATIENCE for each in flying):
            for tracked in flying:
                self._produce_if_possible(tracked)
        try:
            if any(tracked.is_produced for tracked in flying):
                self._producer.flush(timeout)
            else:
                self._producer.serve()
                if flying:
                    time.sleep(timeout)
        except KafkaException as error:
            self.abandon(_producer_failure(error))

    def landed(self) -> list[Flight[T]]:
        if not self._tracked:
            return []
        oldest_round = self._tracked[0].sent_at
        landed = [tracked for tracked in self._tracked if tracked.has_landed]
        self._tracked = [tracked for tracked in self._tracked if not tracked.has_landed]
        if landed and landed[0].sent_at == oldest_round:
            self._progress_at = time.monotonic()
        for tracked in landed:
            self._judge(tracked)
        if self._tracked:
            self._give_up_if_hopeless()
        return [tracked.flight for tracked in landed]

    def overdue(self) -> list[Flight[T]]:
        return [tracked.flight for tracked in self._overdue()]

    def abandon(self, failure: Failure) -> None:
        """By replacing the producer: a purge alone can cut a later batch in two."""
        for tracked in self._tracked:
            if not tracked.has_landed:
                tracked.flight.failure = failure
        self._producer.close()
        self._producer = ProducerHandle(self._properties, self._throttle, self._on_news)
        self._topics.vouch(0)

    def close(self) -> None:
        self._producer.close()

    def _produce_if_possible(self, tracked: _Tracked[T]) -> None:
        flight = tracked.flight
        # A request would wait in the socket of a broker that throttles, where nothing can take it back.
        if not (tracked.is_produced or flight.failure or time.monotonic() < self._throttle.until(tracked.leader)):
            producer = self._producer.for_partition(flight.topic, flight.partition)
            if producer is not None:
                self._produce(producer, tracked)

    def _produce(self, producer: Producer, tracked: _Tracked[T]) -> None:
        flight, tracked.is_produced = tracked.flight, True
        topic, partition = flight.topic, flight.partition
        produce: Callable[..., None] = producer.produce

        def report(error: KafkaError | None, _message: Any) -> None:
            if error is None:
                tracked.acknowledged += 1
            else:
                tracked.errors.append(error)

        try:
            for key, value, headers in flight.records:
                produce(topic, value, key, partition, report, None, 0, headers)  # keywords cost a tenth more
        except KafkaException as error:
            flight.failure = errors.produce_failure(error.args[0], topic)
            if len(list(flight.records)) < flight.count - 1:  # it took the first records, and must not send them alone
                self.abandon(_producer_failure(error))

    def _judge(self, tracked: _Tracked[T]) -> None:
        flight, acknowledged = tracked.flight, tracked.acknowledged
        if acknowledged:
            self._producer.last_error, self._doublings = "", 0
            self._topics.vouch(time.monotonic())
        if acknowledged < flight.count and not flight.failure:
            flight.failure = errors.produce_failure(tracked.errors[0], flight.topic)
            if acknowledged:
                logs.event("publish.batch_split", logging.ERROR, topic=flight.topic, partition=flight.partition)
        if flight.failure and flight.failure.fault != "message":
            self._producer.forget(flight.topic)
            self._topics.get(flight.topic, fresh_for=0.05)

    def _overdue(self) -> list[_Tracked[T]]:
        before = time.monotonic() - _OVERDUE_AFTER
        return [tracked for tracked in self._tracked if tracked.sent_at < before and not tracked.has_landed]

    def _give_up_if_hopeless(self) -> None:
        overdue = self._overdue()
        if not overdue:
            return
        for tracked in overdue:
            flight = tracked.flight
            if known := self._topics.get(flight.topic, fresh_for=1):
                flight.failure = _obstacle(flight, known) or _moved(tracked, known)
            if flight.failure:
                self.abandon(Failure(Cause.no_answer, f"taken back with a batch for topic {flight.topic}"))
                return
        heard_at = max(overdue[0].sent_at, self._progress_at, self._throttle.until())
        largest = max(tracked.flight.bytes for tracked in overdue)
        deadline = heard_at + self._timeout + 2**self._doublings * largest / _SLOW_LINK_BYTES_A_SECOND
        if not self._producer.last_error:
            self._topics.vouch(deadline)
        if time.monotonic() > deadline:
            self._doublings = min(self._doublings + 1, _MOST_DOUBLINGS)
            cause = f": {self._producer.last_error}" if self._producer.last_error else ""
            self.abandon(Failure(Cause.no_answer, f"Kafka did not answer in time{cause}"))


def _producer_failure(error: KafkaException) -> Failure:
    return Failure(Cause.partition_error, f"the producer failed: {errors.describe(error)}")


def _obstacle(flight: Flight[T], known: Topic) -> Failure | None:
    if flight.partition in known.offline and not known.failure:
        return Failure(
            Cause.offline, f"topic {flight.topic}: partition {flight.partition} is offline: it has no leader"
        )
    return known.failure


def _moved(tracked: _Tracked[T], known: Topic) -> Failure | None:
    flight = tracked.flight
    if known.leader(flight.partition) == tracked.leader:
        return None
    return Failure(Cause.no_answer, f"topic {flight.topic}: partition {flight.partition} has another leader now")
