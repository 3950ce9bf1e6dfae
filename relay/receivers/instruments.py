"""A receiver's metrics. They cost next to nothing until an SDK is set up, as `relay worker` does."""

import time
from collections.abc import Callable, Iterable, Mapping
from weakref import WeakKeyDictionary

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation

from relay.receivers.job import Job

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300, 1800)

# For each running receiver: the seconds for which the oldest message that it holds of each source has been due.
lags: WeakKeyDictionary[object, Callable[[], Mapping[str, float]]] = WeakKeyDictionary()


def _see_lags(_: CallbackOptions) -> Iterable[Observation]:
    oldest: dict[str, float] = {}
    for of_one in list(lags.values()):
        for source, lag in of_one().items():
            oldest[source] = max(lag, oldest.get(source, 0))
    return [Observation(lag, {"queue": source}) for source, lag in oldest.items()]


_meter = metrics.get_meter("relay")
_handled = _meter.create_counter("relay.handled", "{message}", "Committed by a handler, or dropped as a duplicate")
_failed = _meter.create_counter("relay.handler_failed", "{message}", "Failed attempts")
_duration = _meter.create_histogram(
    "relay.handler_duration", "s", "Of a transaction with its handler", explicit_bucket_boundaries_advisory=_BUCKETS
)
_meter.create_observable_gauge("relay.handler_lag", [_see_lags], "s", "Age of the oldest message in hand")


def start(source: str) -> None:
    """So that the first failure shows as a rise."""
    for counter in (_handled, _failed):
        counter.add(0, {"queue": source})


def done(job: Job) -> None:
    took, labels = time.monotonic() - job.started_at, {"queue": job.handler.source}
    job.handler.note_done(len(job.messages), took)
    _handled.add(len(job.messages), labels)
    _duration.record(took, labels)


def failed(job: Job) -> None:
    labels = {"queue": job.handler.source}
    _failed.add(1, labels)
    if job.started_at:
        _duration.record(time.monotonic() - job.started_at, labels)
