"""What is known of one topic, and how a route delivers to it. No I/O."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from relay.config.model import Delivery
from relay.failure import Cause, Failure

_NO_LEADER = -1


class Settings(NamedTuple):
    is_compacted: bool | None = None  # None if the settings may not be read
    most_bytes: int | None = None  # of a batch as the relay hands it over; None if that cannot be told
    fewest_in_sync: int = 1
    why_unread: str = ""
    asked_at: float = 0


@dataclass(frozen=True)
class Topic:
    leaders: tuple[int, ...] = ()  # the broker of each partition
    failure: Failure | None = None
    asked_at: float = field(default_factory=time.monotonic)
    settings: Settings = field(default_factory=Settings)
    in_sync: Mapping[int, int] = field(default_factory=dict)  # how many replicas are, for each partition where not all

    @property
    def partitions(self) -> int:
        return len(self.leaders)

    @cached_property
    def offline(self) -> frozenset[int]:
        return frozenset(partition for partition, leader in enumerate(self.leaders) if leader == _NO_LEADER)

    def leader(self, partition: int) -> int:
        return self.leaders[partition] if partition < self.partitions else _NO_LEADER

    def lacks_replicas(self, partition: int) -> bool:
        return partition in self.in_sync and self.in_sync[partition] < self.settings.fewest_in_sync

    def obstacle(self, name: str, partition: int) -> Failure | None:
        if partition in self.offline and not self.failure:
            return Failure(Cause.offline, f"topic {name}: partition {partition} is offline: it has no leader")
        return self.failure


class Mode(NamedTuple):
    delivery: Delivery
    reason: str
    is_compacted: bool | None


def mode_of(chosen: Delivery | None, name: str, settings: Settings) -> Mode:
    """On a compacted topic a late duplicate stays for good, and can bring a deleted key back."""
    if chosen:
        delivery, reason = chosen, "its route says so"
    elif settings.is_compacted:
        delivery, reason = Delivery.exactly_once, f"topic {name} is compacted"
    elif settings.is_compacted is None:
        delivery, reason = Delivery.at_least_once, f"the settings of topic {name} cannot be read: {settings.why_unread}"
    else:
        delivery, reason = Delivery.at_least_once, f"topic {name} is not compacted"
    return Mode(delivery, reason, settings.is_compacted)
