"""When a cron expression next ticks."""

from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

_FIELDS_WITHOUT_SECONDS = 5


def next_tick(cron: str, timezone: str, after: float) -> float:
    """Both times are seconds since the epoch. A ValueError says what is wrong with the expression or the zone."""
    fields = cron.split()
    seconds_first = " ".join(fields[_FIELDS_WITHOUT_SECONDS:] + fields[:_FIELDS_WITHOUT_SECONDS])
    try:
        ticks = CronSim(seconds_first, datetime.fromtimestamp(after, ZoneInfo(timezone)))
        # In the hour that is repeated, a fixed time of day can come out as its first occurrence, which has passed.
        return next(at for tick in ticks if (at := tick.timestamp()) > after)
    except ZoneInfoNotFoundError:
        raise ValueError(f"Python does not know the time zone {timezone!r}") from None
    except CronSimError as error:
        raise ValueError(f"{cron!r} is not a cron expression: {str(error).lower()}") from None
    except StopIteration:
        raise ValueError(f"{cron!r} never ticks") from None
