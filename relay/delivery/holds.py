"""What waits behind the failed messages of one queue. No I/O.

Each hold is named by the number of a failed message, and lasts until that message has cleared: until it is delivered,
deleted, dead or moved.
"""

from collections.abc import Iterable
from typing import NamedTuple

from relay.failure import Failure

MOST_HELD_KEYS = 20_000  # past this the queue waits, so that memory stays bounded


class Outage(NamedTuple):
    partition: int | None  # None for all of them
    failure: Failure | None  # None while a batch is only overdue

    def covers(self, partition: int) -> bool:
        return self.partition in (None, partition)


class Holds:
    __slots__ = ("_keys_by_seq", "keys", "last_rejection", "outages")

    def __init__(self) -> None:
        self._keys_by_seq: dict[int, bytes] = {}
        self.keys: set[bytes] = set()
        self.outages: dict[int, Outage] = {}
        self.last_rejection: Failure | None = None

    def __bool__(self) -> bool:
        return bool(self.keys or self.outages)

    @property
    def seqs(self) -> set[int]:
        return self._keys_by_seq.keys() | self.outages.keys()

    @property
    def has_too_many_keys(self) -> bool:
        return len(self._keys_by_seq) >= MOST_HELD_KEYS

    def covers(self, partition: int) -> bool:
        return any(outage.covers(partition) for outage in self.outages.values())

    def covers_all(self, partitions: int) -> bool:
        down = {outage.partition for outage in self.outages.values()}
        return None in down or len(down) >= partitions

    def hold_key(self, seq: int, key: bytes | None, failure: Failure | None = None) -> None:
        if key is not None:
            self._keys_by_seq[seq] = key
            self.keys.add(key)
        if failure and failure.fault == "message":
            self.last_rejection = failure

    def hold_partitions(self, seq: int, outage: Outage) -> None:
        self.outages[seq] = outage

    def lift_outages(self, seqs: Iterable[int]) -> None:
        for seq in list(seqs):
            self.outages.pop(seq, None)

    def lift(self, seqs: set[int]) -> None:
        self.lift_outages(seqs)
        for seq in seqs:
            self._keys_by_seq.pop(seq, None)
        self.keys = set(self._keys_by_seq.values())
