"""The at-least-once publisher. It hands librdkafka exactly one record batch for each partition.

Kafka appends a batch whole or not at all, but no producer setting stops a later batch from overtaking one
that failed for good. So the producer lingers for ever, sends only during a flush, and never retries.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping

from confluent_kafka import KafkaException

from relay.failure import TAKEN_BACK, Cause, Failure
from relay.kafka import errors, settings
from relay.kafka.producer import ProducerHandle, Throttle
from relay.kafka.publisher import MOST_BYTES_IN_FLIGHT, OVERDUE_AFTER, SLOW_LINK_BYTES_A_SECOND, Flight
from relay.kafka.topics import Topics
from relay.kafka.tracking import Tracked, slowness
from relay.telemetry import logs
from relay.trouble import Trouble

_ROUND_PATIENCE = 0.25  # how long a round waits for a slow partition before the next goes ahead without it
_MOST_DOUBLINGS = 4  # of the time allowed for a slow link, each time that it was not enough


class PlainPublisher[T]:
    def __init__(
        self, properties: Mapping[str, str], topics: Topics, may_send: Callable[[], bool], on_news: Callable[[], None]
    ) -> None:
        self._properties = properties
        self._topics = topics
        self._may_send = may_send
        self._on_news = on_news
        self._throttle = Throttle()
        self._producer = ProducerHandle(properties, self._throttle, on_news)
        self._timeout = settings.request_timeout(properties)
        self._tracked: list[Tracked[T]] = []  # oldest first
        self._progress_at = 0.0  # when a flight of the oldest round last landed; later rounds wait behind it
        self._doublings = 0

    @property
    def flights(self) -> list[Flight[T]]:
        return [tracked.flight for tracked in self._tracked]

    @property
    def is_ready(self) -> bool:
        if self._tracked and self._tracked[-1].sent_at > time.monotonic() - _ROUND_PATIENCE:
            return False
        return sum(tracked.flight.bytes for tracked in self._tracked) < MOST_BYTES_IN_FLIGHT

    @property
    def trouble(self) -> Trouble | None:
        return slowness(self._tracked[0].flight, self._tracked[0].sent_at, self._throttle) if self._tracked else None

    @property
    def unanswered_for(self) -> float:
        throttled = [self._throttle.until(each.leader) for each in self._tracked if each.is_produced]
        return max(0, max(throttled, default=0) - time.monotonic())

    def send(self, flights: Iterable[Flight[T]]) -> None:
        for tracked in self._tracked:
            self._produce_if_possible(tracked)
        now = time.monotonic()
        for flight in flights:
            self._tracked.append(tracked := Tracked.of(flight, now, self._topics))
            self._produce_if_possible(tracked)

    def wait(self, timeout: float) -> bool:
        flying = [tracked for tracked in self._tracked if not tracked.has_landed]
        # Records are handed over only while no others are just being sent, which could take half of them along.
        if not any(each.is_produced and each.sent_at > time.monotonic() - _ROUND_PATIENCE for each in flying):
            for tracked in flying:
                self._produce_if_possible(tracked)
        try:
            # This is the last moment at which a relay that has been frozen past its lease can hold its records back.
            if any(tracked.is_produced for tracked in flying) and self._may_send():
                self._producer.flush(timeout)
            else:
                self._producer.serve()
                if flying:
                    time.sleep(timeout)
        except KafkaException as error:
            self._abandon(_producer_failure(error))
        return bool(self._tracked)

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

    def take_back(self) -> None:
        if self._tracked:
            self._abandon(TAKEN_BACK)

    def warm_up(self) -> None:
        self._producer.start()

    def rest(self) -> None:
        if self._producer.has_started and not self._tracked:
            self._replace_producer()

    def close(self) -> None:
        self._producer.close()

    def _abandon(self, failure: Failure) -> None:
        """Fails every flight that has no outcome, by replacing the producer: a purge alone can cut a batch in two."""
        for tracked in self._tracked:
            if not tracked.has_landed:
                tracked.flight.failure = failure
        self._replace_producer()
        self.warm_up()

    def _replace_producer(self) -> None:
        self._producer.close()
        self._producer = ProducerHandle(self._properties, self._throttle, self._on_news)

    def _produce_if_possible(self, tracked: Tracked[T]) -> None:
        flight = tracked.flight
        # A request would wait in the socket of a broker that throttles, where nothing can take it back.
        if not (tracked.is_produced or flight.failure or time.monotonic() < self._throttle.until(tracked.leader)):
            producer = self._producer.for_partition(flight.topic, flight.partition)
            if producer is not None and (error := tracked.produce(producer)):
                flight.failure = errors.produce_failure(error, flight.topic)
                if len(list(flight.records)) < flight.count - 1:  # it took the first ones, and must not send them alone
                    self._abandon(TAKEN_BACK)

    def _judge(self, tracked: Tracked[T]) -> None:
        flight, acknowledged = tracked.flight, tracked.acknowledged
        if acknowledged:
            self._producer.last_error, self._doublings = "", 0
            self._topics.vouch()
        if acknowledged < flight.count and not flight.failure:
            flight.failure = errors.produce_failure(tracked.errors[0], flight.topic)
            if acknowledged:
                logs.event("publish.batch_split", logging.ERROR, topic=flight.topic, partition=flight.partition)
        if flight.failure and flight.failure.fault != "message":
            self._producer.forget(flight.topic)
            self._topics.get(flight.topic, fresh_for=0.05)

    def _overdue(self) -> list[Tracked[T]]:
        before = time.monotonic() - OVERDUE_AFTER
        return [tracked for tracked in self._tracked if tracked.sent_at < before and not tracked.has_landed]

    def _give_up_if_hopeless(self) -> None:
        overdue = self._overdue()
        if not overdue:
            return
        for tracked in overdue:
            if failure := tracked.obstacle(self._topics):
                tracked.flight.failure = failure
                self._abandon(TAKEN_BACK)
                return
        heard_at = max(overdue[0].sent_at, self._progress_at, self._throttle.until())
        largest = max(tracked.flight.bytes for tracked in overdue)
        deadline = heard_at + self._timeout + 2**self._doublings * largest / SLOW_LINK_BYTES_A_SECOND
        is_expecting = any(each.is_produced for each in self._tracked) or time.monotonic() < self._throttle.until()
        if is_expecting and not self._producer.last_error:
            self._topics.vouch()
        if time.monotonic() > deadline:
            self._doublings = min(self._doublings + 1, _MOST_DOUBLINGS)
            cause = f": {self._producer.last_error}" if self._producer.last_error else ""
            self._abandon(Failure(Cause.no_answer, f"Kafka did not answer in time{cause}"))


def _producer_failure(error: KafkaException) -> Failure:
    return Failure(Cause.partition_error, f"the producer failed: {errors.describe(error)}")
