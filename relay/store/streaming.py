"""What the reader of the log asks and records."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

from relay.store.queries import Caller, array, as_json


class Position(NamedTuple):
    lsn: int  # where reading begins again
    counted: int  # the last number before that
    handled: int  # the changes up to this number are in Kafka or in the outbox


class Claimed(NamedTuple):
    slot: str
    position: Position


class Capture(NamedTuple):
    number: int
    table: int
    queue: str
    names: list[str]  # in the payload
    attnums: list[int]  # of the key's columns, then of the payload's
    has_envelope: bool
    since: int
    first_version: int
    tag: str
    layout: dict[int, str]  # the table's columns, at a time no later than the recorded position
    layout_now: dict[int, str]
    is_off_limits: bool  # its queue is paused, or a pull queue
    has_full_identity: bool  # in every partition


class Captures(NamedTuple):
    lsn: int  # all this was in force by then
    captures: list[Capture]
    types: dict[int, Any]


class Looked(NamedTuple):
    is_current: bool  # false if the transaction that it was to follow cannot be seen yet
    captures: Captures


class Spilled(NamedTuple):
    """A change for the outbox."""

    capture: int
    op: str
    key: str
    version: int
    problem: str | None
    id: str
    committed_at: float
    payload: bytes | None


class SlotStatus(TypedDict):
    name: str
    relay: str | None  # that reads it
    lag_bytes: int | None
    held_bytes: int | None
    loss: str | None  # why it can no longer be read


def slot(caller: Caller) -> SlotStatus | None:
    found: SlotStatus | None = caller.call("slot_figures")[0][0]
    return found


def claim(caller: Caller, me: UUID) -> Claimed | None:
    for name, lsn, counted, handled in caller.call("claim_stream", me=me):
        return Claimed(name, Position(int(lsn), counted, handled))
    return None


def release(caller: Caller, me: UUID, transactional_ids: Sequence[str]) -> None:
    caller.call("release_stream", me=me, ids=list(transactional_ids))


def captures(caller: Caller, me: UUID, after_xid: int | None, types: Collection[int]) -> Looked | None:
    """None if the reader's turn is over."""
    for is_current, lsn, listed, described in caller.call("log_captures", me=me, after=after_xid, types=array(types)):
        layouts = ("layout", "layout_now")
        found = [Capture(**each | {name: _by_number(each[name]) for name in layouts}) for each in listed]
        return Looked(is_current, Captures(int(lsn), found, _by_number(described)))
    return None


def note_layout(caller: Caller, capture: int, layout: Mapping[int, str]) -> None:
    caller.call("note_layout", capture=capture, layout=as_json(layout))


def note_gap(caller: Caller, capture: int, gap: str) -> None:
    caller.call("note_gap", capture=capture, gap=gap)


def open_for_changes(caller: Caller, me: UUID, queue: str) -> bool | None:
    """Whether its changes may go straight to Kafka. None if that is likely to be so in a moment."""
    is_open: bool | None = caller.call("open_for_changes", me=me, queue=queue)[0][0]
    return is_open


def advance(
    caller: Caller,
    me: UUID,
    position: Position,
    spilled: Sequence[Spilled],
    published: Mapping[str, int],
    pending: Collection[tuple[str, int]],
) -> bool:
    """False if the reader's turn is over."""
    [(is_reader,)] = caller.call(
        "advance_stream",
        me=me,
        **position._asdict(),
        changes=as_json([each[:-1] for each in spilled]),
        payloads=b"\n".join(each.payload or b"" for each in spilled).decode(),
        published=as_json(published),
        ids=[id for id, _ in pending],
        tokens=array(token for _, token in pending),
    )
    return bool(is_reader)


def mark_log(caller: Caller) -> str:
    return str(caller.call("mark_log")[0][0])


def has_read(caller: Caller, mark: str) -> bool | None:
    """None if the log never will be read that far."""
    is_read: bool | None = caller.call("has_read_log", mark=mark)[0][0]
    return is_read


def _by_number(members: Mapping[str, Any]) -> dict[int, Any]:
    return {int(number): member for number, member in members.items()}
