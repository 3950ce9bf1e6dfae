"""Picks the batches of a round: one parcel for each partition that has none on its way. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol, Self

from relay.config.model import Delivery
from relay.delivery.buffer import Batch, seq_of
from relay.delivery.queues import Queue, Queues
from relay.failure import Cause, Failure
from relay.kafka.publisher import Flight, Place
from relay.kafka.topic import Topic
from relay.store.reading import KEY, VALUE

_UNREADABLE = Failure(Cause.unreadable, "its key, headers or payload has bytes that are not valid in UTF-8")
_FRESH_ENOUGH_TO_REJECT = 0.5


class LookUp(Protocol):
    def __call__(self, name: str, fresh_for: float = ...) -> Topic | None: ...


@dataclass(eq=False)
class Parcel:
    """What goes to one partition as one record batch. Queues that share a topic can share a parcel."""

    topic: str
    partition: int
    is_suspect: bool
    parts: list[tuple[Queue, Batch]] = field(default_factory=list)
    bytes: int = 0

    def add(self, queue: Queue, batch: Batch) -> None:
        self.parts.append((queue, batch))
        self.bytes += batch.bytes

    def flight(self) -> Flight[Self]:
        records = chain.from_iterable(queue.records.build(batch.rows) for queue, batch in self.parts)
        count = sum(len(batch.rows) for _, batch in self.parts)
        return Flight(self, self.topic, self.partition, records, count, self.bytes, self.is_suspect)


class Round(NamedTuple):
    parcels: dict[Delivery, dict[Place, Parcel]]
    failed: list[Flight[Parcel]]  # without being sent


def take_round(queues: Queues, look_up: LookUp, occupied: Mapping[Delivery, Collection[Place]], now: float) -> Round:
    """`occupied` has an entry for each way of delivering that takes a round now."""
    taken = Round({delivery: {} for delivery in occupied}, [])

    def fail(queue: Queue, batch: Batch, failure: Failure) -> bool:
        parcel = Parcel(queue.topic, batch.partition, batch.is_suspect)
        parcel.add(queue, batch)
        taken.failed.append(flight := parcel.flight())
        flight.failure = failure
        return True

    def add(queue: Queue, topic: Topic, batch: Batch) -> bool:
        if failure := topic.obstacle(queue.topic, batch.partition) or _unreadable(queue, batch):
            return fail(queue, batch, failure)
        place, delivery = (queue.topic, batch.partition), queue.mode and queue.mode.delivery
        if delivery is None or delivery not in occupied or place in occupied[delivery]:
            return False
        # A refusal costs a transaction, so one that is certain is not waited for.
        if delivery is Delivery.exactly_once and (failure := _certain_refusal(queue.topic, topic, batch)):
            look_up(queue.topic, fresh_for=_FRESH_ENOUGH_TO_REJECT / 2)
            return now < topic.settings.asked_at + _FRESH_ENOUGH_TO_REJECT and fail(queue, batch, failure)
        parcel = taken.parcels[delivery].setdefault(place, Parcel(*place, batch.is_suspect))
        is_too_large = parcel.bytes + batch.bytes > queues.batch_limit_for(topic)
        if parcel.parts and (batch.is_suspect or parcel.is_suspect or is_too_large):
            return False
        parcel.add(queue, batch)
        queues.note_sent(queue)
        return True

    for queue in queues.with_waiting_rows():
        if (topic := look_up(queue.topic)) and queues.follow_topic(queue, topic):
            queue.buffer.take(partial(add, queue, topic))
    return taken


def _unreadable(queue: Queue, batch: Batch) -> Failure | None:
    return _UNREADABLE if queue.unreadable and not queue.unreadable.isdisjoint(map(seq_of, batch.rows)) else None


def _certain_refusal(name: str, topic: Topic, batch: Batch) -> Failure | None:
    settings = topic.settings
    if topic.lacks_replicas(batch.partition):
        lack = f"fewer replicas in sync than its min.insync.replicas of {settings.fewest_in_sync}"
        return Failure(Cause.partition_error, f"topic {name}: partition {batch.partition} has {lack}")
    if settings.is_compacted and any(row[KEY] is None for row in batch.rows):
        return Failure(Cause.rejected, f"topic {name} is compacted, and takes no message without a key")
    size = len(batch.rows[0][VALUE] or b"")  # one that is too large is always alone in its batch
    if settings.most_bytes is not None and size > settings.most_bytes:
        limit = f"its max.message.bytes is {settings.most_bytes}"
        return Failure(
            Cause.rejected, f"topic {name}: Message size too large: the payload is {size} bytes, and {limit}"
        )
    return None


def hold_back(overdue: Collection[Parcel], queues: Queues) -> None:
    """No queue goes on gathering rows for a partition that is not answering."""
    for parcel in overdue:
        for queue, batch in parcel.parts:
            queue.buffer.hold_back(batch)
    places = {(parcel.topic, parcel.partition) for parcel in overdue}
    for queue in queues.with_waiting_rows():
        for partition, line in list(queue.buffer.waiting.items()):
            if (queue.topic, partition) in places and line and not line[0].is_retry:
                queue.buffer.hold_back(line[0])
