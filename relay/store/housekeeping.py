"""The work that no delivery waits for: archiving, pruning and counting."""

from datetime import datetime, timedelta
from typing import NamedTuple

from relay.store.queries import Caller


class Archived(NamedTuple):
    reached: datetime | None  # when the last receipt that it archived was written
    is_more: bool


class Count(NamedTuple):
    queue: str
    state: str
    messages: int
    oldest_due_age: float | None


def archive_receipts(caller: Caller, after: datetime | None, age: timedelta) -> Archived:
    """Archives a share of the receipts that were written after that time, and at least that long ago."""
    return Archived(*caller.call("archive_receipts", after=after, age=age)[0])


def prune(caller: Caller) -> bool:
    """Removes a share of what has expired. True if there may be more."""
    return bool(caller.call("prune")[0][0])


def backlog(caller: Caller) -> list[Count]:
    return [Count(*row) for row in caller.call("backlog")]
