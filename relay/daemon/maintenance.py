"""Archives receipts, prunes history, sends ticks and surveys idle queues. A step that fails is just tried later."""

import time
from collections.abc import Callable

from relay.daemon.chore import Chore
from relay.delivery.archiver import Archiver
from relay.store import housekeeping, schedules
from relay.store.errors import as_trouble
from relay.store.queries import Caller
from relay.store.retrying import DATABASE_ERRORS
from relay.store.session import Session
from relay.telemetry import logs
from relay.trouble import Kind, Trouble, Troubles

_GAP_AFTER_RECEIPTS = 0.1
_PRUNE_GAP = _IDLE_GAP_AMONG_MANY = 3
_GAP_AFTER_ERROR = 1


class Maintenance:
    def __init__(
        self,
        session: Session,
        troubles: Troubles,
        is_draining: Callable[[], bool],
        survey: Callable[[Caller], float],
        claim_stream: Callable[[Caller], float],
        wake: Callable[[], None],
        is_among_many: bool,
    ) -> None:
        self._session = session
        self._troubles = troubles
        self._idle_gap = _IDLE_GAP_AMONG_MANY if is_among_many else schedules.LOOK_GAP
        self._archiver = Archiver(is_draining)
        # Each returns the seconds until it is due again.
        self._timed: dict[str, Callable[[Caller], float]] = {
            "pruning": lambda caller: 0 if housekeeping.prune(caller) else _PRUNE_GAP,
            "scheduling": lambda caller: schedules.tick(caller, self._idle_gap),
            "surveying": survey,
            "claiming the log": claim_stream,
        }
        self._due_at = dict.fromkeys(self._timed, 0.0)
        self._failing: set[str] = set()
        self.chore = Chore("maintenance", self._step, self._session, _GAP_AFTER_RECEIPTS, wake)

    def _step(self) -> float:
        with self._session.in_one_turn():
            archive_in = self._attempt("archiving", self._archiver.step)
            for job, step in self._timed.items():
                if time.monotonic() >= self._due_at[job]:
                    pause = self._attempt(job, step)
                    self._due_at[job] = time.monotonic() + pause
        if archive_in > _GAP_AFTER_RECEIPTS:  # new receipts bring it forward
            archive_in = self._idle_gap
        return max(0, min(archive_in, min(self._due_at.values()) - time.monotonic()))

    def _attempt(self, job: str, step: Callable[[Session], float]) -> float:
        try:
            pause = step(self._session)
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
