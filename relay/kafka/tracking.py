"""Follows one flight through librdkafka. It is delivered only if each of its records has a positive report."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from relay.failure import Cause, Failure
from relay.kafka.producer import Throttle
from relay.kafka.publisher import SLOW_AFTER, Flight
from relay.kafka.topic import Topic
from relay.kafka.topics import Topics
from relay.trouble import Kind, Trouble

_FRESH_WHILE_OVERDUE = 1


@dataclass(slots=True)
class Tracked[T]:
    flight: Flight[T]
    sent_at: float  # the same for a whole round
    leader: int
    is_produced: bool = False
    acknowledged: int = 0
    errors: list[KafkaError] = field(default_factory=list)

    @classmethod
    def of(cls, flight: Flight[T], now: float, topics: Topics) -> Tracked[T]:
        return cls(flight, now, (topics.get(flight.topic) or Topic()).leader(flight.partition))

    @property
    def is_acknowledged(self) -> bool:
        return self.acknowledged == self.flight.count

    @property
    def has_landed(self) -> bool:
        return self.flight.failure is not None or self.acknowledged + len(self.errors) == self.flight.count

    def produce(self, producer: Producer) -> KafkaError | None:
        """Hands the records over. Returns the error if the producer itself refuses one."""
        self.is_produced = True
        topic, partition = self.flight.topic, self.flight.partition
        produce: Callable[..., None] = producer.produce

        def report(error: KafkaError | None, _message: Any) -> None:
            if error is None:
                self.acknowledged += 1
            else:
                self.errors.append(error)

        try:
            for key, value, headers in self.flight.records:
                produce(topic, value, key, partition, report, None, 0, headers)  # keywords cost a tenth more
        except KafkaException as error:
            refusal: KafkaError = error.args[0]
            return refusal
        return None

    def obstacle(self, topics: Topics) -> Failure | None:
        """Why an overdue flight will not land, if the cluster can say."""
        name, partition = self.flight.topic, self.flight.partition
        known = topics.get(name, fresh_for=_FRESH_WHILE_OVERDUE)
        if known is None:
            return None
        if known.leader(partition) != self.leader and not known.obstacle(name, partition):
            return Failure(Cause.no_answer, f"topic {name}: partition {partition} has another leader now")
        return known.obstacle(name, partition)


def slowness[T](oldest: Flight[T], sent_at: float, throttle: Throttle) -> Trouble | None:
    waited = time.monotonic() - sent_at
    if waited < SLOW_AFTER:
        return None
    if throttle.until() > sent_at:
        return Trouble(Kind.kafka_slow, "Kafka is holding the relay to its quota")
    return Trouble(Kind.kafka_slow, f"Kafka has not answered for {waited:.0f} s on topic {oldest.topic}")
