"""The exactly-once publisher. A round is one Kafka transaction.

One bad batch or sick partition fails its whole transaction. So whatever has failed before goes apart from the healthy
traffic, in small transactions on other transactional ids, and the rest of a failed transaction is just sent again.
"""

import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from relay.failure import TAKEN_BACK, Cause, Failure
from relay.kafka import timeouts
from relay.kafka.filling import Job
from relay.kafka.publisher import MOST_BYTES_IN_FLIGHT, OVERDUE_AFTER, Flight, Place
from relay.kafka.tracking import Tracked, slowness
from relay.kafka.transactor import Shared, Transactor
from relay.trouble import Kind, Trouble

_MOST_TRANSACTORS = 4  # in each of the two pools
_WAIT_BEFORE_GROWING = 1
_MOST_STUCK_ON_A_TOPIC = 2  # ids; then the whole topic waits, and leaves the other ids to other topics
_NEVER_OVER = Failure(Cause.no_answer, f"a transaction was not over in {timeouts.LONGEST} s")


class _Pool[T]:
    """Usually one transactor. Another joins only while the others are stuck."""

    def __init__(self, shared: Shared[T]) -> None:
        self._shared = shared
        self.timeout = timeouts.Timeout()
        self.waiting: deque[Job[T]] = deque()
        self.transactors: list[Transactor[T]] = []

    def dispatch(self) -> None:
        for transactor in self.transactors:
            if self.waiting:
                transactor.rouse()
            if self.waiting and transactor.is_idle:
                transactor.give(self.waiting.popleft())
        if not self.waiting:
            return
        failures = [transactor.failure for transactor in self.transactors if transactor.failure]
        refusal = next((failure for failure in failures if failure.cause is Cause.no_transactions), None)
        if (refusal and len(failures) == len(self.transactors)) or len(failures) == _MOST_TRANSACTORS:
            while self.waiting:
                job = self.waiting.popleft()
                job.failure, job.is_done = refusal or failures[-1], True
        elif not self.transactors or self._is_stuck():
            self.transactors.append(Transactor(self._shared, self.timeout))

    def _is_stuck(self) -> bool:
        if len(self.transactors) == _MOST_TRANSACTORS or any(each.is_getting_ready for each in self.transactors):
            return False
        began = [job.given_at for each in self.transactors if (job := each.job)]
        return time.monotonic() > max([self.waiting[0].sent_at, *began]) + _WAIT_BEFORE_GROWING


class TransactionalPublisher[T]:
    def __init__(self, shared: Shared[T]) -> None:
        self._shared = shared
        self._healthy, self._apart = _Pool(shared), _Pool(shared)
        self._jobs: list[Job[T]] = []  # oldest first
        self._doubted: set[Place] = set()  # in a failed transaction, and perhaps its cause

    @property
    def flights(self) -> list[Flight[T]]:
        return [tracked.flight for job in self._jobs for tracked in job.tracked]

    @property
    def is_ready(self) -> bool:
        if any(not job.is_apart and job.sent_at > time.monotonic() - OVERDUE_AFTER for job in self._jobs):
            return False
        return not self._healthy.waiting and sum(flight.bytes for flight in self.flights) < MOST_BYTES_IN_FLIGHT

    @property
    def trouble(self) -> Trouble | None:
        for transactor in self._transactors():
            if transactor.is_in_doubt and (failure := transactor.failure):
                summary = f"it cannot find out whether a transaction was committed: {failure.error}"
                return Trouble(Kind.transaction_unknown, summary)
        if not self._jobs:
            return None
        return slowness(self._jobs[0].tracked[0].flight, self._jobs[0].sent_at, self._shared.throttle)

    @property
    def unanswered_for(self) -> float:
        """What a broker takes late belongs to a transaction that is never committed."""
        return 0

    def send(self, flights: Iterable[Flight[T]]) -> None:
        now, healthy = time.monotonic(), []
        doubted: dict[str, list[Tracked[T]]] = {}
        stuck = [each.sick_places for each in self._transactors() if each.failure and each.sick_places]
        for flight in flights:
            tracked, place = Tracked.of(flight, now, self._shared.topics), (flight.topic, flight.partition)
            stuck_here = [sick for sick in stuck if any(topic == flight.topic for topic, _ in sick)]
            if failure := _certain_failure(place, stuck_here):
                self._jobs.append(Job([tracked], is_apart=True, failure=failure, is_done=True))
                self._shared.on_news()
            elif flight.is_suspect:
                self._add(Job([tracked], is_apart=True))
            elif stuck_here or place in self._doubted:
                doubted.setdefault(flight.topic, []).append(tracked)
            else:
                healthy.append(tracked)
        for of_one_topic in doubted.values():
            self._add(Job(of_one_topic, is_apart=True))
        if healthy:
            self._add(Job(healthy, is_apart=False))
        self._dispatch()

    def wait(self, timeout: float) -> bool:
        return False

    def landed(self) -> list[Flight[T]]:
        if self._shared.error:
            raise self._shared.error
        self._dispatch()
        done = [job for job in self._jobs if job.is_done]
        self._jobs = [job for job in self._jobs if job not in done]
        for job in done:
            self._adapt_timeout(job)
            self._judge(job)
        for pool in (self._healthy, self._apart):
            if not any(self._pool_of(job) is pool for job in self._jobs):
                pool.timeout.shorten_if_calm()
        return [tracked.flight for job in done for tracked in job.tracked]

    def overdue(self) -> list[Flight[T]]:
        before = time.monotonic() - OVERDUE_AFTER
        return [tracked.flight for job in self._jobs if job.sent_at < before for tracked in job.tracked]

    def take_back(self) -> None:
        """A transaction whose commit has been asked for goes on until its outcome is known."""
        for job in self._jobs:
            job.is_cancelled = True
        for pool in (self._healthy, self._apart):
            while pool.waiting:
                pool.waiting.popleft().is_done = True

    def rest(self) -> None:
        for transactor in self._transactors():
            if transactor.is_idle and not self._jobs:
                transactor.rest()

    def close(self) -> None:
        self.take_back()
        for transactor in self._transactors():
            transactor.close()

    def _transactors(self) -> list[Transactor[T]]:
        return self._healthy.transactors + self._apart.transactors

    def _add(self, job: Job[T]) -> None:
        self._jobs.append(job)
        self._pool_of(job).waiting.append(job)

    def _pool_of(self, job: Job[T]) -> _Pool[T]:
        return self._apart if job.is_apart else self._healthy

    def _dispatch(self) -> None:
        self._healthy.dispatch()
        self._apart.dispatch()

    def _adapt_timeout(self, job: Job[T]) -> None:
        timeout = self._pool_of(job).timeout
        timeout.note(took=time.monotonic() - job.sent_at)
        if job.was_too_slow:
            job.failure = None if timeout.lengthen() else _NEVER_OVER

    def _judge(self, job: Job[T]) -> None:
        flights = [tracked.flight for tracked in job.tracked]
        if job.committed:
            self._doubted -= job.places
            for flight in flights:
                flight.pending = job.committed
            return
        # Among healthy traffic, a failure of the whole transaction is blamed on nobody until it has failed apart too.
        is_refused = job.failure is not None and job.failure.cause is Cause.no_transactions
        is_theirs = (job.is_apart or is_refused) and not job.is_cancelled
        for flight in flights:
            if not flight.failure:
                flight.failure = job.failure if job.failure and is_theirs else TAKEN_BACK
        if job.unanswered or job.failure:
            self._doubted |= {(each.flight.topic, each.flight.partition) for each in job.unanswered or job.tracked}


def _certain_failure(place: Place, stuck_on_its_topic: Sequence[Mapping[Place, Failure]]) -> Failure | None:
    """A transaction cannot end while one of its partitions is sick, so another try would only get another id stuck."""
    failures = {sick: why for each in stuck_on_its_topic for sick, why in each.items() if sick[0] == place[0]}
    if place not in failures and len(stuck_on_its_topic) >= _MOST_STUCK_ON_A_TOPIC:
        return next(iter(failures.values()))
    return failures.get(place)
