"""The metrics that are read when they are collected: the lanes held, and the whole database's backlog."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation

from relay.config.model import Database
from relay.store import housekeeping
from relay.store.housekeeping import Count
from relay.store.retrying import DATABASE_ERRORS
from relay.store.session import Session

_FRESH_FOR = 2
_TIMEOUT = 8  # under Prometheus's own 10 s


class Gauges:
    def __init__(self, database: Database, label: Callable[[str], str], lanes: Callable[[], Mapping[str, int]]) -> None:
        self._label = label
        self._lanes = lanes
        self._session = Session(database, timeout=_TIMEOUT)
        self._lock = threading.Lock()
        self._counts: list[Count] | None = None
        self._stale_at = 0.0
        meter = metrics.get_meter("relay")
        meter.create_observable_gauge("relay.lanes", [self._see_lanes], "{lane}", "Lanes held, of 60 a queue")
        meter.create_observable_gauge("relay.backlog", [self._see_backlog], "{message}", "Undelivered, by state")
        meter.create_observable_gauge("relay.oldest_due_age", [self._see_age], "s", "Age of the oldest due message")
        meter.create_observable_gauge("relay.database_up", [self._see_database], "", "1 if the outbox can be read")

    def _see_lanes(self, _: CallbackOptions) -> Iterable[Observation]:
        held: Counter[str] = Counter()
        for queue, lanes in self._lanes().items():
            held[self._label(queue)] += lanes
        return [Observation(count, {"queue": queue}) for queue, count in held.items()]

    def _see_backlog(self, _: CallbackOptions) -> Iterable[Observation]:
        totals: Counter[tuple[str, str]] = Counter()
        for count in self._read() or ():
            totals[self._label(count.queue), count.state] += count.messages
        return [Observation(total, {"queue": queue, "state": state}) for (queue, state), total in totals.items()]

    def _see_age(self, _: CallbackOptions) -> Iterable[Observation]:
        ages: dict[str, float] = {self._label(queue): 0 for queue in self._lanes()}
        for count in self._read() or ():
            label = self._label(count.queue)
            ages[label] = max(ages.get(label, 0), count.oldest_due_age or 0)
        return [Observation(age, {"queue": queue}) for queue, age in ages.items()]

    def _see_database(self, _: CallbackOptions) -> Iterable[Observation]:
        return [Observation(int(self._read() is not None))]

    def _read(self) -> list[Count] | None:
        with self._lock:
            if time.monotonic() > self._stale_at:
                try:
                    self._counts = housekeeping.backlog(self._session)
                except DATABASE_ERRORS:
                    self._counts = None  # the other threads log the cause
                self._stale_at = time.monotonic() + _FRESH_FOR
            return self._counts
