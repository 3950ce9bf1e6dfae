"""The servers, the contenders and the workload that the benchmarks share."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from statistics import median
from uuid import uuid4

from stack import debezium
from stack.daemon import Relay
from stack.debezium import Debezium
from stack.kafka import Kafka
from stack.postgres import Postgres, sql
from stack.process import Program, Server

Figures = dict[str, float]
Results = dict[str, Figures]

OUTBOXEVENT = """
CREATE TABLE outboxevent (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype text NOT NULL, aggregateid text NOT NULL,
    type text, tenant text, payload text COMPRESSION lz4)
"""
TUNING: dict[str, object] = {
    "max.batch.size": 8192,
    "max.queue.size": 32768,
    "max.queue.size.in.bytes": 2**27,  # without it, large payloads fill the heap
    "poll.interval.ms": 2,
    "producer.override.batch.size": 262144,
    "producer.override.buffer.memory": 2**28,  # a batch for each of 200 partitions does not fit in the default
    "producer.override.compression.type": "lz4",
}


class Rig:
    def __init__(self, stack: ExitStack, runs: int, scale: float) -> None:
        self.stack, self.runs, self.scale = stack, runs, scale
        settings = {"shared_buffers": "2GB", "max_wal_size": "16GB", "checkpoint_timeout": "30min"}
        self.postgres = stack.enter_context(Postgres(None, None, wal_level="logical", **settings))
        broker = {"log.message.timestamp.type": "LogAppendTime", "log.segment.delete.delay.ms": 0}
        broker["message.max.bytes"] = 17 * 2**20
        self.kafka = stack.enter_context(Kafka(1, broker, {"PROXIED": "PLAINTEXT"}, ["-Xmx1g", "-XX:+UseG1GC"]))
        self._workers: dict[bool, Debezium] = {}
        self.has_warm_connector = False  # for a table's own changes

    def scaled(self, count: float) -> int:
        return max(1, round(count * self.scale))

    @cached_property
    def distant(self) -> str:
        """The broker at a round trip of 5 ms."""
        [broker] = self.kafka.brokers
        command = (sys.executable, "-m", "stack.proxy", broker.ports["PROXIED"], broker.proxy_port, 0.005)
        self.stack.enter_context(Program(*command, port=broker.proxy_port))
        return f"127.0.0.1:{broker.proxy_port}"

    def worker(self, is_tuned: bool) -> Debezium:
        """A JVM for each way of running Debezium, kept from one run to the next so that it stays warm."""
        if is_tuned not in self._workers:
            self._workers[is_tuned] = self.stack.enter_context(Debezium(self.kafka.bootstrap))
        return self._workers[is_tuned]

    @contextmanager
    def fresh(self, topics: int = 1, partitions: int = 6) -> Iterator[tuple[str, list[str]]]:
        """A database with the relay schema, and topics whose names end in 0, 1 and so on."""
        name = f"b{uuid4().hex[:8]}_"
        url, names = self.postgres.create_database(name), [f"{name}{n}" for n in range(topics)]
        if names:
            self.kafka.create_topics(names, partitions)
        try:
            yield url, names
        finally:
            sql(self.postgres.url(), f"DROP DATABASE {name} WITH (FORCE)")
            for future in self.kafka.admin.delete_topics(names).values() if names else ():
                future.result()

    def alternate(self, trials: Mapping[str, Callable[[], Figures]]) -> Results:
        """Runs the trials in turn, several times over, and returns the median of each figure."""
        taken: dict[str, list[Figures]] = {name: [] for name in trials}
        for _ in range(self.runs):
            for name, trial in trials.items():
                started = time.monotonic()
                taken[name].append(figures := trial())
                shown = {key: round(value, 2) for key, value in figures.items()}
                print(f"  {name} ({time.monotonic() - started:.0f} s): {shown}", file=sys.stderr, flush=True)
        return {
            name: {key: round(median(run[key] for run in each), 2) for key in each[0]} | {"runs": len(each)}
            for name, each in taken.items()
        }


class Contender:
    def prepare(self, url: str) -> None:
        sql(url, OUTBOXEVENT)

    def insert(self, topic: str, key: str, payload: str, headers: bool = False) -> str:
        """The start of an INSERT ... SELECT of these SQL expressions."""
        extra = "'OrderPlaced', 'tenant-' || n % 50" if headers else "NULL, NULL"
        columns = "aggregatetype, aggregateid, payload, type, tenant"
        return f"INSERT INTO outboxevent ({columns}) SELECT {topic}, {key}, {payload}, {extra}"

    def running(self, rig: Rig, url: str, bootstrap: str, headers: bool = False) -> AbstractContextManager[Server]:
        """By default nothing publishes: this is the bare table."""
        return Program("sleep", "infinity")

    def is_finished(self, url: str) -> bool:
        """Whether it has done all that it does for messages that have reached Kafka."""
        return True


@dataclass
class OutboxRelay(Contender):
    route: Mapping[str, object] = field(default_factory=dict)
    settings: Mapping[str, object] = field(default_factory=dict)
    is_running: bool = True
    own_headers: str = "NULL"  # an SQL expression

    def prepare(self, url: str) -> None:
        """The schema is there already."""

    def insert(self, topic: str, key: str, payload: str, headers: bool = False) -> str:
        extra = (
            "jsonb_build_object('type', 'OrderPlaced', 'tenant', 'tenant-' || n % 50)" if headers else self.own_headers
        )
        return (
            f"INSERT INTO relay.outbox (queue, key, payload, headers) SELECT {topic}, {key}, ({payload})::json, {extra}"
        )

    def running(self, rig: Rig, url: str, bootstrap: str, headers: bool = False) -> AbstractContextManager[Server]:
        if not self.is_running:
            return super().running(rig, url, bootstrap)
        return Relay(url, bootstrap, {"queue": "*", **self.route}, **self.settings)  # type: ignore[arg-type]

    def is_finished(self, url: str) -> bool:
        return not sql(url, "SELECT 1 FROM relay.receipts UNION ALL SELECT 1 FROM relay.pending_receipts LIMIT 1")


@dataclass
class DebeziumRouter(Contender):
    is_tuned: bool
    linger_ms: int = 5  # the Java producer's default

    def prepare(self, url: str) -> None:
        super().prepare(url)
        debezium.create_slot(url)

    @contextmanager
    def running(self, rig: Rig, url: str, bootstrap: str, headers: bool = False) -> Iterator[Server]:
        settings: dict[str, object] = {
            "transforms.outbox.route.topic.replacement": "${routedByValue}",
            "extended.headers.enabled": "false",  # so that the records are the same on both sides
            "producer.override.bootstrap.servers": bootstrap,
            "producer.override.linger.ms": self.linger_ms,
            **(TUNING if self.is_tuned else {}),
        }
        if headers:
            settings["transforms.outbox.table.fields.additional.placement"] = "type:header,tenant:header"
        worker = rig.worker(self.is_tuned)
        with worker.connector(url, settings):
            yield worker


class Poller(Contender):
    def prepare(self, url: str) -> None:
        super().prepare(url)
        sql(
            url,
            "ALTER TABLE outboxevent DROP CONSTRAINT outboxevent_pkey, "
            "ADD seq bigserial PRIMARY KEY, ADD sent_at timestamptz",
        )
        sql(url, "CREATE INDEX ON outboxevent (seq) WHERE sent_at IS NULL")

    def running(self, rig: Rig, url: str, bootstrap: str, headers: bool = False) -> AbstractContextManager[Server]:
        sql(url, "ANALYZE outboxevent")
        return Program(sys.executable, "-m", "runs.bench.poller", url, bootstrap)


RELAY, TUNED = OutboxRelay(), DebeziumRouter(is_tuned=True)
EXACTLY_ONCE = OutboxRelay({"delivery": "exactly-once"})
BOTH: dict[str, Contender] = {"relay": RELAY, "Debezium, tuned": TUNED}
BOTH_MODES = BOTH | {"relay, exactly once": EXACTLY_ONCE}


def load(
    url: str,
    contender: Contender,
    topics: Sequence[str],
    count: int,
    size: int = 240,
    keys: int = 10_000,
    headers: bool = False,
) -> None:
    """Inserts numbered JSON messages, 100,000 a transaction. Their text compresses to about half with lz4."""
    random = Random(1)
    words = [random.randbytes(random.randint(2, 6)).hex() for _ in range(300)]
    text = " ".join(random.choice(words) for _ in range(400_000)).encode()
    text *= 1 + size // 500_000
    excerpt = f"convert_from(substring(%(text)b FROM (n * 7919 % 3000000)::int + 1 FOR {size - 25}), 'UTF8')"
    payload = f"""'{{"n": ' || n || ', "text": "' || {excerpt} || '"}}'"""
    insert = contender.insert(f"'{topics[0][:-1]}' || n % {len(topics)}", f"'key-' || n % {keys}", payload, headers)
    for start in range(0, count, 100_000):
        numbers = f"generate_series({start}::bigint, {min(count, start + 100_000) - 1}) n"
        sql(url, f"{insert.replace(' % ', ' %% ')} FROM {numbers}", {"text": text})
