"""Decides which messages of one queue may be sent next. No I/O.

The rule: a message goes only when each earlier one of its key is acknowledged, gone, or in the same batch.

It holds because every row at or below the cursor is either `taken` (waiting here in order, in flight, or being
settled) or was dropped under a hold, and a hold is never lifted without starting the scan again from zero.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter

from relay.message import KEY, SEQ, SIZE, Failure, Row

MOST_HELD_KEYS = 20_000  # past this the queue waits, so that memory stays bounded
_PIECES = 8  # a rejected batch is cut into this many, until the guilty message stands alone
_KEYLESS_RUN = 256

seq_of = itemgetter(SEQ)
_size_of = itemgetter(SIZE)


@dataclass(slots=True)
class Batch:
    partition: int
    rows: list[Row]
    bytes: int
    generation: int
    is_retry: bool = False
    is_suspect: bool = False  # goes to Kafka with no other queue's batch, so a rejection can be pinned on it
    is_alone: bool = True


@dataclass
class Outcomes:
    """What is to be written to the database."""

    delivered: list[int] = field(default_factory=list)
    failed: list[tuple[int, Failure]] = field(default_factory=list)


class Backlog:
    def __init__(self, partition_of: Callable[[bytes, int], int], batch_limit: int, overhead: int) -> None:
        self._partition_of = partition_of
        self._batch_limit = batch_limit
        self._overhead = overhead  # the most that a record adds to its row's size
        self.partitions = 1
        self.offline: Collection[int] = ()
        self.cursor = 0
        self.caught_up = False
        self.generation = 0  # rises with each rewind; what was read under an older one is void
        self.taken: set[int] = set()
        self.waiting: dict[int, deque[Batch]] = {}
        self.in_flight: dict[int, Batch] = {}
        self.outcomes = Outcomes()
        self.held_keys: set[bytes] = set()
        # Each hold lasts until the failed message that it is named after has cleared.
        self._key_holds: dict[int, bytes] = {}
        self._outages: dict[int, int | None] = {}  # a partition, or None for all
        self._cleared: set[int] = set()
        self._wants_rewind = False
        self._rewound_from = -1
        self._turn = 0

    @property
    def is_stopped(self) -> bool:
        """True while reading on would only find rows to drop."""
        down = set(self._outages.values())
        return None in down or len(down) >= self.partitions or len(self._key_holds) >= MOST_HELD_KEYS

    @property
    def holds(self) -> set[int]:
        """The failed messages to ask the database about. One that is taken may not be marked there yet."""
        return (self._key_holds.keys() | self._outages.keys()) - self.taken

    def has_scanned(self, last: int) -> bool:
        return not self._cleared and not self._wants_rewind and (self.cursor >= last or self.is_stopped)

    def waiting_size(self) -> tuple[int, int]:
        batches = [batch for line in self.waiting.values() for batch in line]
        return sum(len(batch.rows) for batch in batches), sum(batch.bytes for batch in batches)

    def admit(self, rows: list[Row], failed: Collection[int], reached: int, last_seq: int) -> None:
        """Takes in a page of the scan. A row that has `failed` before only holds its key; its retry comes by itself."""
        self.cursor, self.caught_up = reached, reached >= last_seq
        if failed:
            for row in rows:
                if row[SEQ] in failed:
                    self._hold_key(row[SEQ], row[KEY])
            rows = [row for row in rows if row[SEQ] not in failed]
        if not self.taken.isdisjoint(map(seq_of, rows)):
            rows = [row for row in rows if row[SEQ] not in self.taken]
        for partition, group in self._group(rows):
            if not self._is_down(partition):
                self.taken.update(map(seq_of, group))
                line = self.waiting.setdefault(partition, deque())
                # One batch leaves in a round, so a small one for each page would pile up behind a slow broker.
                started = line.pop().rows if line and not line[-1].is_suspect else []
                line.extend(self._cut(partition, started + group))

    def admit_retries(self, rows: list[Row]) -> None:
        """A failed message was the first of its key, so it may go at any time. It goes alone, and past any hold."""
        for row in rows:
            if row[SEQ] not in self.taken:
                [(partition, _)] = self._group([row])
                self.taken.add(row[SEQ])
                self.waiting.setdefault(partition, deque()).append(self._batch(partition, [row], True, True))

    def take(self, fits: Callable[[Batch], bool]) -> list[Batch]:
        """The next batch of each partition that has none in flight, as far as `fits` allows."""
        ready = []
        for partition, line in list(self.waiting.items()):
            while line and partition not in self.in_flight:
                batch = line[0]
                if self.held_keys and not batch.is_retry:
                    self.forget(row[SEQ] for row in batch.rows if row[KEY] in self.held_keys)
                    batch.rows = [row for row in batch.rows if row[KEY] not in self.held_keys]
                if batch.rows:
                    if not fits(batch):
                        break
                    self.in_flight[partition] = batch
                    ready.append(batch)
                line.popleft()
            if not line:
                del self.waiting[partition]
        return ready

    def land(self, batch: Batch, failure: Failure | None) -> bool:
        """Takes Kafka's answer. Returns False if it only narrowed down the search for a bad message."""
        del self.in_flight[batch.partition]
        seq, key = batch.rows[0][:2]
        if failure is None:
            self.outcomes.delivered.extend(map(seq_of, batch.rows))
            return True
        if failure.fault == "message":
            self._lift_outage(seq)
        if failure.fault == "message" and (len(batch.rows) > 1 or not batch.is_alone):
            self._search(batch)
            return False
        # The first message stands for the batch: it carries the error and the backoff, and its retry is the probe.
        self.outcomes.failed.append((seq, failure))
        self._hold_key(seq, key)
        if failure.fault != "message":
            self._drop(batch.rows[1:])
            self._hold_partition(seq, _scope(batch, failure))
        return True

    def stall(self, batch: Batch) -> None:
        """A batch has been in flight too long: stop gathering rows behind it."""
        if not self._is_down(batch.partition):
            self._hold_partition(batch.rows[0][SEQ], batch.partition)

    def forget(self, seqs: Iterable[int]) -> None:
        """Call it for settled rows only when no fetch is under way that could still see them."""
        self.taken.difference_update(seqs)

    def clear(self, seqs: Collection[int]) -> None:
        self._cleared.update(seqs)

    def release(self) -> None:
        """Lifts the holds that have cleared, unless the scan has yet to regain the ground that it last gave up."""
        if (self._cleared or self._wants_rewind) and (
            self.caught_up or self.is_stopped or self.cursor > self._rewound_from
        ):
            for seq in self._cleared - self.taken:
                self._key_holds.pop(seq, None)
                self._outages.pop(seq, None)
            self._cleared.clear()
            self.held_keys = set(self._key_holds.values())
            self.rewind()

    def look_back(self, floor: int) -> None:
        """A late commit may have put rows above `floor`."""
        if floor < self.cursor:
            self.cursor, self.caught_up = floor, False

    def rewind(self) -> None:
        for line in self.waiting.values():
            self.forget(row[SEQ] for batch in line for row in batch.rows)
        self.waiting.clear()
        self._rewound_from, self._wants_rewind = self.cursor, False
        self.cursor, self.caught_up = 0, False
        self.generation += 1

    def restart(self) -> None:
        """For a change of lanes or partitions, after which a probe may no longer speak for what it held."""
        self._outages.clear()
        self.rewind()

    def _search(self, batch: Batch) -> None:
        if batch.generation != self.generation or self._is_down(batch.partition):
            self.forget(map(seq_of, batch.rows))
            self.rewind()
            return
        step = -(-len(batch.rows) // _PIECES)
        pieces = [batch.rows[start : start + step] for start in range(0, len(batch.rows), step)]
        line = self.waiting.setdefault(batch.partition, deque())
        line.extendleft(self._batch(batch.partition, piece, batch.is_retry, True) for piece in reversed(pieces))

    def _hold_key(self, seq: int, key: bytes | None) -> None:
        if key is not None:
            self._key_holds[seq] = key
            self.held_keys.add(key)

    def _lift_outage(self, seq: int) -> None:
        """The message that stood for an outage is now failing for another reason."""
        if seq in self._outages:
            del self._outages[seq]
            self.rewind()

    def _hold_partition(self, seq: int, scope: int | None) -> None:
        if self._outages.get(seq, scope) != scope:
            self._lift_outage(seq)
        self._outages[seq] = scope
        for partition in [partition for partition in self.waiting if scope in (None, partition)]:
            line = self.waiting.pop(partition)
            self._drop([row for batch in line if not batch.is_retry for row in batch.rows])
            if retries := deque(batch for batch in line if batch.is_retry):
                self.waiting[partition] = retries

    def _drop(self, rows: list[Row]) -> None:
        self.forget(map(seq_of, rows))
        self._wants_rewind |= any(row[KEY] is None for row in rows)  # another partition can take those

    def _is_down(self, partition: int) -> bool:
        return any(scope in (None, partition) for scope in self._outages.values())

    def _group(self, rows: list[Row]) -> list[tuple[int, list[Row]]]:
        count, partition_of = self.partitions, self._partition_of
        groups: list[list[Row]] = [[] for _ in range(count + 1)]
        for row in rows:
            key = row[KEY]
            groups[count if key is None else partition_of(key, count)].append(row)
        if keyless := groups.pop():
            up = [p for p in range(count) if p not in self.offline and not self._is_down(p)] or [0]
            for start in range(0, len(keyless), _KEYLESS_RUN):
                self._turn += 1
                groups[up[self._turn % len(up)]] += keyless[start : start + _KEYLESS_RUN]
        return [(partition, group) for partition, group in enumerate(groups) if group]

    def _cut(self, partition: int, rows: list[Row]) -> Iterator[Batch]:
        whole = self._batch(partition, rows)
        if whole.bytes <= self._batch_limit:
            yield whole
            return
        start = used = 0
        for index, row in enumerate(rows):
            size = row[SIZE] + self._overhead
            if used and used + size > self._batch_limit:
                yield Batch(partition, rows[start:index], used, self.generation)
                start, used = index, 0
            used += size
        yield Batch(partition, rows[start:], used, self.generation)

    def _batch(self, partition: int, rows: list[Row], is_retry: bool = False, is_suspect: bool = False) -> Batch:
        size = sum(map(_size_of, rows)) + self._overhead * len(rows)
        return Batch(partition, rows, size, self.generation, is_retry, is_suspect)


def _scope(batch: Batch, failure: Failure) -> int | None:
    return None if failure.fault == "topic" else batch.partition
