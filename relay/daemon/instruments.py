"""What the daemon tells the outside about its work: metrics, spans and the log of failures."""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable

import psycopg
from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.trace import Span

from relay.config.model import Database
from relay.daemon.channel import Channel
from relay.daemon.ordering import Batch
from relay.errors import ConfigError
from relay.message import CREATED, HEADERS, ID, Failure
from relay.postgres.connection import Session
from relay.telemetry import logs, traces

_MOST_QUEUES = 200  # further queues share the label "_other"
_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 3600)
_LATENCY_SAMPLES_A_SECOND = 200
_BACKLOG_FRESH_FOR = 2
_MOST_LINKS = 128  # the SDK's default limit for a span
_SAMPLED = frozenset("13579bdf")  # how a sampled traceparent ends: a quick test, since every message may carry one
_is_traceparent = re.compile(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}").fullmatch


class Instruments:
    def __init__(self, database: Database, tracing: bool) -> None:
        self._tracing = tracing
        self._spans: dict[int, list[Span]] = {}
        self._labels: set[str] = set()
        self._published: Counter[str] = Counter()
        self._failed: Counter[tuple[str, str]] = Counter()
        self._sampled_at = 0.0
        self._session = Session(database, timeout=5)
        self._lock = threading.Lock()
        self._backlog: list[tuple[str, str, int, float | None]] = []
        self._backlog_at = -float(_BACKLOG_FRESH_FOR)
        self._database_up = False
        self.lanes: Callable[[], dict[str, int]] = dict

        # Counted in plain integers and read at collection: the SDK takes 10 µs to record one value.
        meter = metrics.get_meter("relay")
        meter.create_observable_counter("relay.published", [self._see_published], "{message}", "Acknowledged by Kafka")
        meter.create_observable_counter("relay.failed", [self._see_failed], "{attempt}", "Failed publishes, by fault")
        meter.create_observable_gauge("relay.lanes", [self._see_lanes], "{lane}", "Lanes held, of 60 a queue")
        meter.create_observable_gauge("relay.backlog", [self._see_backlog], "{message}", "Undelivered, by state")
        meter.create_observable_gauge("relay.oldest_due_age", [self._see_age], "s", "Age of the oldest due message")
        meter.create_observable_gauge("relay.database_up", [self._see_database], "", "1 if the outbox can be read")
        self._latency = meter.create_histogram(
            "relay.publish_delay",
            "s",
            "From insert to Kafka's acknowledgement, sampled",
            explicit_bucket_boundaries_advisory=_BUCKETS,
        )

    def sending(self, channel: Channel, batch: Batch) -> None:
        """Starts a span for each message of a sampled trace. A span takes as long as 30 messages do, so while a
        backlog drains they share one, as the conventions have it for a batch."""
        if not self._tracing:
            return
        sampled = [
            row
            for row in batch.rows
            for name, value in row[HEADERS]
            if name == "traceparent" and value and value[-1] in _SAMPLED and _is_traceparent(str(value))
        ]
        step = 1 if channel.backlog.caught_up else _MOST_LINKS
        groups = (sampled[start : start + step] for start in range(0, len(sampled), step))
        self._spans[id(batch)] = [
            traces.start("send", "kafka", channel.topic, group[0][ID].decode(), *(dict(row[HEADERS]) for row in group))
            for group in groups
        ]

    def landed(self, channel: Channel, batch: Batch, failure: Failure | None, decided: bool) -> None:
        for span in self._spans.pop(id(batch), ()):
            traces.end(span, failure.fault if failure else None)
        label = self._label(channel.queue)
        if failure is None:
            self._published[label] += len(batch.rows)
            if (now := time.time()) > self._sampled_at + 1 / _LATENCY_SAMPLES_A_SECOND:
                self._sampled_at = now
                self._latency.record(max(0, now - batch.rows[len(batch.rows) // 2][CREATED]), {"queue": label})
        elif decided:
            self._failed[label, failure.fault] += 1
            # An outage hits every queue at once, so it is logged as one trouble.
            about = label if failure.fault == "message" else failure.fault
            fields = {"queue": channel.queue, "id": batch.rows[0][ID].decode(), "fault": failure.fault}
            logs.trouble("publish.failed", about, **fields, error=failure.error)

    def _label(self, queue: str) -> str:
        if len(self._labels) < _MOST_QUEUES:
            self._labels.add(queue)
        return queue if queue in self._labels else "_other"

    def _see_published(self, _: CallbackOptions) -> Iterable[Observation]:
        return [Observation(count, {"queue": queue}) for queue, count in list(self._published.items())]

    def _see_failed(self, _: CallbackOptions) -> Iterable[Observation]:
        return [Observation(n, {"queue": queue, "fault": fault}) for (queue, fault), n in list(self._failed.items())]

    def _see_lanes(self, _: CallbackOptions) -> Iterable[Observation]:
        held: Counter[str] = Counter()
        for queue, lanes in self.lanes().items():
            held[self._label(queue)] += lanes.bit_count()
        return [Observation(count, {"queue": queue}) for queue, count in held.items()]

    def _see_backlog(self, _: CallbackOptions) -> Iterable[Observation]:
        counts: Counter[tuple[str, str]] = Counter()
        for queue, state, count, _age in self._read_backlog():
            counts[self._label(queue), state] += count
        return [Observation(count, {"queue": queue, "state": state}) for (queue, state), count in counts.items()]

    def _see_age(self, _: CallbackOptions) -> Iterable[Observation]:
        ages: dict[str, float] = {self._label(queue): 0 for queue in self.lanes()}
        for queue, _state, _count, age in self._read_backlog():
            ages[self._label(queue)] = max(ages.get(self._label(queue), 0), age or 0)
        return [Observation(age, {"queue": queue}) for queue, age in ages.items()]

    def _see_database(self, _: CallbackOptions) -> Iterable[Observation]:
        self._read_backlog()
        return [Observation(int(self._database_up))]

    def _read_backlog(self) -> list[tuple[str, str, int, float | None]]:
        with self._lock:
            if time.monotonic() > self._backlog_at + _BACKLOG_FRESH_FOR:
                try:
                    self._backlog, self._database_up = self._session.once("backlog"), True
                except (psycopg.Error, ConfigError):
                    self._backlog, self._database_up = [], False  # the other threads log the outage
                self._backlog_at = time.monotonic()
            return self._backlog
