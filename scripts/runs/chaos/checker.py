"""Compares what was written with what Kafka holds."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple

Outcome = Literal["done", "failed", "unknown"]


@dataclass(slots=True)
class Write:
    """Times are ticks of one counter: `began` before the insert, `committed` after the commit was acknowledged."""

    queue: str
    key: str | None
    transaction: int
    position: int
    began: float
    committed: float = inf
    outcome: Outcome = "unknown"  # a message that was rolled back or cancelled has "failed"
    not_before: float | None = None  # for a scheduled message, in seconds since the epoch

    def follows(self, other: Write) -> bool:
        """Whether the order of a key puts it later."""
        return self.began > other.committed or (
            self.transaction == other.transaction and self.position > other.position
        )


class Arrival(NamedTuple):
    id: str
    key: str | None
    published_at: float


@dataclass
class Report:
    delivered: int = 0
    duplicates: int = 0
    lost: list[str] = field(default_factory=list)
    phantom: list[str] = field(default_factory=list)
    early: list[str] = field(default_factory=list)
    out_of_order: list[str] = field(default_factory=list)
    repeated: list[str] = field(default_factory=list)  # duplicates where none is promised
    stale_keys: list[str] = field(default_factory=list)

    @property
    def is_clean(self) -> bool:
        return not (self.lost or self.phantom or self.early or self.out_of_order or self.repeated or self.stale_keys)


def check(
    writes: Mapping[str, Write],
    arrivals: Iterable[Arrival],
    exactly_once: Collection[str] = (),
    compacted: Collection[str] = (),
) -> Report:
    """The arrivals of each key come in Kafka's order. No two queues have the same key."""
    report, seen = Report(), set[str]()
    latest_began: dict[str, float] = {}
    latest_position: dict[tuple[str, int], int] = {}
    last: dict[str | None, str] = {}
    last_to_appear: dict[str | None, str] = {}
    for id, key, published_at in arrivals:
        write, last[key] = writes.get(id), id
        if write is None or write.outcome == "failed" or write.key != key:
            report.phantom.append(id)
        elif id in seen:
            report.duplicates += 1
            if write.queue in exactly_once:
                report.repeated.append(id)
        else:
            seen.add(id)
            last_to_appear[key] = id
            if write.not_before is not None:
                if published_at + 0.001 < write.not_before:  # Kafka keeps whole milliseconds
                    report.early.append(id)
            elif key is not None:
                overtaken = latest_began.get(key, -inf) > write.committed
                if overtaken or latest_position.get((key, write.transaction), -1) > write.position:
                    report.out_of_order.append(id)
                latest_began[key] = max(latest_began.get(key, -inf), write.began)
                place = (key, write.transaction)
                latest_position[place] = max(latest_position.get(place, -1), write.position)
    report.delivered = len(seen)
    report.lost = [id for id, write in writes.items() if write.outcome == "done" and id not in seen]
    stale = set()
    for write in writes.values():
        if write.queue in compacted and write.outcome == "done" and write.key is not None:
            end = last.get(write.key)
            if end is None or end != last_to_appear.get(write.key) or write.follows(writes[end]):
                stale.add(write.key)
    report.stale_keys = sorted(stale)
    return report
