"""The queries behind the web page, besides those of the commands. Each only reads, and its work is bounded."""

from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypedDict

from relay.store.operating import Selection
from relay.store.queries import Caller


class Line(TypedDict):
    """A message as a list shows it."""

    id: str
    queue: str
    seq: int
    key: str | None
    state: str
    attempts: int
    last_error: str | None
    created_at: str  # as are the other times, in ISO 8601
    delivered_at: str | None
    form: Literal["json", "bytes", "tombstone"]
    beginning: str | None  # of a small JSON payload


class Header(TypedDict):
    name: str
    value: str | None
    is_cut: bool


class Details(Line):
    deliver_at: str | None
    retry_at: str | None
    traceback: str | None
    size: int  # of the whole payload
    is_replay: bool  # of a message of its own queue
    headers: list[Header]  # the first of them
    header_count: int


class Opened(NamedTuple):
    details: Details
    payload: bytes  # as much of it as was asked for


class Found(NamedTuple):
    place: str | None  # where the search goes on; None at its end
    lines: list[Line]


class Neighbours(NamedTuple):
    lines: list[Line]
    is_whole: bool  # false if the key may have others


class QueueDetails(TypedDict):
    destination: dict[str, Any] | None
    pull: dict[str, Any] | None
    pauses: list[str]


def browse(caller: Caller, selection: Selection, most: int, patience: timedelta, place: str | None = None) -> Found:
    return Found(*caller.call("browse", selection=selection.as_json(), most=most, patience=patience, place=place)[0])


def message_at(caller: Caller, queue: str, seq: int, most_bytes: int, delivered_at: str | None = None) -> Opened | None:
    rows = caller.call("message_at", queue=queue, seq=seq, delivered_at=delivered_at, most_bytes=most_bytes)
    return Opened(*rows[0]) if rows else None


def neighbours(caller: Caller, message: Line, most: int) -> Neighbours:
    """The message among up to `most` of its key on each side, in the order of their numbers."""
    where = {"queue": message["queue"], "key": message["key"], "seq": message["seq"], "most": most + 1}
    lines, is_whole = [message], True
    for is_later in (False, True):
        side = Neighbours(*caller.call("neighbours", **where, is_later=is_later)[0])
        lines += sorted(side.lines, key=lambda line: abs(line["seq"] - message["seq"]))[:most]
        is_whole = is_whole and side.is_whole and len(side.lines) <= most
    return Neighbours(sorted(lines, key=lambda line: line["seq"]), is_whole)


def queue_details(caller: Caller, queue: str) -> QueueDetails:
    details: QueueDetails = caller.call("queue_details", queue=queue)[0][0]
    return details


def past_rates(caller: Caller, step_seconds: int, steps: int) -> dict[int, dict[str, float]]:
    """By how many steps ago, and then by queue."""
    return dict(caller.call("past_rates", step_seconds=step_seconds, steps=steps))
