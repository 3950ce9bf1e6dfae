"""Fills one open transaction with its marker and its flights, and says what is to blame if that fails."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from confluent_kafka import KafkaError, KafkaException

from relay.failure import Cause, Failure
from relay.kafka import errors
from relay.kafka.ledger import Marker
from relay.kafka.producer import Throttle
from relay.kafka.publisher import OVERDUE_AFTER, SLOW_LINK_BYTES_A_SECOND, Pending, Place
from relay.kafka.topics import Topics
from relay.kafka.tracking import Tracked
from relay.kafka.transaction import TransactionalProducer

_LOOK_GAP = 0.05


@dataclass(eq=False)
class Job[T]:
    """The flights of one transaction. Its transactor writes the outcome, and `is_done` last."""

    tracked: list[Tracked[T]]
    is_apart: bool  # from the healthy traffic, so nobody else waits for it
    given_at: float = 0  # to a transactor
    is_cancelled: bool = False
    # The outcome. A flight that is itself to blame has its own failure.
    committed: Pending | None = None
    failure: Failure | None = None  # of the transaction as a whole
    was_too_slow: bool = False
    was_fenced: bool = False
    unanswered: list[Tracked[T]] = field(default_factory=list)
    is_done: bool = False

    @property
    def sent_at(self) -> float:
        return self.tracked[0].sent_at

    @property
    def places(self) -> set[Place]:
        return {(each.flight.topic, each.flight.partition) for each in self.tracked}

    @property
    def topics(self) -> list[str]:
        return sorted({each.flight.topic for each in self.tracked})


@dataclass
class Filling[T]:
    job: Job[T]
    producer: TransactionalProducer
    topics: Topics
    throttle: Throttle
    may_send: Callable[[], bool]
    id_prefix: str
    patience: float  # how long Kafka may stay silent
    began_at: float = field(default_factory=time.monotonic)

    def run(self, marker: Marker, write_pending: Callable[[], bool]) -> bool:
        """True if every record is acknowledged, so that the transaction may be committed."""
        try:
            self.producer.learn(self.job.places, self.patience)
            self.began_at = time.monotonic()
            self.producer.begin()
            sending = self.producer.send_marker(marker)
            # No record goes before the receipt is pending, or whoever takes over would not know to fence it.
            if not write_pending():
                self.job.is_cancelled = True
                return False
            # The marker comes first, so that a missing right shows before any record is written in vain.
            return self._wait_for_marker(sending) and self._send_records()
        except KafkaException as error:
            self.blame_transaction(error.args[0])
            return False

    def blame_transaction(self, error: KafkaError) -> None:
        job, topics = self.job, self.job.topics
        job.was_fenced = errors.is_fenced(error) and not self._is_out_of_time()
        job.was_too_slow = self._is_out_of_time()
        job.failure = errors.refusal(error, self.id_prefix)
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED and len(topics) == 1:
            job.failure = errors.forbidden_in_a_transaction(topics[0])
        job.failure = job.failure or Failure(Cause.no_answer, f"the transaction failed: {error.str()} ({error.name()})")

    def _wait_for_marker(self, sending: Future[None]) -> bool:
        while not wait([sending], _LOOK_GAP).done:
            if self._give_up_if_due(self.began_at + self.patience):
                cause = f": {self.producer.last_error}" if self.producer.last_error else ""
                self.job.failure = Failure(Cause.no_answer, f"Kafka's transaction coordinator did not answer{cause}")
                return False
        sending.result()
        return True

    def _send_records(self) -> bool:
        for tracked in self.job.tracked:
            if error := tracked.produce(self.producer.client):
                tracked.errors.append(error)
                return self._blame_flights()
        flying, heard_at = self.job.tracked, time.monotonic()
        while flying:
            if self._cancel_if_lapsed():
                return False
            self.producer.client.flush(_LOOK_GAP)
            if any(tracked.errors for tracked in flying):
                return self._blame_flights()
            if len(still := [tracked for tracked in flying if not tracked.is_acknowledged]) < len(flying):
                flying, heard_at = still, time.monotonic()
            if flying and self._give_up_if_hopeless(flying, heard_at):
                self.job.unanswered = flying
                return False
        return not self._cancel_if_lapsed()

    def _give_up_if_hopeless(self, flying: list[Tracked[T]], heard_at: float) -> bool:
        if time.monotonic() > self.began_at + OVERDUE_AFTER:
            for tracked in flying:
                tracked.flight.failure = tracked.obstacle(self.topics)
            if any(tracked.flight.failure for tracked in flying):
                return True
        on_a_slow_link = max(tracked.flight.bytes for tracked in flying) / SLOW_LINK_BYTES_A_SECOND
        if not self._give_up_if_due(heard_at + self.patience + on_a_slow_link):
            return False
        if not (self.job.was_too_slow or self._cancel_if_lapsed()):
            for tracked in flying:
                tracked.flight.failure = Failure(Cause.no_answer, f"topic {tracked.flight.topic}: Kafka did not answer")
        return True

    def _give_up_if_due(self, deadline: float) -> bool:
        if not self.producer.last_error:
            self.topics.vouch()
        if self._cancel_if_lapsed() or time.monotonic() > max(deadline, self.throttle.until() + self.patience):
            return True
        self.job.was_too_slow = self._is_out_of_time()
        return self.job.was_too_slow

    def _blame_flights(self) -> bool:
        for tracked in self.job.tracked:
            own = next((error for error in tracked.errors if not errors.is_of_the_transaction(error)), None)
            if own is not None and not self._is_out_of_time():
                tracked.flight.failure = errors.produce_failure(own, tracked.flight.topic)
        if not any(tracked.flight.failure for tracked in self.job.tracked):
            self.job.unanswered = [tracked for tracked in self.job.tracked if not tracked.is_acknowledged]
            self.blame_transaction(self.producer.why_failed())
        return False

    def _is_out_of_time(self) -> bool:
        return time.monotonic() > self.began_at + self.producer.timeout

    def _cancel_if_lapsed(self) -> bool:
        self.job.is_cancelled = self.job.is_cancelled or not self.may_send()
        return self.job.is_cancelled
