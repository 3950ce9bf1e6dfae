"""What a pipeline tells the outside about its work: counters, spans and the log of failures."""

import re
import time
from collections import Counter
from collections.abc import Collection
from weakref import WeakKeyDictionary

from opentelemetry import metrics
from opentelemetry.trace import Span

from relay.config.model import UNNAMED
from relay.delivery.queues import Queue
from relay.delivery.records import parse_headers
from relay.delivery.rounds import Parcel
from relay.failure import Failure
from relay.store.reading import CREATED, HEADERS, ID, VALUE
from relay.telemetry import logs, traces

_MOST_QUEUES, _MOST_QUEUES_AMONG_MANY = 200, 50  # a database's further queues share the label "_other"
_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 3600)
_DELAY_SAMPLES_A_SECOND = 200
_MOST_LINKS = 128  # the SDK's default limit for a span
# In the headers as PostgreSQL prints them. An odd last digit means that the trace is sampled.
_is_sampled = re.compile(rb'"traceparent": "00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f][13579bdf]"').search


class Instruments:
    """Of one database. Its counts are plain integers, read at collection: the SDK takes 10 µs to record one value."""

    def __init__(self, is_tracing: bool, database: str = UNNAMED) -> None:
        self._is_tracing = is_tracing
        self._most_queues = _MOST_QUEUES_AMONG_MANY if database else _MOST_QUEUES
        self._spans: WeakKeyDictionary[Parcel, list[Span]] = WeakKeyDictionary()
        self._labels: set[str] = set()
        self._sampled_at = 0.0
        self.attributes = {"database": database} if database else {}  # of each of its metrics
        self.published: Counter[str] = Counter()
        self.failed: Counter[tuple[str, str]] = Counter()
        self._delay = metrics.get_meter("relay").create_histogram(
            "relay.publish_delay",
            "s",
            "From insert to Kafka's acknowledgement, sampled",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )

    def label(self, queue: str) -> str:
        if len(self._labels) < self._most_queues:
            self._labels.add(queue)
        return queue if queue in self._labels else "_other"

    def sending(self, parcel: Parcel) -> None:
        """Starts a span for each message of a sampled trace. A span takes as long as 30 messages do, so while a
        backlog drains they share one, as the conventions have it for a batch."""
        if not self._is_tracing:
            return
        rows = [row for _, batch in parcel.parts for row in batch.rows if _is_sampled(row[HEADERS] or b"")]
        headers = parse_headers(rows)
        step = 1 if all(queue.buffer.is_caught_up for queue, _ in parcel.parts) else _MOST_LINKS
        traced = [traces.Traced(row[ID].decode(), dict(headers[row[HEADERS]]), row[VALUE] is None) for row in rows]
        groups = (traced[start : start + step] for start in range(0, len(traced), step))
        self._spans[parcel] = [traces.start("send", "kafka", parcel.topic, group) for group in groups]

    def landed(self, parcel: Parcel, failure: Failure | None, blamed: Collection[Queue]) -> None:
        for span in self._spans.pop(parcel, ()):
            traces.end(span, failure.fault if failure else None)
        for queue, batch in parcel.parts:
            label = self.label(queue.name)
            if failure is None:
                self.count_published(queue.name, len(batch.rows), batch.rows[len(batch.rows) // 2][CREATED])
            elif queue in blamed:
                self.failed[label, failure.fault] += 1
                # An outage hits every queue at once, so it is logged as one trouble.
                about = label if failure.fault == "message" else failure.fault
                fields = {"queue": queue.name, "id": batch.rows[0][ID].decode(), "fault": failure.fault}
                logs.trouble("publish.failed", about, **fields, error=failure.error)

    def count_published(self, queue: str, count: int, created_at: float) -> None:
        label = self.label(queue)
        self.published[label] += count
        if (now := time.time()) > self._sampled_at + 1 / _DELAY_SAMPLES_A_SECOND:
            self._sampled_at = now
            self._delay.record(max(0, now - created_at), self.attributes | {"queue": label})
