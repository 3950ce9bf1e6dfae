"""Compares what was written with what Kafka holds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple

Outcome = Literal["done", "failed", "unknown"]


@dataclass(slots=True)
class Write:
    """Times are ticks of one counter: `began` before the insert, `committed` after the commit was acknowledged."""

    key: str | None
    transaction: int
    position: int
    began: float
    committed: float = inf
    outcome: Outcome = "unknown"  # a message that was rolled back or cancelled has "failed"
    not_before: float | None = None  # for a scheduled message, in seconds since the epoch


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

    @property
    def is_clean(self) -> bool:
        return not (self.lost or self.phantom or self.early or self.out_of_order)


def check(writes: Mapping[str, Write], arrivals: Iterable[Arrival]) -> Report:
    """The arrivals of each key come in Kafka's order."""
    report, seen = Report(), set[str]()
    latest_began: dict[str, float] = {}
    latest_position: dict[tuple[str, int], int] = {}
    for id, key, published_at in arrivals:
        write = writes.get(id)
        if write is None or write.outcome == "failed" or write.key != key:
            report.phantom.append(id)
        elif id in seen:
            report.duplicates += 1
        else:
            seen.add(id)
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
    return report
