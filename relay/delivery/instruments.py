"""What a pipeline tells the outside about its work: counters, spans and the log of failures."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterable
from weakref import WeakKeyDictionary

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.trace import Span

from relay.delivery.queues import Queue
from relay.delivery.rounds import Parcel
from relay.failure import Failure
from relay.kafka.publisher import Header, Record
from relay.store.reading import CREATED, ID
from relay.telemetry import logs, traces

_MOST_QUEUES = 200  # further queues share the label "_other"
_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 3600)
_DELAY_SAMPLES_A_SECOND = 200
_MOST_LINKS = 128  # the SDK's default limit for a span
_SAMPLED = frozenset("13579bdf")  # how a sampled traceparent ends: a quick test, since every message may carry one
_is_traceparent = re.compile(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}").fullmatch


class Instruments:
    def __init__(self, is_tracing: bool) -> None:
        self._is_tracing = is_tracing
        self._spans: WeakKeyDictionary[Parcel, list[Span]] = WeakKeyDictionary()
        self._labels: set[str] = set()
        self._published: Counter[str] = Counter()
        self._failed: Counter[tuple[str, str]] = Counter()
        self._sampled_at = 0.0

        # Counted in plain integers and read at collection: the SDK takes 10 µs to record one value.
        meter = metrics.get_meter("relay")
        meter.create_observable_counter("relay.published", [self._see_published], "{message}", "Acknowledged by Kafka")
        meter.create_observable_counter("relay.failed", [self._see_failed], "{attempt}", "Failed publishes, by fault")
        self._delay = meter.create_histogram(
            "relay.publish_delay",
            "s",
            "From insert to Kafka's acknowledgement, sampled",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )

    def label(self, queue: str) -> str:
        if len(self._labels) < _MOST_QUEUES:
            self._labels.add(queue)
        return queue if queue in self._labels else "_other"

    def sending(self, parcel: Parcel, records: list[Record]) -> None:
        """Starts a span for each message of a sampled trace. A span takes as long as 30 messages do, so while a
        backlog drains they share one, as the conventions have it for a batch."""
        if not self._is_tracing:
            return
        sampled = [
            headers
            for _, _, headers in records
            for name, value in headers
            if name == "traceparent" and value and value[-1] in _SAMPLED and _is_traceparent(str(value))
        ]
        step = 1 if all(queue.backlog.is_caught_up for queue, _ in parcel.parts) else _MOST_LINKS
        groups = (sampled[start : start + step] for start in range(0, len(sampled), step))
        self._spans[parcel] = [
            traces.start("send", "kafka", parcel.topic, _id_in(group[0]), *map(dict, group)) for group in groups
        ]

    def landed(self, parcel: Parcel, failure: Failure | None, blamed: Collection[Queue]) -> None:
        for span in self._spans.pop(parcel, ()):
            traces.end(span, failure.fault if failure else None)
        for queue, batch in parcel.parts:
            label = self.label(queue.name)
            if failure is None:
                self._published[label] += len(batch.rows)
                if (now := time.time()) > self._sampled_at + 1 / _DELAY_SAMPLES_A_SECOND:
                    self._sampled_at = now
                    self._delay.record(max(0, now - batch.rows[len(batch.rows) // 2][CREATED]), {"queue": label})
            elif queue in blamed:
                self._failed[label, failure.fault] += 1
                # An outage hits every queue at once, so it is logged as one trouble.
                about = label if failure.fault == "message" else failure.fault
                fields = {"queue": queue.name, "id": batch.rows[0][ID].decode(), "fault": failure.fault}
                logs.trouble("publish.failed", about, **fields, error=failure.error)

    def _see_published(self, _: CallbackOptions) -> Iterable[Observation]:
        return [Observation(count, {"queue": queue}) for queue, count in list(self._published.items())]

    def _see_failed(self, _: CallbackOptions) -> Iterable[Observation]:
        return [Observation(n, {"queue": queue, "fault": fault}) for (queue, fault), n in list(self._failed.items())]


def _id_in(headers: list[Header]) -> str | None:
    _, id = headers[-1]
    return id.decode() if isinstance(id, bytes) else id
