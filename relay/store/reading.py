"""How a relay finds its work in the outbox."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Final, NamedTuple
from uuid import UUID

from relay.store.queries import Caller, array, as_json
from relay.store.session import Session

# One message inside a relay. A plain tuple, because it makes several hundred thousand of them a second.
Row = tuple[int, bytes | None, bytes | None, bytes, bytes | None, int, float, int | None, int, Any]
SEQ: Final = 0
KEY: Final = 1
VALUE: Final = 2
ID: Final = 3
HEADERS: Final = 4  # as JSON text
SIZE: Final = 5
CREATED: Final = 6
VERSION: Final = 7  # the number that it first had, if it has had another since
_FLAGS: Final = 8
_SUMMARY: Final = 9  # only in a fetch's last row, which is no message

_HAS_FAILED, _IS_UNREADABLE = 1, 2
_flags_of = itemgetter(_FLAGS)


@dataclass(frozen=True)
class Page:
    queue: str
    rows: list[Row]
    reached: int = 0  # the scan has covered the queue up to this number
    is_off_limits: bool = False  # paused, a pull queue, or waiting for a transaction in doubt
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


class Reviewed(NamedTuple):
    retries: list[Page]
    paused: list[str]
    in_doubt: set[str]


def fetch(
    session: Session,
    me: UUID,
    positions: Sequence[Position],
    horizon: Horizon,
    most: int,
    budget: int,
    wait: Wait | None,
) -> Callable[[], Fetched | None]:
    """Returns a function that parses the answer, or gives None if what the relay remembers no longer holds."""
    held = {each.queue: [key.hex() for key in each.held_keys] for each in positions if each.held_keys}
    parameters = {
        "me": me,
        "queues": [each.queue for each in positions],
        "cursors": array(each.cursor for each in positions),
        "lanes": array(each.lanes for each in positions),
        "held": as_json(held),
        "most": most,
        "budget": budget,
        "last_snapshot": horizon.snapshot,
        "open_xids": array(horizon.open),
        "bounds": array(horizon.open.values()),
        "young_bound": horizon.young_bound,
    }
    if wait:
        return partial(_parse_fetch, session.call("wait_and_fetch", **wait._asdict(), **parameters))
    make_rows = session.call_for_many_rows("fetch", **parameters)
    return lambda: _parse_fetch(make_rows())


def review(caller: Caller, lanes: Mapping[str, int], most: int, budget: int) -> Reviewed:
    rows = caller.call("review", queues=list(lanes), lanes=array(lanes.values()), most=most, budget=budget)
    summary = rows[-1][_SUMMARY]
    return Reviewed(_pages(rows), summary["paused"], set(summary["in_doubt"]))


def _parse_fetch(rows: list[Row]) -> Fetched | None:
    if not (rows and (summary := rows[-1][_SUMMARY])):
        return None
    return Fetched(_pages(rows), summary["visited"], Snapshot(**summary["snapshot"]))


def _pages(rows: list[Row]) -> list[Page]:
    pages, start = [], 0
    for listed in rows[-1][_SUMMARY]["pages"]:
        own, start = rows[start : listed["end"]], listed["end"]
        flagged = list(filter(_flags_of, own))
        failed = {row[SEQ] for row in flagged if row[_FLAGS] & _HAS_FAILED}
        unreadable = {row[SEQ] for row in flagged if row[_FLAGS] & _IS_UNREADABLE}
        pages.append(
            Page(listed["queue"], own, listed.get("reached", 0), "is_off_limits" in listed, failed, unreadable)
        )
    return pages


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
