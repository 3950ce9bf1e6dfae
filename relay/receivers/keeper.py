"""The thread that keeps a receiver's leases, ends them, reports to `relay status` and sends the ticks of schedules.

It has a connection of its own, and nothing waits for it: what fails is just tried again.
"""

import threading
import time
from collections.abc import Callable, Mapping
from itertools import islice

from relay.errors import LeaseLostError
from relay.receivers.databases.base import Database
from relay.receivers.job import Job, Outcome
from relay.receivers.slots import Slots
from relay.store import receiving, schedules
from relay.store.errors import is_transient
from relay.store.receiving import Ending, LeaseEnding, News
from relay.store.retrying import log_error

_STEP_GAP = 0.1
_GAP_AFTER_ERROR = 0.25
_REPORT_GAP = 1
_RENEW_AT_LEAST_EVERY = 3  # which is how soon a message that was taken back is noticed
_ENDINGS_AT_ONCE = 500
_LOST = Outcome(Ending.failed, LeaseLostError("the message was taken back, or has gone to another receiver"))


class Keeper:
    def __init__(
        self, database: Database, number: int, patience: float, about: Callable[[], Mapping[str, object]]
    ) -> None:
        """Others end this receiver's transactions once it has been silent for `patience`, and for its leases."""
        self._database = database
        self._number = number
        self._patience = patience
        self._about = about
        self._wake = threading.Event()
        self._is_closed = False
        self._endings: dict[str, LeaseEnding] = {}
        self._abandoned: list[Job] = []
        self._due_at = {self.report: 0.0, self._tick: 0.0}
        self._has_failed = False
        self.on_ended: Callable[[], None] = lambda: None
        self.news = News()

    def end_lease(self, ending: LeaseEnding) -> None:
        self._endings[ending.token] = ending
        self._wake.set()

    def end_transaction(self, job: Job) -> None:
        self._abandoned.append(job)
        self._wake.set()

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()

    def run(self, slots: Slots) -> None:
        while not self._is_closed:
            self._wake.clear()
            is_well = self._try(lambda: self._renew(slots)) & self._try(self._end_transactions) & self._try(self.flush)
            is_well &= self._try(lambda: self._announce(slots))
            for step, due_at in list(self._due_at.items()):
                if time.monotonic() >= due_at:
                    self._due_at[step] = time.monotonic() + _REPORT_GAP
                    is_well &= self._try(step)
            if is_well:
                self._wake.wait(min(_STEP_GAP, min(self._due_at.values()) - time.monotonic()))
            else:
                time.sleep(_GAP_AFTER_ERROR)
        # If the database is away, the leases run out instead.
        for last_step in (self._end_transactions, self.flush, lambda: receiving.leave(self._database, self._number)):
            self._try(last_step)

    def report(self) -> None:
        self.news = receiving.report(self._database, self._number, self._patience, self._about())
        for frozen in self.news.frozen:
            self._end(frozen, None)

    def flush(self) -> None:
        """Writes the endings of leases. One whose row is locked stays for the next time."""
        waiting = iter(list(self._endings.values()))
        while endings := list(islice(waiting, _ENDINGS_AT_ONCE)):
            locked = receiving.end_leases(self._database, endings)
            for ending in endings:
                if ending.token not in locked:
                    del self._endings[ending.token]
            self.on_ended()

    def _try(self, step: Callable[[], object]) -> bool:
        try:
            step()
        except Exception as error:
            if self._has_failed or not is_transient(error):  # once can be a connection that was closed while idle
                log_error(error)
            self._has_failed = True
            return False
        self._has_failed = False
        return True

    def _renew(self, slots: Slots) -> None:
        now = time.monotonic()
        jobs = [job for job in slots.held() if job.tokens and now > _renewal_due(job)]
        if not jobs:
            return
        lost = receiving.keep_leases(self._database, (token for job in jobs for token in job.tokens))
        for job in jobs:
            job.messages[0]._renewed_at = now
            if not (job.is_committing or lost.isdisjoint(job.tokens)):
                slots.abandon(job, _LOST)

    def _announce(self, slots: Slots) -> None:
        with slots.lock:
            job = slots.pools.to_announce(time.monotonic())
        if job:
            if job.tokens:
                receiving.announce_alone(self._database, job.tokens[0])
            job.is_announced = True

    def _end_transactions(self) -> None:
        while self._abandoned:
            self._end(self._number, self._abandoned[0].number)
            del self._abandoned[0]

    def _end(self, receiver: int, job: int | None) -> None:
        """Frees the locks that such a transaction holds. A session of another role is out of reach."""
        try:
            receiving.end_transactions(self._database, receiver, job)
        except Exception as error:
            if is_transient(error):
                raise
            log_error(error)

    def _tick(self) -> None:
        self._due_at[self._tick] = time.monotonic() + schedules.tick(self._database)


def _renewal_due(job: Job) -> float:
    first = job.messages[0]
    return float(first._renewed_at + min(first._lease_seconds / 3, _RENEW_AT_LEAST_EVERY))
