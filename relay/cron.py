"""When a cron expression next ticks."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

_FIELDS_WITHOUT_SECONDS = 5
_MINUTE = 60


def next_tick(cron: str, timezone: str, after: float) -> float:
    """Both times are seconds since the epoch. A ValueError says what is wrong with the expression or the zone."""
    fields = cron.split()
    minutes, [seconds] = " ".join(fields[:_FIELDS_WITHOUT_SECONDS]), fields[_FIELDS_WITHOUT_SECONDS:] or ["0"]
    try:
        # cronsim follows daylight saving only without seconds, so those are found apart, within each minute.
        for minute in CronSim(minutes, datetime.fromtimestamp(after - _MINUTE, ZoneInfo(timezone))):
            start = max(after, minute.timestamp() - 1)
            tick = next(CronSim(f"{seconds} * * * * *", datetime.fromtimestamp(start, UTC))).timestamp()
            if tick < minute.timestamp() + _MINUTE:
                return tick
    except ZoneInfoNotFoundError:
        raise ValueError(f"Python does not know the time zone {timezone!r}") from None
    except CronSimError as error:
        raise ValueError(f"{cron!r} is not a cron expression: {str(error).lower()}") from None
    raise ValueError(f"{cron!r} never ticks")
