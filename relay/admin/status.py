"""The state of the outbox, with each problem in words."""

from datetime import UTC, datetime

from relay.admin import problems
from relay.cron import next_tick
from relay.store import operating
from relay.store.operating import Problem, ScheduleStatus, Status
from relay.store.queries import Caller

_TICK_OVERDUE_AFTER = 5


def read_status(caller: Caller) -> Status:
    """Each problem gains a `summary` and a `fix`."""
    status = operating.status(caller)
    for schedule in status["schedules"]:
        status["problems"] += _schedule_problems(schedule)
    for problem in status["problems"]:
        problem["summary"], problem["fix"] = problems.explain(problem)
    return status


def _schedule_problems(schedule: ScheduleStatus) -> list[Problem]:
    """It first works out the next tick of a schedule that no relay or receiver has seen yet."""
    if schedule["next_at"] is None and schedule["error"] is None:
        try:
            tick = next_tick(
                schedule["cron"], schedule["timezone"], datetime.fromisoformat(schedule["since"]).timestamp()
            )
            schedule["next_at"] = datetime.fromtimestamp(tick, UTC).isoformat()
        except ValueError as error:
            schedule["error"] = str(error)
    if schedule["error"] or schedule["next_at"] is None:
        return [{"kind": "bad_schedule", "schedule": schedule["name"], "error": schedule["error"]}]
    late = (datetime.fromisoformat(schedule["now"]) - datetime.fromisoformat(schedule["next_at"])).total_seconds()
    return (
        [{"kind": "tick_overdue", "schedule": schedule["name"], "seconds": late}] if late > _TICK_OVERDUE_AFTER else []
    )
