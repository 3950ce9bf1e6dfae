"""Sends the ticks of recurring messages. Every relay and receiver does, and PostgreSQL lets one of them through."""

from typing import NamedTuple

from relay.cron import next_tick
from relay.store.queries import Caller, as_json

LOOK_GAP = 1.0  # for new schedules
_LEAST_GAP = 0.01
_GAP_WHILE_LOCKED = 0.1
_DOWNTIME_AFTER = 2  # a tick that is later than this also stands for those that have been missed since


class _Schedule(NamedTuple):
    """Times are seconds since the epoch, by the database's clock."""

    name: str
    cron: str
    timezone: str
    since: float
    next_at: float | None
    now: float


class _Step(NamedTuple):
    name: str
    since: float
    tick: float | None  # to send
    next_at: float | None
    error: str | None


def tick(caller: Caller, look_gap: float = LOOK_GAP) -> float:
    """Returns the seconds until it should be called again."""
    coming = [_Schedule(*row) for row in caller.call("coming_schedules", seconds=look_gap)]
    if steps := [_step(each) for each in coming if each.next_at is None or each.next_at <= each.now]:
        [(moved,)] = caller.call("tick", steps=as_json(steps))
        return 0 if moved else _GAP_WHILE_LOCKED
    return max(_LEAST_GAP, min([each.next_at - each.now for each in coming if each.next_at], default=look_gap))


def _step(schedule: _Schedule) -> _Step:
    name, cron, timezone, since, due, now = schedule
    after = since if due is None else now if now > due + _DOWNTIME_AFTER else due
    try:
        return _Step(name, since, due, next_tick(cron, timezone, after), None)
    except ValueError as error:
        return _Step(name, since, due, None, str(error))
