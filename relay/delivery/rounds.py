"""Picks the batches of a round: one parcel for each partition that has none on its way. No I/O."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Self

from relay.delivery.buffer import Batch, seq_of
from relay.delivery.queues import Queue, Queues
from relay.failure import Cause, Failure
from relay.kafka.publisher import Flight
from relay.kafka.topics import Topic

Place = tuple[str, int]  # a topic and a partition

_UNREADABLE = Failure(Cause.unreadable, "its key, headers or payload has bytes that are not valid in UTF-8")


@dataclass(eq=False)
class Parcel:
    """What goes to one partition as one record batch. Queues that share a topic can share a parcel."""

    topic: str
    partition: int
    is_open: bool  # to the batches of further queues
    failure: Failure | None  # it fails without being sent
    parts: list[tuple[Queue, Batch]] = field(default_factory=list)
    bytes: int = 0

    def flight(self) -> Flight[Self]:
        records = chain.from_iterable([queue.records.build(batch.rows) for queue, batch in self.parts])
        count = sum(len(batch.rows) for _, batch in self.parts)
        return Flight(self, self.topic, self.partition, records, count, self.bytes, self.failure)


def take_round(
    queues: Queues, look_up: Callable[[str], Topic | None], occupied: Collection[Place], limit: int
) -> list[Parcel]:
    parcels: dict[Place, Parcel] = {}

    def add(queue: Queue, batch: Batch) -> bool:
        place = (queue.topic, batch.partition)
        if place in occupied:
            return False
        is_unreadable = bool(queue.unreadable) and not queue.unreadable.isdisjoint(map(seq_of, batch.rows))
        goes_alone = batch.is_suspect or is_unreadable
        parcel = parcels.get(place)
        if parcel is None:
            parcel = parcels[place] = Parcel(*place, not goes_alone, _UNREADABLE if is_unreadable else None)
        elif goes_alone or not parcel.is_open or parcel.bytes + batch.bytes > limit:
            return False
        parcel.parts.append((queue, batch))
        parcel.bytes += batch.bytes
        return True

    for queue in queues.with_waiting_rows():
        topic = look_up(queue.topic)
        if topic and queue.buffer.follow_topic(topic.partitions, topic.offline):
            queue.buffer.take(partial(add, queue))
    for queue in {queue: None for parcel in parcels.values() for queue, _ in parcel.parts}:
        queues.note_sent(queue)
    return list(parcels.values())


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
