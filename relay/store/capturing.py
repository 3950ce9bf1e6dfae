"""The queries that begin, end and backfill captures. They need the rights of the table's and the schema's owner."""

from enum import StrEnum
from typing import NamedTuple

from relay.store.queries import Caller


class Via(StrEnum):
    trigger = "trigger"
    log = "log"


class Wanted(NamedTuple):
    table: str  # named as in SQL
    queue: str
    columns: list[str]
    envelope: bool
    via: str


class Backfilled(NamedTuple):
    sent: int
    is_done: bool


def take_turn(caller: Caller) -> None:
    """Waits for any other command that is changing captures. The turn lasts as long as the transaction."""
    caller.call("lock_captures")


def is_captured(caller: Caller, wanted: Wanted) -> bool:
    return bool(caller.call("is_captured", **wanted._asdict())[0][0])


def check(caller: Caller, wanted: Wanted) -> None:
    caller.call("check_capture", **wanted._asdict())


def check_log_access(caller: Caller) -> None:
    caller.call("check_log_access")


def is_from_log(caller: Caller, table: str, queue: str | None) -> bool:
    return bool(caller.call("is_from_log", table=table, queue=queue)[0][0])


def stop_writers(caller: Caller, table: str) -> None:
    caller.call("stop_writers", table=table)


def begin(caller: Caller, wanted: Wanted) -> None:
    caller.call("begin_capture", **wanted._asdict())


def end(caller: Caller, table: str, queue: str | None) -> list[str]:
    """Returns their queues."""
    return [queue for queue, _ in caller.call("end_captures", table=table, queue=queue)]


def old_captures(caller: Caller) -> list[tuple[str, str]]:
    """The table and the queue of each that still has the trigger of release 0.1.0."""
    return list(caller.call("old_captures"))


def renew(caller: Caller, table: str, queue: str) -> bool:
    return bool(caller.call("renew_capture", table=table, queue=queue)[0][0])


def has_log_captures(caller: Caller) -> bool:
    return bool(caller.call("has_log_captures")[0][0])


def stop_stream(caller: Caller) -> str | None:
    """Returns the slot, if there is one to drop."""
    slot: str | None = caller.call("stop_stream")[0][0]
    return slot


def drop_slot(caller: Caller, slot: str) -> None:
    caller.call("drop_slot", slot=slot)


def forget_slot(caller: Caller) -> None:
    caller.call("forget_slot")


def make_slot(caller: Caller) -> None:
    caller.call("plan_slot")
    caller.call("create_slot")


def backfill(caller: Caller, table: str, queue: str | None, rows: int, restart: bool) -> Backfilled:
    return Backfilled(*caller.call("backfill", table=table, queue=queue, rows=rows, restart=restart)[0])


def rows_to_backfill(caller: Caller, table: str, queue: str | None) -> int | None:
    estimate: int | None = caller.call("rows_to_backfill", table=table, queue=queue)[0][0]
    return estimate
