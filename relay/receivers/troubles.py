"""Which handlers have run unusually long, for `relay status`. No I/O."""

import time
from collections.abc import Iterable
from typing import Any

from relay.receivers.job import Job

_TIMES_THE_LONGEST = 5  # that has ended well
_SECONDS_IN_AN_INBOX = 10
_LEASES_WITHOUT_A_TRANSACTION = 6  # such a handler is meant for long work


def slow_handlers(running: Iterable[Job]) -> list[dict[str, Any]]:
    """The oldest first."""
    now, found = time.monotonic(), []
    for job in sorted(running, key=lambda job: job.started_at):
        seconds, message = now - job.started_at, job.messages[job.current]
        if seconds > max(_unremarkable(job), _TIMES_THE_LONGEST * job.handler.longest_seconds):
            where = {} if job.tokens else {"partition": message.partition, "offset": message.offset}
            found.append(
                {"kind": "slow_handler", "queue": message.queue, "id": message.id, "seconds": round(seconds)} | where
            )
    return found


def _unremarkable(job: Job) -> float:
    if not job.tokens:
        return _SECONDS_IN_AN_INBOX
    return float(
        job.messages[0]._lease_seconds * (1 if job.handler.is_transactional else _LEASES_WITHOUT_A_TRANSACTION)
    )
