"""Puts into words what is holding a pipeline's queues back. No I/O."""

from collections.abc import Iterator

from relay.delivery.holds import MOST_HELD_KEYS
from relay.delivery.queues import MOST_QUEUES, Queue, Queues
from relay.failure import Cause
from relay.trouble import Kind, Trouble


def queue_troubles(queues: Queues) -> Iterator[Trouble]:
    if queues.is_overflowing:
        yield Trouble(Kind.too_many_queues, f"more than {MOST_QUEUES:,} queues have messages, and the rest wait")
    for queue in queues.served():
        if queue.name in queues.in_doubt:
            summary = f"{queue.name} waits for the outcome of a transaction of a relay that has gone"
            yield Trouble(Kind.outage, summary, queue.name)
        elif queue.buffer.is_off_limits:
            yield Trouble(Kind.paused, f"{queue.name} is paused, or has become a pull queue", queue.name)
        elif queue.buffer.holds:
            yield from _holds(queue)


def _holds(queue: Queue) -> Iterator[Trouble]:
    holds, name = queue.buffer.holds, queue.name
    failures = [outage.failure for outage in holds.outages.values() if outage.failure]
    if holds.has_too_many_keys:
        yield Trouble(Kind.too_many_stuck_keys, f"{name} has {MOST_HELD_KEYS:,} stuck keys, so all of it waits", name)
    elif failures and failures[-1].cause is not Cause.unreachable:  # that one is the whole relay's trouble
        yield Trouble(Kind.outage, f"{name} is waiting: {failures[-1].error}", name)
    elif not holds.outages:
        cause = f": {holds.last_rejection.error}" if holds.last_rejection else ""
        yield Trouble(Kind.stuck_keys, f"{name} has stuck keys ({len(holds.keys):,}){cause}", name)
