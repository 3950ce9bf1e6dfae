"""Decides when `relay run --once` has finished."""

import time

from relay.daemon.ordering import Backlog, Batch
from relay.daemon.pump import Pump
from relay.message import SEQ
from relay.postgres.connection import Session

_ALL_LANES = 2**60 - 1


class Once:
    def __init__(self, pump: Pump, session: Session, lease: float) -> None:
        self._pump = pump
        self._session = session
        self._patience = lease + 3  # long enough to take over from a dead relay
        self._last: int | None = None  # messages sent after the start are not waited for
        self._checked_at = self._moved_at = time.monotonic()
        self._reviews = 0
        self._first_tries: dict[int, Batch] = {}
        self.remaining: dict[str, int] = {}

    def is_over(self) -> bool:
        """True once all that was due has gone, or what is left cannot go now. `remaining` counts the latter."""
        pump, now = self._pump, time.monotonic()
        if now < self._checked_at + 0.1:
            return False
        self._checked_at = now
        if not pump.upkeep.has_looked:
            self._session.once("last_seq")  # raises if the database has gone, where a daemon would wait
            return False
        if self._last is None:
            [(self._last,)] = self._session.once("last_seq")
        last, before = self._last, self.remaining
        busy = [self._is_working(channel.backlog, last) for channel in pump.channels.values() if channel.is_served]
        working = any(busy) or pump.settler.is_delivering
        if not working:
            self.remaining = dict(self._session.once("remaining", queues=list(pump.upkeep.grant.routes), last=last))
            if not self.remaining:
                return True
        if working or before != self.remaining:
            self._moved_at, self._reviews = now, pump.reader.reviews
        if all(queue in pump.channels and pump.channels[queue].lanes == _ALL_LANES for queue in self.remaining):
            return pump.reader.reviews > self._reviews + 1  # a whole look for due retries has found nothing new
        return now > self._moved_at + self._patience

    def _is_working(self, backlog: Backlog, last: int) -> bool:
        """One retry of a message is waited for. Further ones would go on for ever."""
        batches = [*backlog.in_flight.values(), *(line[0] for line in backlog.waiting.values())]
        if backlog.outcomes.delivered or not backlog.has_scanned(last):
            return True
        return any(
            not batch.is_retry or self._first_tries.setdefault(seq, batch) is batch
            for batch in batches
            if (seq := batch.rows[0][SEQ]) <= last
        )
