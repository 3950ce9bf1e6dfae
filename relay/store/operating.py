"""The queries behind an operator's commands."""

from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

from relay import keys
from relay.store.queries import Caller, as_json
from relay.store.streaming import SlotStatus

Progress = dict[str, Any]  # where relay.act() goes on
Problem = dict[str, Any]  # its `kind` says which other keys it has


class State(StrEnum):
    scheduled = "scheduled"
    ready = "ready"
    leased = "leased"
    retrying = "retrying"
    blocked = "blocked"
    dead = "dead"
    delivered = "delivered"


class Action(StrEnum):
    retry = "retry"
    discard = "discard"
    move = "move"
    replay = "replay"
    purge = "purge"


@dataclass(frozen=True)
class Selection:
    id: UUID | None = None
    queue: str | None = None  # a glob
    key: str | None = None  # a text key, or any key's hex form: bytes:00ff
    state: State | None = None
    since: datetime | None = None
    until: datetime | None = None
    allow_older: bool = False  # even if a key of a compacted topic then ends on an older value
    is_exact: bool = False  # the queue is a name, whatever it holds
    numbers: tuple[int, ...] = ()  # only the messages that have these

    def as_json(self) -> str:
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        return as_json(
            {
                name: value if isinstance(value, bool | tuple) else str(value)
                for name, value in given.items()
                if value not in (None, False, ())
            }
        )


class StoredMessage(NamedTuple):
    id: UUID
    queue: str
    key: str | None  # as a selection takes it
    state: str
    attempts: int
    last_error: str | None
    created_at: datetime
    deliver_at: datetime | None
    retry_at: datetime | None
    delivered_at: datetime | None
    tombstone: bool
    headers: dict[str, Any] | None
    payload: str | None  # as PostgreSQL prints it, so numbers keep their digits
    payload_bytes: bytes | None
    traceback: str | None  # of a handler's last failure


class QueueStatus(TypedDict):
    queue: str
    kind: str
    paused: bool
    counts: dict[str, int]
    approximate: bool
    oldest_due_seconds: float | None
    delivered_per_second: float
    delivery: str | None  # as a relay last found it
    delivery_reason: str | None


class RelayStatus(TypedDict):
    name: str
    routes: list[str]
    reaches_kafka: bool
    lanes: dict[str, int]


class ReceiverStatus(TypedDict):
    name: str
    group: str | None  # None for a worker
    queues: list[str]
    topics: list[str]
    running: int


class ScheduleStatus(TypedDict):
    name: str
    cron: str
    timezone: str
    queue: str
    since: str  # as are the other times, in ISO 8601
    next_at: str | None
    now: str
    error: str | None


class CaptureStatus(TypedDict):
    table: str
    queue: str
    via: str
    envelope: bool
    columns: list[str]
    backfill: str  # not started, running or done
    backfilled: int
    estimated_rows: int | None


class Status(TypedDict):
    queues: list[QueueStatus]
    relays: list[RelayStatus]
    receivers: list[ReceiverStatus]
    schedules: list[ScheduleStatus]
    captures: list[CaptureStatus]
    slot: SlotStatus | None
    problems: list[Problem]
    complete: bool  # false if a lock kept part of it from being read


class Step(NamedTuple):
    progress: Progress | None  # None at the end
    messages: int


class HistoryEnd(NamedTuple):
    queue: str | None  # None for all
    delivered_at: datetime  # of the last message that is gone


class Undelivered(NamedTuple):
    queue: str
    tombstones: int
    others: int
    is_moving: bool


class Traces(NamedTuple):
    """Where a key is still known."""

    versions: list[str]  # scopes
    backfills: list[str]  # tables


class Resumed(NamedTuple):
    resumed: list[str]
    still_paused_by: list[str]


class Rights(NamedTuple):
    role: str
    missing: list[str] | None


def status(caller: Caller) -> Status:
    found: Status = caller.call("status")[0][0]
    return found


def find(caller: Caller, selection: Selection, most: int) -> list[StoredMessage]:
    return [StoredMessage(*row) for row in caller.call("find", selection=selection.as_json(), most=most)]


def act(
    caller: Caller, action: Action, selection: Selection, target: str | None, dry_run: bool, progress: Progress
) -> Step:
    given = {"selection": selection.as_json(), "target": target, "dry_run": dry_run, "progress": as_json(progress)}
    return Step(*caller.call("act", action=action.value, **given)[0])


def history_ends(caller: Caller, selection: Selection) -> list[HistoryEnd]:
    return [HistoryEnd(*row) for row in caller.call("history_ends", selection=selection.as_json())]


def lacks_tombstone(caller: Caller, selection: Selection) -> list[str]:
    """The queues whose compacted topics may still hold a value for the selected key."""
    return [queue for (queue,) in caller.call("lacks_tombstone", selection=selection.as_json())]


def copies_elsewhere(caller: Caller, selection: Selection) -> list[str]:
    return [queue for (queue,) in caller.call("copies_elsewhere", selection=selection.as_json())]


def send_tombstone(caller: Caller, queue: str, key: str) -> None:
    key_bytes = keys.from_hex_form(key)
    caller.call("send_tombstone", queue=queue, key=None if key_bytes else key, key_bytes=key_bytes)


def undelivered(caller: Caller, selection: Selection, sent_by: datetime) -> list[Undelivered]:
    return [Undelivered(*row) for row in caller.call("undelivered_of", selection=selection.as_json(), sent_by=sent_by)]


def erase_traces(caller: Caller, key: str, scopes: str | None) -> Traces:
    version_keys = list(keys.version_keys(keys.from_hex_form(key) or key.encode()))
    return Traces(*caller.call("erase_traces", key=key, version_keys=version_keys, scopes=scopes)[0])


def ago(caller: Caller, span: timedelta) -> datetime:
    """By the database's clock."""
    moment: datetime = caller.call("ago", span=span)[0][0]
    return moment


def pause(caller: Caller, queue: str) -> None:
    caller.call("pause", queue=queue)


def lift_pause(caller: Caller, pattern: str) -> None:
    """That one, and none that it covers."""
    caller.call("lift_pause", pattern=pattern)


def resume(caller: Caller, queue: str) -> Resumed:
    return Resumed(*caller.call("resume", queue=queue)[0])


def rights_to_run(caller: Caller) -> Rights:
    return Rights(*caller.call("missing_rights")[0])


def recent_queues(caller: Caller) -> list[str]:
    """Those that a relay has open, or has delivered from in the last hour."""
    return [queue for (queue,) in caller.call("recent_queues")]


def identity(caller: Caller) -> tuple[object, ...]:
    """The same for two connections to one database, whatever their addresses and roles."""
    return tuple(caller.call("identity")[0])
