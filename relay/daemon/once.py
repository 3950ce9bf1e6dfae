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
        channels = pump.channels
        backlogs = [channel.backlog for channel in channels.values() if channel.lanes]
        if any(each.taken and not each.is_stopped and each.cursor < self._last for each in backlogs):
            self._moved_at = now
            return False
        before, self.remaining = (
            self.remaining,
            dict(self._session.once("remaining", queues=list(pump.upkeep.grant.routes), last=self._last)),
        )
        if before != self.remaining or any(self._is_trying_new(each, self._last) for each in backlogs):
            self._moved_at = now
        mine = all(
            (channel := channels.get(queue)) and channel.lanes == _ALL_LANES and channel.backlog.is_scanned
            for queue in self.remaining
        )
        # A retry that is already due is picked up within the half second.
        return not self.remaining or now - self._moved_at > (0.7 if mine else self._patience)

    def _is_trying_new(self, backlog: Backlog, last: int) -> bool:
        """One retry of a message is waited for. Further ones would go on for ever."""
        batches = [*backlog.in_flight.values(), *(line[0] for line in backlog.waiting.values())]
        return any(
            not batch.is_retry or self._first_tries.setdefault(seq, batch) is batch
            for batch in batches
            if (seq := batch.rows[0][SEQ]) <= last
        )
