"""Starts jobs as slots come free, and gives up on those that must not go on."""

import asyncio
import contextvars
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from itertools import count

from relay.errors import HandlerTimeoutError
from relay.receivers.attempt import Attempts
from relay.receivers.databases.base import Database
from relay.receivers.job import NOT_BEGUN, Job, Outcome
from relay.receivers.pools import Pools
from relay.receivers.running import Threads, on_a_thread, run_now
from relay.store.receiving import Ending

_JOB_NUMBERS = 2**31
_FROZEN_AFTER = 1
_LONGEST_WAIT_WITH_A_LEASE = 0.5  # then another receiver may have a slot for it


class Slots:
    """Any thread may call it. Each job's `on_end` is called once, with `lock` held, and must not block."""

    lock = threading.RLock()  # of the whole process; see Pools

    def __init__(self, database: Database, attempts: Attempts, pools: Pools, on_abandon: Callable[[Job], None]) -> None:
        self.pools = pools
        self.is_closed = False
        self.hung: set[Job] = set()  # given up on, and still running
        self._database = database
        self._attempts = attempts
        self._on_abandon = on_abandon
        self._threads = Threads(at_exit=database.release_thread)
        self._thread_of: dict[Job, int] = {}
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._on_threads = 0
        self._numbers = count(1)
        self._watched_at = time.monotonic()

    def add(self, jobs: Iterable[Job]) -> None:
        with self.lock:
            for job in jobs:
                if self.is_closed:
                    job.on_end(job, NOT_BEGUN)
                else:
                    self.pools.add(job)
            self._start_ready()

    def running(self) -> list[Job]:
        with self.lock:
            return self.pools.running()

    def held(self) -> list[Job]:
        with self.lock:
            return self.pools.running() + self.pools.waiting()

    def watch(self) -> None:
        """Call it several times a second."""
        now = time.monotonic()
        stood_still, self._watched_at = now - self._watched_at, now
        for job in self.held():
            if stood_still > _FROZEN_AFTER and job.called_at:  # which is not the handler's fault
                job.called_at = min(now, job.called_at + stood_still)
            timeout = job.handler.timeout
            has_returned = job.is_committing and job.handler.is_transactional
            if timeout and job.called_at and now > job.called_at + timeout and not has_returned:
                error = HandlerTimeoutError(f"the handler was not done after its timeout of {timeout:g} s")
                error.add_note(f"It was at:\n{self._stack_of(job)}")
                if self.abandon(job, Outcome(Ending.failed, error)):
                    on_a_thread("relay-hook", partial(self._attempts.tell, error, job.messages[job.current]))
        with self.lock:
            for job in self.pools.waiting():
                if _has_waited_too_long(job, now):
                    self.pools.of(job.handler).is_stalled = True
                    self.abandon(job, NOT_BEGUN)
            self._start_ready()

    def abandon(self, job: Job, outcome: Outcome) -> bool:
        """Ends the job whether or not its handler does. False if it has ended already."""
        with self.lock:
            if not self.pools.remove(job):
                return False
            job.is_abandoned = True
            if job.started_at:
                self.hung.add(job)
                self._on_abandon(job)
                if job.handler.is_async:
                    self._database.loop.call_soon_threadsafe(self._cancel, job)
            job.on_end(job, outcome)
            return True

    def close(self) -> None:
        """Starts no more."""
        with self.lock:
            self.is_closed = True
            for job in self.pools.waiting():
                self.abandon(job, NOT_BEGUN)
            self._threads.close()

    def _start_ready(self) -> None:
        now = time.monotonic()
        for job in self.pools.take_ready(now):
            job.number = next(self._numbers) % _JOB_NUMBERS
            if _has_waited_too_long(job, now):  # as after a freeze, when its lease may be another's
                self.pools.remove(job)
                job.on_end(job, NOT_BEGUN)
            elif job.handler.is_async:
                self._database.loop.call_soon_threadsafe(self._start_task, job, context=contextvars.Context())
            else:
                self._on_threads += 1
                self._threads.start(partial(self._run_on_thread, job), busy=self._on_threads)

    def _start_task(self, job: Job) -> None:
        self._tasks[job] = asyncio.create_task(self._run(job))
        self._tasks[job].add_done_callback(lambda _: self._tasks.pop(job))

    def _cancel(self, job: Job) -> None:
        if task := self._tasks.get(job):
            self._database.loop.call_soon(task.cancel)  # after its first step, so that it ends as any other does

    def _run_on_thread(self, job: Job) -> None:
        self._thread_of[job] = threading.get_ident()
        contextvars.Context().run(run_now, self._run(job))  # so that a variable that it sets is gone for the next
        del self._thread_of[job]

    async def _run(self, job: Job) -> None:
        try:
            outcome = await self._attempts.run(job)
        except BaseException as error:  # a second cancellation, or KeyboardInterrupt raised by the handler itself
            outcome = Outcome(Ending.failed, error)
        if outcome.error and job.is_to_blame(outcome) and not job.is_abandoned:
            self._attempts.tell(outcome.error, job.messages[0])
        if not job.handler.is_async:
            self._database.finish_job()
        with self.lock:
            self._on_threads -= not job.handler.is_async
            self.hung.discard(job)
            if self.pools.remove(job):
                job.on_end(job, outcome)
            self._start_ready()

    def _stack_of(self, job: Job) -> str:
        if frame := sys._current_frames().get(self._thread_of.get(job, 0)):
            return "".join(traceback.format_stack(frame))
        frames, awaited = [], task.get_coro() if (task := self._tasks.get(job)) else None
        while frame := getattr(awaited, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            awaited = getattr(awaited, "cr_await", None)
        return "".join(traceback.StackSummary.extract(frames).format())


def _has_waited_too_long(job: Job, now: float) -> bool:
    return bool(job.tokens) and not job.lapses and now > job.queued_at + _LONGEST_WAIT_WITH_A_LEASE
