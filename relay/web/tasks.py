"""Runs a change in the background: first as a dry run, and once that is confirmed, for real."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from enum import StrEnum

import psycopg
from starlette.exceptions import HTTPException

from relay.admin.actions import Remark
from relay.errors import RelayError
from relay.store import errors, schema
from relay.store.operating import State
from relay.store.session import Session
from relay.telemetry import logs
from relay.web.changes import VERBS, Change, Plan
from relay.web.source import Source

_MOST_KEPT = 200
_MOST_BUSY = 8  # in one database
_PREVIEW_HOLDS_FOR = 600
_WAIT_AT_EXIT = 5
_CANCEL_GAP = 0.5


class Phase(StrEnum):
    incomplete = "incomplete"  # a move that has no target yet
    counting = "counting"
    previewed = "previewed"
    running = "running"
    done = "done"
    stopped = "stopped"
    failed = "failed"


class _StoppedError(Exception):
    pass


class Task:
    def __init__(self, source: Source, change: Change) -> None:
        self.id = secrets.token_hex(8)
        self.source = source
        self.change = change
        self.phase = Phase.incomplete
        self.plan = Plan([], [], [])
        self.matched = self.changed = 0
        self.remarks: list[Remark] = []
        self.error: str | None = None
        self.confirmed_at: datetime | None = None
        self.has_begun = self.is_stopping = False
        self._began_at = time.monotonic()
        self._session = Session(source.database, timeout=math.inf)  # as for a command, a step may wait for a lock
        self._thread: threading.Thread | None = None

    @property
    def is_busy(self) -> bool:
        return self.phase in (Phase.counting, Phase.running)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began_at

    @property
    def has_work(self) -> bool:
        return bool(self.matched) or any(part.has_more_than_messages for part in self.plan.parts)

    @property
    def can_be_confirmed(self) -> bool:
        is_current = not self.is_stopping and self.seconds < _PREVIEW_HOLDS_FOR
        return self.phase is Phase.previewed and self.has_work and is_current

    def preview(self) -> None:
        self._start(Phase.counting, self._count, Phase.previewed)

    def confirm(self, client: str) -> None:
        """Runs the very operations that were previewed, so what has been sent since is left alone."""
        self.confirmed_at = datetime.now(UTC)
        logs.event("web.action_started", **self._named(), **self.change.loggable, matched=self.matched, client=client)
        self._start(Phase.running, self._act, Phase.done)

    def stop(self) -> None:
        """A step that waits for a lock is cancelled, or it would be done whenever that is released."""
        self.is_stopping = True
        if self.is_busy:
            threading.Thread(target=self._cancel, name="cancel", daemon=True).start()
        elif not self.confirmed_at:
            self.phase = Phase.stopped

    def _cancel(self) -> None:
        while self.is_busy:
            self._session.cancel()
            self.wait(_CANCEL_GAP)

    def wait(self, seconds: float) -> None:
        if self._thread:
            self._thread.join(seconds)

    def _start(self, phase: Phase, work: Callable[[], None], then: Phase) -> None:
        self.phase, self._began_at = phase, time.monotonic()
        self._thread = threading.Thread(target=self._run, args=(work, then), name="task", daemon=True)
        self._thread.start()

    def _run(self, work: Callable[[], None], then: Phase) -> None:
        outcome = Phase.failed
        try:
            work()
            outcome = then
        except _StoppedError:
            outcome = Phase.stopped
        except (RelayError, psycopg.Error) as error:
            if self.is_stopping and isinstance(error, psycopg.errors.QueryCanceled):
                outcome = Phase.stopped
            else:
                self.error = errors.describe(error)
        finally:
            self._session.close()
            if self.confirmed_at:
                self._conclude(outcome)
            self.phase = outcome

    def _count(self) -> None:
        schema.require_unlocked(self._session)
        schema.require(self._session)
        self.plan = self.change.plan(self._session)
        for messages in self._steps(dry_run=True):
            self.matched += messages
        self._take_remarks(is_done=False)

    def _act(self) -> None:
        self.remarks = []
        if VERBS[self.change.verb].is_final:
            self._refuse_if_others_match()
        self.has_begun = True
        for messages in self._steps(dry_run=False):
            self.changed += messages
        self._take_remarks(is_done=True)

    def _refuse_if_others_match(self) -> None:
        if (now := sum(self._steps(dry_run=True))) > self.matched:
            raise RelayError(f"{now:,} match now, and the preview had {self.matched:,}: look again")
        can_be_replaced = self.change.filter.state not in ("", State.delivered)  # by one that enters the state
        if can_be_replaced and not self.plan.shown_ids <= self.change.plan(self._session).shown_ids:
            raise RelayError("other messages match now than those of the preview: look again")

    def _steps(self, dry_run: bool) -> Iterator[int]:
        for part in self.plan.parts:
            for messages in part.steps(dry_run):
                yield messages
                if self.is_stopping:
                    raise _StoppedError

    def _take_remarks(self, is_done: bool) -> None:
        said = dict.fromkeys(remark for part in self.plan.parts for remark in part.remarks(is_done))
        self.remarks = [*self.plan.remarks, *said]

    def _conclude(self, outcome: Phase) -> None:
        self.plan = Plan([], [], [])
        self.source.forget()
        fields = {"outcome": outcome, "count": self.changed, "left": sum(each.is_shortfall for each in self.remarks)}
        level = logging.INFO if outcome is Phase.done else logging.WARNING
        error = {"error": self.error} if self.error else {}
        logs.event("web.action_ended", level, **self._named(), action=self.change.verb, **fields, **error)

    def _named(self) -> dict[str, str]:
        return {"task": self.id} | ({"database": self.source.name} if self.source.name else {})


class Tasks:
    """The latest tasks, in memory. The log is the lasting record."""

    def __init__(self) -> None:
        self._tasks: dict[str, Task] = {}

    def add(self, source: Source, change: Change) -> Task:
        if sum(task.is_busy and task.source is source for task in self._tasks.values()) >= _MOST_BUSY:
            raise HTTPException(429, f"{_MOST_BUSY} actions are at work already. Wait for one, or stop it in Activity.")
        task = Task(source, change)
        self._tasks[task.id] = task
        for old in [each for each in self._tasks.values() if not each.is_busy][:-_MOST_KEPT]:
            del self._tasks[old.id]
        if not change.lacks_target:
            task.preview()
        return task

    def get(self, id: str) -> Task:
        if id not in self._tasks:
            raise HTTPException(
                404, "This action is no longer known here. If it was confirmed, the log has its outcome."
            )
        return self._tasks[id]

    def worth_listing(self) -> list[Task]:
        return [task for task in reversed(self._tasks.values()) if task.confirmed_at or task.is_busy]

    def stop_all(self) -> None:
        deadline = time.monotonic() + _WAIT_AT_EXIT
        for task in self._tasks.values():
            task.stop()
        for task in self._tasks.values():
            task.wait(max(0, deadline - time.monotonic()))
