"""Decides when receipts are archived. A drain comes first, but no receipt waits for one longer than ten seconds."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta

from relay.store import housekeeping
from relay.store.queries import Caller

_LONGEST_DELAY = timedelta(seconds=10)
_GAP = 0.1
# Receipts of several relays commit out of their order in time, so a pass starts this far before the last one's end.
_OVERLAP = timedelta(seconds=0.5)
# Now and then it starts from the beginning, for what other relays or locked rows have left. That also walks over the
# deleted receipts that an old snapshot keeps, so it gets only a small share of the time.
_SWEEP_GAP, _LONGEST_SWEEP_GAP = 1, 30
_SWEEP_GAP_FOR_EACH_SECOND = 20


class Archiver:
    def __init__(self, is_draining: Callable[[], bool]) -> None:
        self._is_draining = is_draining
        self._after: datetime | None = None
        self._newest: datetime | None = None
        self._is_in_pass = False
        self._sweep_began: float | None = None
        self._sweep_at = 0.0

    def step(self, caller: Caller) -> float:
        """Archives a share of what is due. Returns the seconds until it is worth another call, unless receipts come."""
        started, is_draining = time.monotonic(), self._is_draining()
        if not self._is_in_pass:
            self._sweep_began = started if started >= self._sweep_at else None
            self._after = None if self._sweep_began or self._newest is None else self._newest - _OVERLAP
        archived = housekeeping.archive_receipts(caller, self._after, _LONGEST_DELAY if is_draining else timedelta(0))
        if archived.reached != self._after:
            self._newest = archived.reached
        self._after, self._is_in_pass = archived
        now = time.monotonic()
        if self._is_in_pass:
            return 0
        if self._sweep_began:
            pause = (now - self._sweep_began) * _SWEEP_GAP_FOR_EACH_SECOND
            self._sweep_at = now + min(_SWEEP_GAP + pause, _LONGEST_SWEEP_GAP)
        return _GAP if is_draining else min(_SWEEP_GAP, max(0, self._sweep_at - now))


def archive_all(caller: Caller, until: float) -> None:
    """For a relay that is ending: leaves the outbox tidy, as far as it can by that time."""
    after, is_more = None, True
    while is_more and time.monotonic() < until:
        after, is_more = housekeeping.archive_receipts(caller, after, timedelta(0))
