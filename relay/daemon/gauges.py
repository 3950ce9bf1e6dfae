"""The metrics that are read when they are collected: the counts, the lanes held, and each database's backlog."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from operator import itemgetter

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation

from relay.daemon.runner import Runner
from relay.daemon.service import Service
from relay.store import housekeeping, streaming
from relay.store.housekeeping import Count
from relay.store.retrying import DATABASE_ERRORS
from relay.store.streaming import SlotStatus

_FRESH_FOR = 2
_TIMEOUT = 8  # under Prometheus's own 10 s
_WAIT_AMONG_MANY = 3  # a database that takes longer is shown as it was last read

Values = Iterable[tuple[float, dict[str, str]]]  # each with its labels


class _Backlog:
    """Reads on a thread, so that a slow database holds up no other."""

    def __init__(self, service: Service) -> None:
        self._session = service.session(timeout=_TIMEOUT)
        self._reading: Future[None] | None = None
        self.counts: list[Count] | None = None
        self.slot: SlotStatus | None = None

    def refresh(self) -> Future[None] | None:
        """None if it is still at the last reading."""
        if self._reading and not self._reading.done():
            return None
        thread = ThreadPoolExecutor(1, "backlog")
        self._reading = thread.submit(self._read)
        thread.shutdown(wait=False)
        return self._reading

    def _read(self) -> None:
        try:
            with self._session.in_one_turn():
                self.counts, self.slot = housekeeping.backlog(self._session), streaming.slot(self._session)
        except DATABASE_ERRORS:
            self.counts = self.slot = None  # the other threads log the cause

    def close(self) -> None:
        if self._reading:
            self._reading.add_done_callback(lambda _: self._session.close())


class Gauges:
    def __init__(self, runners: Callable[[], Collection[Runner]]) -> None:
        self._runners = runners
        self._lock = threading.Lock()
        self._backlogs: dict[Service, _Backlog] = {}
        self._stale_at = 0.0
        meter = metrics.get_meter("relay")
        counter, gauge, each = meter.create_observable_counter, meter.create_observable_gauge, self._of_each
        counter("relay.published", [each(_published)], "{message}", "Acknowledged by Kafka")
        counter("relay.failed", [each(_failed)], "{attempt}", "Failed publishes, by fault")
        gauge("relay.lanes", [each(_lanes)], "{lane}", "Lanes held, of 60 a queue")
        gauge("relay.backlog", [each(self._backlog)], "{message}", "Undelivered, by state")
        gauge("relay.oldest_due_age", [each(self._age)], "s", "Age of the oldest due message")
        gauge("relay.database_up", [each(self._is_up)], "", "1 if the outbox can be read")
        gauge("relay.slot_lag", [self._of_slot(itemgetter("lag_bytes"))], "By", "The log that is yet to be read")
        gauge("relay.slot_held", [self._of_slot(itemgetter("held_bytes"))], "By", "The WAL that the slot keeps")
        gauge("relay.slot_lost", [self._of_slot(lambda slot: int(bool(slot["loss"])))], "", "1 if the slot is lost")

    def _of_slot(
        self, figure: Callable[[SlotStatus], int | None]
    ) -> Callable[[CallbackOptions], Iterator[Observation]]:
        def see(runner: Runner) -> Values:
            slot = backlog.slot if (backlog := self._fresh(runner)) else None
            return [] if slot is None else [(figure(slot) or 0, {})]

        return self._of_each(see)

    def _of_each(self, see: Callable[[Runner], Values]) -> Callable[[CallbackOptions], Iterator[Observation]]:
        return lambda _: (
            Observation(value, runner.instruments.attributes | labels)
            for runner in self._runners()
            for value, labels in see(runner)
        )

    def _backlog(self, runner: Runner) -> Values:
        totals: Counter[tuple[str, str]] = Counter()
        for count in self._counts(runner) or ():
            totals[runner.instruments.label(count.queue), count.state] += count.messages
        return [(total, {"queue": queue, "state": state}) for (queue, state), total in totals.items()]

    def _age(self, runner: Runner) -> Values:
        ages: dict[str, float] = {runner.instruments.label(queue): 0 for queue in runner.service.lanes()}
        for count in self._counts(runner) or ():
            label = runner.instruments.label(count.queue)
            ages[label] = max(ages.get(label, 0), count.oldest_due_age or 0)
        return [(age, {"queue": queue}) for queue, age in ages.items()]

    def _is_up(self, runner: Runner) -> Values:
        return [(int(self._counts(runner) is not None), {})]

    def _counts(self, runner: Runner) -> list[Count] | None:
        return backlog.counts if (backlog := self._fresh(runner)) else None

    def _fresh(self, runner: Runner) -> _Backlog | None:
        service = runner.service
        with self._lock:
            if time.monotonic() > self._stale_at or service not in self._backlogs:
                self._refresh([each.service for each in self._runners()], is_among_many=bool(runner.config.name))
            return self._backlogs.get(service)

    def _refresh(self, services: Collection[Service], is_among_many: bool) -> None:
        backlogs = {service: self._backlogs.get(service) or _Backlog(service) for service in services}
        for gone in self._backlogs.keys() - backlogs.keys():
            self._backlogs[gone].close()
        self._backlogs = backlogs
        readings = [reading for backlog in backlogs.values() if (reading := backlog.refresh())]
        wait(readings, _WAIT_AMONG_MANY if is_among_many else None)
        self._stale_at = time.monotonic() + _FRESH_FOR


def _published(runner: Runner) -> Values:
    return [(count, {"queue": queue}) for queue, count in list(runner.instruments.published.items())]


def _failed(runner: Runner) -> Values:
    return [(n, {"queue": queue, "fault": fault}) for (queue, fault), n in list(runner.instruments.failed.items())]


def _lanes(runner: Runner) -> Values:
    held: Counter[str] = Counter()
    for queue, lanes in runner.service.lanes().items():
        held[runner.instruments.label(queue)] += lanes
    return [(count, {"queue": queue}) for queue, count in held.items()]
