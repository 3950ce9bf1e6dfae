"""How fast a backlog reaches the broker."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from urllib.request import urlopen

import psycopg

from runs.bench.interfaces import time_command
from runs.bench.latency import measure_latency
from runs.bench.rig import (
    BOTH_MODES,
    RELAY,
    Contender,
    DebeziumRouter,
    Figures,
    OutboxRelay,
    Poller,
    Results,
    Rig,
    load,
)
from stack.postgres import sql
from stack.process import Program, free_port, wait_for

_OTLP_SINK = """
import sys, http.server as h
class Sink(h.BaseHTTPRequestHandler):
    def do_POST(self): self.rfile.read(int(self.headers["Content-Length"])); self.send_response(200); self.end_headers()
h.HTTPServer(("127.0.0.1", int(sys.argv[1])), Sink).serve_forever()
"""


@dataclass(frozen=True)
class Backlog:
    count: int = 1_000_000
    size: int = 240
    keys: int = 10_000
    headers: bool = False
    queues: int = 1
    partitions: int = 6
    is_distant: bool = False
    before: str = "SELECT"  # run before the rows are inserted
    after: str = "SELECT"
    times_status: bool = False
    meanwhile: Callable[[], object] = lambda: None


def drain(rig: Rig, contender: Contender, backlog: Backlog) -> Figures:
    """Timed by the broker, from its first append to its last, so that nobody's start-up counts.

    The CPU is counted until the contender has finished altogether, archiving included.
    """
    count = rig.scaled(backlog.count)
    with rig.fresh(backlog.queues, backlog.partitions) as (url, topics):
        contender.prepare(url)
        sql(url, backlog.before)
        load(url, contender, topics, count, backlog.size, backlog.keys, backlog.headers)
        sql(url, backlog.after)
        sql(url, "CHECKPOINT")
        extra = {"status s": time_command(url, "status")} if backlog.times_status else {}
        bootstrap = rig.distant if backlog.is_distant else rig.kafka.bootstrap
        with contender.running(rig, url, bootstrap, backlog.headers) as server:
            before = server.cpu_seconds(), rig.postgres.cpu_seconds()
            wait_for(lambda: (backlog.meanwhile(), rig.kafka.count(*topics) >= count)[1], "the drain", 900, every=0.5)
            wait_for(lambda: contender.is_finished(url), "the archive", 900, every=0.1)
            finished_at = time.time()
            own, postgres = server.cpu_seconds() - before[0], rig.postgres.cpu_seconds() - before[1]
            memory = server.peak_mib()
        first, last = arrival_times(rig, topics, count, 3 if backlog.headers else 1)
    figures = {"msg/s": count / (last - first), "MiB": memory, "drained s": last - first}
    if isinstance(contender, OutboxRelay):
        figures["archived s"] = finished_at - first
    return figures | extra | {"own µs/msg": own / count * 1e6, "PostgreSQL µs/msg": postgres / count * 1e6}


def arrival_times(rig: Rig, topics: list[str], count: int, headers: int = 1) -> tuple[float, float]:
    """The times of the first and the last append. Reads everything back, and fails unless each message is there."""
    seen, first, last = bytearray(count), 2**63, 0
    for record in rig.kafka.read(*topics):
        value, at = record.value() or b"", record.timestamp()[1]
        seen[int(value[6 : value.index(b",")])] = 1
        if not first <= at <= last:
            first, last = min(first, at), max(last, at)
    if not all(seen) or len(record.headers() or ()) < headers:
        raise RuntimeError(f"{seen.count(0)} messages are missing, or a record lacks its headers")
    return first / 1000, max(last, first + 1) / 1000


def warm_up(rig: Rig, *contenders: Contender) -> None:
    for contender in contenders:
        while isinstance(contender, DebeziumRouter) and rig.worker(contender.is_tuned).cpu_seconds() < 35 * rig.scale:
            drain(rig, contender, Backlog(400_000))


def side_by_side(backlog: Backlog, contenders: dict[str, Contender] = BOTH_MODES) -> Callable[[Rig], Results]:
    def case(rig: Rig) -> Results:
        warm_up(rig, *contenders.values())
        return rig.alternate({name: partial(drain, rig, each, backlog) for name, each in contenders.items()})

    return case


def variants(**backlogs: Backlog) -> Callable[[Rig], Results]:
    return lambda rig: rig.alternate({name: partial(drain, rig, RELAY, each) for name, each in backlogs.items()})


def held_open(rig: Rig) -> Results:
    """Messages pass in four lots, so the later ones meet what the open transaction has kept from vacuum."""

    def trial(statement: str) -> Figures:
        count = rig.scaled(500_000)
        with rig.fresh() as (url, topics), psycopg.connect(url) as holder, RELAY.running(rig, url, rig.kafka.bootstrap):
            holder.execute(statement)
            seconds = 0.0
            for lot in range(1, 5):
                sql(url, "SELECT relay.pause('*')")
                load(url, RELAY, topics, count)
                sql(url, "SELECT relay.resume('*')")
                wait_for(lambda lot=lot: rig.kafka.count(*topics) > (lot - 1) * count, every=0.01)  # type: ignore[misc]
                started = time.monotonic()
                wait_for(lambda lot=lot: rig.kafka.count(*topics) >= lot * count, every=0.05, timeout=300)  # type: ignore[misc]
                seconds += time.monotonic() - started
            wait_for(partial(RELAY.is_finished, url), "the archive", 300)
            return {"msg/s": 4 * count / seconds, **measure_latency(rig, RELAY, url, topics[0], 300)}

    trials = {
        "nothing open": "COMMIT",
        "old snapshot": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1",
        "open sender": "SELECT relay.send('uncommitted', '1')",
    }
    return rig.alternate({name: partial(trial, statement) for name, statement in trials.items()})


def scheduled(rig: Rig) -> Results:
    """One database gets 5 million messages for next month; then both drain, in turn, on the same queue."""
    with ExitStack() as stack:
        sites = {name: stack.enter_context(rig.fresh()) for name in ("none scheduled", "5M scheduled")}
        url, [topic] = sites["5M scheduled"]
        sql(
            url,
            f"INSERT INTO relay.outbox (queue, key, payload, deliver_at) SELECT '{topic}', n, '1', now() + '30 days' "
            f"FROM generate_series(1, {rig.scaled(5_000_000)}) n",
        )
        sql(url, "VACUUM ANALYZE relay.outbox")

        def trial(url: str, topics: list[str]) -> Figures:
            count, target = rig.scaled(300_000), rig.kafka.create_topic(partitions=6)
            load(url, RELAY, topics, count)
            with OutboxRelay({"topic": target}).running(rig, url, rig.kafka.bootstrap):
                wait_for(lambda: rig.kafka.count(target) >= count, timeout=300, every=0.5)
                first, last = arrival_times(rig, [target], count)
                wait_for(partial(RELAY.is_finished, url), "the archive")
                rate = count / (last - first)
                return {"msg/s": rate, **measure_latency(rig, RELAY, url, target, 50, queue=topics[0], delay=1)}

        return rig.alternate({name: partial(trial, *site) for name, site in sites.items()})


def telemetry(rig: Rig) -> Results:
    """Every message has a traceparent, and 1% of those are sampled. One side exports their spans and is scraped."""
    http, sink = free_port(), free_port()
    traced = (
        "jsonb_build_object('traceparent', "
        "'00-' || md5(n::text) || '-' || left(md5(n::text), 16) || '-0' || (n % 100 = 0)::integer)"
    )
    backlog, scraped_at = Backlog(500_000), [0.0]

    def scrape() -> None:
        if time.monotonic() > scraped_at[0] + 5:
            scraped_at[0] = time.monotonic()
            urlopen(f"http://127.0.0.1:{http}/metrics").read()

    environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{sink}"}
    watched = OutboxRelay(settings={"http": f"127.0.0.1:{http}", "environment": environment}, own_headers=traced)
    with Program(sys.executable, "-c", _OTLP_SINK, sink, port=sink):
        return rig.alternate(
            {
                "off": partial(drain, rig, OutboxRelay(own_headers=traced), backlog),
                "on": partial(drain, rig, watched, replace(backlog, meanwhile=scrape)),
            }
        )


_NO_VACUUM = "ALTER TABLE relay.outbox SET (autovacuum_enabled = false)"
_DISTANT = Backlog(400_000, partitions=48, is_distant=True)
CASES: dict[str, Callable[[Rig], Results]] = {
    "drain": side_by_side(Backlog(), {**BOTH_MODES, "Debezium, default": DebeziumRouter(False), "poller": Poller()}),
    "headers": side_by_side(Backlog(400_000, headers=True)),
    "4kib": side_by_side(Backlog(60_000, size=4096)),
    "100kib": side_by_side(Backlog(3000, size=102_400)),
    "distant": side_by_side(_DISTANT),
    "queues": side_by_side(Backlog(400_000, queues=200, partitions=1)),
    "hot-key": variants(relay=replace(_DISTANT, keys=1)),
    "16mib": variants(relay=Backlog(30, size=2**24 - 100, before="SELECT relay.set_max_message_bytes(16777216)")),
    "statistics": variants(
        none=Backlog(300_000, before=_NO_VACUUM),
        stale=Backlog(300_000, before=f"{_NO_VACUUM}; ANALYZE"),
        fresh=Backlog(300_000, after="ANALYZE"),
    ),
    "telemetry": telemetry,
    "held-open": held_open,
    "scheduled": scheduled,
    "ten-million": variants(relay=Backlog(10_000_000, times_status=True)),
}
