"""Decides which messages of one queue may be sent next. No I/O.

The rule: a message goes only when each earlier one of its key is acknowledged, gone, or in the same batch.

It holds because every undelivered row at or below the cursor is either in hand (waiting here in order, in flight, or
not yet recorded) or was dropped under a hold, and a hold is never lifted without starting the scan again from zero.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

from relay.delivery.holds import Holds, Outage
from relay.failure import Failure
from relay.store.reading import KEY, SEQ, SIZE, Page, Row

_PIECES = 8  # a rejected batch is cut into this many, until the guilty message stands alone
_KEYLESS_RUN = 256  # messages without a key go to one partition this many at a time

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


class _Search(NamedTuple):
    """A bad message lies at or below this number, and is looked for in batches of at most this many rows."""

    last_seq: int
    most_rows: int


class Buffer:
    """Its public fields are for reading. Only its own methods change them."""

    def __init__(self, partition_of: Callable[[bytes, int], int], batch_limit: int, overhead: int) -> None:
        self._partition_of = partition_of
        self._batch_limit = batch_limit
        self._overhead = overhead  # the most that a record adds to its row's size
        self._partitions = 1
        self._offline: Collection[int] = ()
        self._keyless_turn = 0
        self._cleared: set[int] = set()
        self._search: _Search | None = None
        self._needs_rewind = False
        self._rewound_from = -1
        self.cursor = 0
        self.generation = 0  # rises with each rewind; what was read under an older one is void
        self.restarts = 0
        self.is_caught_up = False
        self.is_off_limits = False  # paused, or now a pull queue
        self.in_hand: set[int] = set()
        self.waiting: dict[int, deque[Batch]] = {}
        self.in_flight: dict[int, Batch] = {}
        self.holds = Holds()

    @property
    def is_stopped(self) -> bool:
        """True while reading on would only find rows to drop."""
        return bool(self.holds) and (self.holds.covers_all(self._partitions) or self.holds.has_too_many_keys)

    def holds_to_review(self) -> set[int]:
        """The failed messages to ask the database about. One that is in hand may not be marked there yet."""
        return self.holds.seqs - self.in_hand

    def has_scanned(self, last: int) -> bool:
        return not self._cleared and not self._needs_rewind and (self.cursor >= last or self.is_stopped)

    # What the database says.

    def admit(self, page: Page, last_seq: int) -> None:
        """Takes in a page of the scan. A row that has failed before only holds its key; its retry comes by itself."""
        self.cursor, self.is_caught_up, self.is_off_limits = page.reached, page.reached >= last_seq, page.is_off_limits
        rows = page.rows
        if page.failed:
            for row in rows:
                if row[SEQ] in page.failed:
                    self.holds.hold_key(row[SEQ], row[KEY])
            rows = [row for row in rows if row[SEQ] not in page.failed]
        if not self.in_hand.isdisjoint(map(seq_of, rows)):
            rows = [row for row in rows if row[SEQ] not in self.in_hand]
        for partition, group in self._group(rows):
            if not self.holds.covers(partition):
                self.in_hand.update(map(seq_of, group))
                line = self.waiting.setdefault(partition, deque())
                # One batch leaves in a round, so a small one for each page would pile up behind a slow broker.
                started = line.pop().rows if line and not line[-1].is_suspect else []
                line.extend(self._cut(partition, started + group))

    def admit_nothing(self, last_seq: int) -> None:
        """The scan found nothing new."""
        self.cursor, self.is_caught_up, self.is_off_limits = last_seq, True, False

    def miss_scan(self, late_bound: int | None, last_seq: int) -> None:
        """A scan left this queue out. Late commits that it would have found lie above the bound."""
        if late_bound is not None:
            self.cursor = min(self.cursor, late_bound)
        self.is_caught_up = self.is_caught_up and self.cursor >= last_seq

    def admit_retries(self, rows: list[Row]) -> None:
        """A failed message was the first of its key, so it may go at any time. It goes alone, and past any hold."""
        for row in rows:
            if row[SEQ] not in self.in_hand:
                [(partition, _)] = self._group([row])
                self.in_hand.add(row[SEQ])
                self.waiting.setdefault(partition, deque()).extend(self._suspects(partition, [row], 1, is_retry=True))

    def note_cleared(self, seqs: set[int]) -> None:
        self._cleared |= seqs & self.holds_to_review()

    def lift_cleared_holds(self) -> None:
        """Unless the scan has yet to regain the ground that it last gave up, which it might otherwise never pass."""
        has_regained = self.is_caught_up or self.is_stopped or self.cursor > self._rewound_from
        if (self._cleared or self._needs_rewind) and has_regained:
            self.holds.lift(self._cleared - self.in_hand)
            self._cleared.clear()
            self._rewind()

    def sweep(self) -> None:
        """Scans once more from zero, for rows that were put in by hand with numbers of their own."""
        if self.is_caught_up:
            self.cursor, self.is_caught_up = 0, False

    def forget(self, seqs: Iterable[int]) -> None:
        """Call it for recorded rows only when no fetch is under way that could still see them."""
        self.in_hand.difference_update(seqs)

    # What Kafka says.

    def follow_topic(self, partitions: int, offline: Collection[int], batch_limit: int) -> bool:
        """Adopts the topic's partitions and size limit. False while batches cut under the old are still in flight."""
        self._offline = offline
        if partitions and (partitions, batch_limit) != (self._partitions, self._batch_limit):
            if self.in_flight:
                return False
            self._partitions, self._batch_limit = partitions, batch_limit
            self._regroup()
        return True

    def take(self, fits: Callable[[Batch], bool]) -> None:
        """Offers the next batch of each partition that has none in flight. One that `fits` is in flight from now."""
        held = self.holds.keys
        for partition, line in list(self.waiting.items()):
            while line and partition not in self.in_flight:
                batch = line[0]
                if held and not batch.is_retry:
                    self.forget(row[SEQ] for row in batch.rows if row[KEY] in held)
                    batch.rows = [row for row in batch.rows if row[KEY] not in held]
                if batch.rows:
                    if not fits(batch):
                        break
                    self.in_flight[partition] = batch
                line.popleft()
            if not line:
                del self.waiting[partition]

    def succeed(self, batch: Batch) -> None:
        del self.in_flight[batch.partition]

    def take_back(self, batch: Batch) -> None:
        """It was not delivered, through no fault of its own."""
        del self.in_flight[batch.partition]
        self._put_back(batch, [batch])

    def fail(self, batch: Batch, failure: Failure, flew_alone: bool) -> int | None:
        """Returns the message to record the failure on, or None if it only narrowed down the search for a bad one.

        In an outage the first message stands for the batch: it carries the error and the backoff, and its retry
        finds out when the outage is over.
        """
        del self.in_flight[batch.partition]
        first = batch.rows[0]
        if failure.fault == "message":
            self._end_outage(first[SEQ])  # which starts the scan again
            if len(batch.rows) > 1 or not flew_alone:
                self._split(batch)
                return None
            self._search = None
        else:
            self._drop(batch.rows[1:])
            self._begin_outage(first[SEQ], Outage(None if failure.fault == "topic" else batch.partition, failure))
        self.holds.hold_key(first[SEQ], first[KEY], failure)
        return first[SEQ]

    def hold_back(self, batch: Batch) -> None:
        """The batch, or another that it waits for, has been in flight too long: stop gathering rows behind it."""
        if not self.holds.covers(batch.partition):
            self._begin_outage(batch.rows[0][SEQ], Outage(batch.partition, None))

    def restart(self) -> None:
        """For a change of lanes or partitions, after which a retry may no longer speak for the outage that it held."""
        self.restarts += 1
        self.holds.lift_outages(self.holds.outages)
        self._rewind()

    def drop_waiting(self) -> None:
        """The queue has been paused, perhaps so that messages can be removed: they must be read again."""
        if self.waiting:
            self._rewind()

    def _regroup(self) -> None:
        """Sorts the waiting rows into the new partitions. If any row may have been passed by, it starts again."""
        batches = [batch for line in self.waiting.values() for batch in line]
        if self.holds or any(batch.is_suspect for batch in batches):
            self.restart()
            return
        rows = [row for batch in batches for row in batch.rows]  # a key's rows are all in one line, in order
        self.waiting = {partition: deque(self._cut(partition, group)) for partition, group in self._group(rows)}

    def _rewind(self) -> None:
        for line in self.waiting.values():
            self.forget(row[SEQ] for batch in line for row in batch.rows)
        self.waiting.clear()
        self._rewound_from, self._needs_rewind = self.cursor, False
        self.cursor, self.is_caught_up = 0, False
        self.generation += 1

    def _split(self, batch: Batch) -> None:
        step = -(-len(batch.rows) // _PIECES)
        if not self._put_back(batch, self._suspects(batch.partition, batch.rows, step, batch.is_retry)):
            known = self._search or _Search(0, step)  # what the rejection showed is kept for when the rows come again
            self._search = _Search(max(known.last_seq, *map(seq_of, batch.rows)), min(known.most_rows, step))

    def _put_back(self, batch: Batch, pieces: list[Batch]) -> bool:
        """At the head of its line. False if rows behind it have been dropped meanwhile: then it must come with them."""
        if batch.generation == self.generation and not self.holds.covers(batch.partition):
            self.waiting.setdefault(batch.partition, deque()).extendleft(reversed(pieces))
            return True
        self.forget(map(seq_of, batch.rows))
        self._rewind()
        return False

    def _suspects(self, partition: int, rows: list[Row], step: int, is_retry: bool) -> list[Batch]:
        pieces = (self._batch(partition, rows[start : start + step]) for start in range(0, len(rows), step))
        return [replace(piece, is_retry=is_retry, is_suspect=True) for piece in pieces]

    def _begin_outage(self, seq: int, outage: Outage) -> None:
        if self.holds.outages.get(seq, outage).partition != outage.partition:
            self._end_outage(seq)
        self.holds.hold_partitions(seq, outage)
        for partition in [partition for partition in self.waiting if outage.covers(partition)]:
            line = self.waiting.pop(partition)
            self._drop([row for batch in line if not batch.is_retry for row in batch.rows])
            if retries := deque(batch for batch in line if batch.is_retry):
                self.waiting[partition] = retries

    def _end_outage(self, seq: int) -> None:
        """The message that stood for an outage is now failing for another reason."""
        if seq in self.holds.outages:
            self.holds.lift_outages([seq])
            self._rewind()

    def _drop(self, rows: list[Row]) -> None:
        self.forget(map(seq_of, rows))
        self._needs_rewind |= any(row[KEY] is None for row in rows)  # another partition can take those

    def _group(self, rows: list[Row]) -> list[tuple[int, list[Row]]]:
        count, partition_of = self._partitions, self._partition_of
        groups: list[list[Row]] = [[] for _ in range(count + 1)]
        for row in rows:
            key = row[KEY]
            groups[count if key is None else partition_of(key, count)].append(row)
        if keyless := groups.pop():
            healthy = [p for p in range(count) if p not in self._offline and not self.holds.covers(p)] or [0]
            for start in range(0, len(keyless), _KEYLESS_RUN):
                self._keyless_turn += 1
                groups[healthy[self._keyless_turn % len(healthy)]] += keyless[start : start + _KEYLESS_RUN]
        return [(partition, group) for partition, group in enumerate(groups) if group]

    def _cut(self, partition: int, rows: list[Row]) -> Iterator[Batch]:
        for batch in self._cut_by_size(partition, rows):
            if self._search and min(map(seq_of, batch.rows)) <= self._search.last_seq:
                yield from self._suspects(partition, batch.rows, self._search.most_rows, is_retry=False)
            else:
                yield batch

    def _cut_by_size(self, partition: int, rows: list[Row]) -> Iterator[Batch]:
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

    def _batch(self, partition: int, rows: list[Row]) -> Batch:
        return Batch(partition, rows, sum(map(_size_of, rows)) + self._overhead * len(rows), self.generation)
