"""What a relay reads from the outbox."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple
from uuid import UUID

from relay.store.queries import Caller, array

# One message inside a relay. A plain tuple, because it makes several hundred thousand of them a second.
Row = tuple[int, bytes | None, bytes | None, bytes, bytes | None, int, float]
SEQ: Final = 0
KEY: Final = 1
VALUE: Final = 2
ID: Final = 3
HEADERS: Final = 4  # as JSON text
SIZE: Final = 5
CREATED: Final = 6


@dataclass(frozen=True)
class Page:
    queue: str
    rows: list[Row]
    reached: int = 0  # the scan has covered the queue up to this number
    is_closed: bool = False  # paused, or a pull queue
    failed: Collection[int] = ()
    unreadable: Collection[int] = ()


class Snapshot(NamedTuple):
    """The state of the database that a fetch read."""

    text: str
    last_seq: int
    next_xid: int
    late_bound: int | None  # messages above it may have been committed since the fetch before


class Horizon(NamedTuple):
    """What the last fetch could not see, with a bound below the numbers that each of those transactions holds."""

    snapshot: str
    open: Mapping[int, int]
    young_bound: int  # for the transactions too young for the snapshot to list


class Position(NamedTuple):
    queue: str
    cursor: int
    lanes: int
    held_keys: Collection[bytes]


class Wait(NamedTuple):
    quiet: float  # how long nothing has been sent
    timeout: float


class Fetched(NamedTuple):
    pages: list[Page]
    visited: int  # how many of the positions it got to; those among them with no page have nothing new
    snapshot: Snapshot


class _Columns(NamedTuple):
    """The SQL type relay.page."""

    queue: str
    reached: int
    is_closed: bool
    failed: list[int] | None
    unreadable: list[int] | None
    seqs: list[int] | None
    keys: list[bytes | None]
    values: list[bytes | None]
    ids: bytes
    headers: list[bytes | None]
    sizes: list[int]
    created: list[float]
    snapshot: str
    last_seq: int
    next_xid: int
    late_bound: int | None
    visited: int

    def page(self) -> Page:
        rows: list[Row] = []
        if self.seqs:
            ids = self.ids.split()
            rows = sorted(
                zip(self.seqs, self.keys, self.values, ids, self.headers, self.sizes, self.created, strict=True)
            )
        return Page(self.queue, rows, self.reached, self.is_closed, set(self.failed or ()), self.unreadable or ())


def fetch(
    caller: Caller, me: UUID, positions: Sequence[Position], horizon: Horizon, most: int, budget: int, wait: Wait | None
) -> Fetched | None:
    """None if what the relay remembers of the database no longer holds."""
    held = {each.queue: [key.decode() for key in each.held_keys] for each in positions if each.held_keys}
    found = caller.call(
        "wait_and_fetch" if wait else "fetch",
        **(wait._asdict() if wait else {}),
        me=me,
        queues=[each.queue for each in positions],
        cursors=array(each.cursor for each in positions),
        lanes=array(each.lanes for each in positions),
        held=json.dumps(held, ensure_ascii=False),
        most=most,
        budget=budget,
        last_snapshot=horizon.snapshot,
        open_xids=array(horizon.open),
        bounds=array(horizon.open.values()),
        young_bound=horizon.young_bound,
    )
    rows = [_Columns(*row) for row in found]
    if not (rows and rows[-1].snapshot):
        return None
    *pages, summary = rows
    snapshot = Snapshot(summary.snapshot, summary.last_seq, summary.next_xid, summary.late_bound)
    return Fetched([page.page() for page in pages], summary.visited, snapshot)


def fetch_retries(caller: Caller, lanes: Mapping[str, int], most: int, budget: int) -> list[Page]:
    found = caller.call("fetch_retries", queues=list(lanes), lanes=array(lanes.values()), most=most, budget=budget)
    return [_Columns(*row).page() for row in found]


def cleared(caller: Caller, holds: Sequence[tuple[str, int]]) -> set[int]:
    """Of these messages, each a queue and a number, the numbers of those that no longer wait as failed."""
    queues, seqs = zip(*holds, strict=True)
    return {seq for (seq,) in caller.call("cleared", queues=list(queues), seqs=array(seqs))}


def discover(caller: Caller, known: list[str], most: int | None = None) -> list[str]:
    return [queue for (queue,) in caller.call("discover", known=known, most=most)]


def promote(caller: Caller, queues: list[str]) -> float | None:
    """Puts due messages into their queues' order. Returns the seconds until the next is due, if one is scheduled."""
    due_in: float | None = caller.call("promote", queues=queues)[0][0]
    return due_in


def mend_numbering(caller: Caller) -> int | None:
    """If the sequence was behind the stored numbers, returns how many messages were renumbered."""
    lifted: int | None = caller.call("mend_numbering")[0][0]
    return lifted


def last_seq(caller: Caller) -> int:
    return int(caller.call("last_seq")[0][0])


def remaining(caller: Caller, queues: list[str], last: int) -> dict[str, int]:
    return dict(caller.call("remaining", queues=queues, last=last))
