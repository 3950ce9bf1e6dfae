"""Which jobs may run, and how many more are worth having. No I/O."""

from collections import deque
from collections.abc import Iterator

from relay.receivers.handler import Handler
from relay.receivers.job import Job

# A quick handler has about this much work waiting for each of its slots, so that asking for more is rare.
_AHEAD_SECONDS = 0.05
_MOST_AHEAD = 256
# The process is quiet when every handler that is running has survived this long, and so is unlikely to end it.
_QUIET_AFTER = 5
_LAPSES_TO_RUN_ALONE = 2

# A crash takes every receiver of the process, so a suspect runs alone among them all. One lock guards them all.
_in_process: list[Pools] = []


class Pool:
    """The slots of a handler that has its own `concurrency`, or those that the others share."""

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.running: set[Job] = set()
        self.waiting: deque[Job] = deque()
        self.is_stalled = False  # jobs have waited in vain, and none has ended since

    def ahead(self, handler: Handler) -> int:
        if self.is_stalled or handler.usual_seconds is None:
            return 0
        return min(_MOST_AHEAD, self.slots * int(_AHEAD_SECONDS / handler.usual_seconds))

    def room(self, handler: Handler) -> int:
        """For further leased jobs of the handler. While others have theirs waiting, it gets a place in the line too."""
        own = sum(job.handler is handler and bool(job.tokens) for job in self.waiting)
        others = len(self.waiting) - own
        free = max(self.slots - len(self.running) - others, int(others > 0 and not self.is_stalled))
        return free + self.ahead(handler) - own


class Pools:
    """A suspect is a message that a process had when it went. They run one at a time, and after a second time alone."""

    def __init__(self, shared_slots: int) -> None:
        self._shared = Pool(shared_slots)
        self._own: dict[Handler, Pool] = {}
        self._suspects: deque[Job] = deque()
        self._suspect: Job | None = None  # that is running

    def open(self) -> None:
        _in_process.append(self)

    def close(self) -> None:
        _in_process.remove(self)

    @property
    def takes_suspect(self) -> bool:
        return not (self._suspect or self._suspects)

    def of(self, handler: Handler) -> Pool:
        if handler.concurrency is None:
            return self._shared
        if handler not in self._own:
            self._own[handler] = Pool(handler.concurrency)
        return self._own[handler]

    def running(self) -> list[Job]:
        return [job for pool in self._all() for job in pool.running]

    def waiting(self) -> list[Job]:
        return [*self._suspects, *(job for pool in self._all() for job in pool.waiting)]

    def add(self, job: Job) -> None:
        (self._suspects if job.lapses else self.of(job.handler).waiting).append(job)

    def remove(self, job: Job) -> bool:
        """False if it has been removed already."""
        pool = self.of(job.handler)
        if job in pool.running:
            pool.running.remove(job)
            pool.is_stalled = False
            self._suspect = None if job is self._suspect else self._suspect
            return True
        line = self._suspects if job.lapses else pool.waiting
        if job not in line:
            return False
        line.remove(job)
        return True

    def take_ready(self, now: float) -> Iterator[Job]:
        """Marks each as running."""
        suspect = self._suspect
        if suspect and suspect.lapses < _LAPSES_TO_RUN_ALONE and now > suspect.started_at + _QUIET_AFTER:
            self._suspect = None  # or one that hangs would hold all the others
        if self._suspects and not self._suspect and self._may_run(self._suspects[0], now):
            self._suspect = self._suspects.popleft()
            yield self._start(self._suspect, now)
        if self.is_holding_back(now):
            return
        for pool in self._all():
            while pool.waiting and len(pool.running) < pool.slots:
                yield self._start(pool.waiting.popleft(), now)

    def is_holding_back(self, now: float) -> bool:
        """Whether nothing else may start, for the sake of a suspect of any receiver in the process."""
        return any(each._needs_quiet(now) for each in _in_process)

    def to_announce(self, now: float) -> Job | None:
        """The suspect that is about to run alone. Only once the database knows that does its next lapse count."""
        first = self._suspects[0] if self._suspects and not self._suspect else None
        is_another_next = any(each._suspects and each._suspects[0].is_announced for each in _in_process)
        is_due = first and first.lapses >= _LAPSES_TO_RUN_ALONE and not is_another_next and self._has_room(first, now)
        return first if is_due else None

    def _needs_quiet(self, now: float) -> bool:
        if self._suspect:
            return self._suspect.lapses >= _LAPSES_TO_RUN_ALONE and now < self._suspect.started_at + _QUIET_AFTER
        if not self._suspects or (first := self._suspects[0]).lapses < _LAPSES_TO_RUN_ALONE:
            return False
        return not _is_quiet(now) or self._has_room(first, now)

    def _may_run(self, suspect: Job, now: float) -> bool:
        if suspect.lapses >= _LAPSES_TO_RUN_ALONE:
            return suspect.is_announced and self._has_room(suspect, now)
        return self._has_room(suspect, now) and not self.is_holding_back(now)

    def _has_room(self, suspect: Job, now: float) -> bool:
        pool = self.of(suspect.handler)
        return len(pool.running) < pool.slots and (suspect.lapses < _LAPSES_TO_RUN_ALONE or _is_quiet(now))

    def _start(self, job: Job, now: float) -> Job:
        job.started_at = now
        self.of(job.handler).running.add(job)
        return job

    def _all(self) -> tuple[Pool, ...]:
        return self._shared, *self._own.values()


def _is_quiet(now: float) -> bool:
    return all(now > job.started_at + _QUIET_AFTER for each in _in_process for job in each.running())
