"""Archives receipts, prunes history and sends the ticks of schedules. A step that fails is just tried later."""

import time
from collections.abc import Callable

from relay.config.model import Database
from relay.daemon.chore import Chore
from relay.delivery.archiver import Archiver
from relay.store import housekeeping, schedules
from relay.store.errors import as_trouble
from relay.store.retrying import DATABASE_ERRORS
from relay.store.session import Session
from relay.telemetry import logs
from relay.trouble import Kind, Trouble, Troubles

_GAP_AFTER_RECEIPTS = 0.1
_PRUNE_GAP = 3
_GAP_AFTER_ERROR = 1


class Maintenance:
    def __init__(
        self, database: Database, troubles: Troubles, is_draining: Callable[[], bool], wake: Callable[[], None]
    ) -> None:
        self._session = Session(database, is_bulky=True)
        self._troubles = troubles
        self._archiver = Archiver(is_draining)
        self._prune_at = self._tick_at = 0.0
        self._failing: set[str] = set()
        self.chore = Chore("maintenance", self._step, self._session, _GAP_AFTER_RECEIPTS, wake)

    def _step(self) -> float:
        archive_in = self._attempt("archiving", lambda: self._archiver.step(self._session))
        if time.monotonic() >= self._prune_at:
            prune_in = self._attempt("pruning", lambda: 0 if housekeeping.prune(self._session) else _PRUNE_GAP)
            self._prune_at = time.monotonic() + prune_in
        if time.monotonic() >= self._tick_at:
            self._tick_at = time.monotonic() + self._attempt("scheduling", lambda: schedules.tick(self._session))
        return max(0, min(archive_in, min(self._prune_at, self._tick_at) - time.monotonic()))

    def _attempt(self, job: str, step: Callable[[], float]) -> float:
        try:
            pause = step()
        except DATABASE_ERRORS as error:
            if job in self._failing:  # once can be a connection that was closed while idle
                cause = as_trouble(error).summary
                logs.trouble("housekeeping.failed", job, job=job, error=cause)
                self._troubles.set(job, Trouble(Kind.housekeeping, f"{job} fails: {cause}"))
            self._failing.add(job)
            return _GAP_AFTER_ERROR
        self._failing.discard(job)
        self._troubles.set(job)
        return pause
