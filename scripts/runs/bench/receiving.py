"""Pull queues, the inbox and capture."""

import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import psycopg

from runs.bench.latency import commits_a_second, pgbench
from runs.bench.rig import RELAY, Figures, Results, Rig, load
from stack import tools
from stack.postgres import sql
from stack.process import wait_for

_LIBRARIES = ("async", "SQLAlchemy", "Django")


def _peer(url: str, name: str, count: int, writes: bool, *arguments: object) -> Figures:
    sql(url, "CREATE TABLE effects (n integer)")
    seconds = float(tools.run(sys.executable, "-m", "runs.bench.peers", name, url, count, *arguments).split()[-1])
    if sql(url, "SELECT count(*), count(DISTINCT n) FROM effects") != [(count * writes,) * 2]:
        raise RuntimeError(f"{name} did not do each message's work once")
    return {"msg/s": count / seconds}


def jobs(work: str) -> Callable[[Rig], Results]:
    def trial(rig: Rig, name: str, count: int, *options: object) -> Figures:
        with rig.fresh(0) as (url, _):
            return _peer(url, name, rig.scaled(count), work == "write", work, *options)

    return lambda rig: rig.alternate(
        {
            "relay.Worker": partial(trial, rig, "worker", 20_000),
            "relay.Worker, batch=200": partial(trial, rig, "worker", 30_000, 200),
            **{f"relay.Worker, {name}": partial(trial, rig, "worker", 8000, 1, name) for name in _LIBRARIES},
            "pgqueuer": partial(trial, rig, "pgqueuer", 30_000),
            "procrastinate": partial(trial, rig, "procrastinate", 1500),
        }
    )


def receive(rig: Rig) -> Results:
    """The median time of one receive and its ack."""
    insert = (
        "INSERT INTO relay.outbox (queue, payload, key, deliver_at) SELECT 'q', '1', {}, {} FROM generate_series(1, {})"
    )

    def trial(setup: str, old_snapshot: bool = False) -> Figures:
        with rig.fresh(0) as (url, _), psycopg.connect(url, autocommit=True) as db, psycopg.connect(url) as report:
            db.execute("SELECT relay.create_queue('q', lease => '1 hour'); SET synchronous_commit = off")
            if old_snapshot:
                report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            db.execute(setup)
            started = time.perf_counter()
            rows = db.execute("SELECT lease_token FROM relay.receive('q', 2)").fetchall()
            first = time.perf_counter() - started
            while old_snapshot and rows:
                db.execute("SELECT relay.ack(%s)", [[token for (token,) in rows]])
                rows = db.execute("SELECT lease_token FROM relay.receive('q', 1000)").fetchall()
            db.execute(insert.format("NULL", "NULL", 3000))
            times = []
            for _ in range(3000):
                started = time.perf_counter()
                [_] = db.execute("SELECT relay.ack(lease_token) FROM relay.receive('q')")
                times.append(time.perf_counter() - started)
            return {"µs": median(times) * 1e6, "first call ms": first * 1000}

    return rig.alternate(
        {
            "empty": partial(trial, "SELECT"),
            "1M scheduled": partial(trial, insert.format("NULL", "now() + '1 day'", rig.scaled(1_000_000))),
            "100,000 on one key": partial(trial, insert.format("'hot'", "NULL", rig.scaled(100_000))),
            "old snapshot over 200,000": partial(trial, insert.format("NULL", "NULL", rig.scaled(200_000)), True),
        },
    )


def inbox(rig: Rig) -> Results:
    def trial(name: str, count: int, *options: object) -> Figures:
        with rig.fresh() as (url, topics):
            load(url, RELAY, topics, count)
            with RELAY.running(rig, url, rig.kafka.bootstrap):
                wait_for(lambda: rig.kafka.count(*topics) == count)
            return _peer(url, name, count, True, rig.kafka.bootstrap, *topics, *options)

    return rig.alternate(
        {
            "relay.Inbox": partial(trial, "inbox", rig.scaled(30_000)),
            "relay.Inbox, concurrency=1": partial(trial, "inbox", rig.scaled(8000), 1),
            "relay.Inbox, batch=500": partial(trial, "inbox", rig.scaled(30_000), 8, 500),
            "usual loop": partial(trial, "usual_loop", rig.scaled(4000)),
        }
    )


def capture(rig: Rig) -> Results:
    """Eight writers, each transaction one UPDATE."""

    def trial(setup: str) -> Figures:
        with rig.fresh(0) as (url, _):
            sql(
                url,
                "CREATE TABLE t AS SELECT n AS id, md5(n::text) AS name, 0 AS credit FROM generate_series(1, 10000) n",
            )
            sql(url, f"ALTER TABLE t ADD PRIMARY KEY (id); ANALYZE t; {setup}")
            with pgbench(rig, url, "UPDATE t SET credit = credit + 1 WHERE id = :key", "-T", 4, "-c", 8) as run:
                return {"commits/s": commits_a_second(run)}

    captured = "SELECT relay.capture('t', 'q', '{name,credit}')"
    return rig.alternate({"plain": partial(trial, "SELECT"), "captured": partial(trial, captured)})


CASES: dict[str, Callable[[Rig], Results]] = {
    "jobs-no-op": jobs("nothing"),
    "jobs-write": jobs("write"),
    "receive": receive,
    "inbox": inbox,
    "capture": capture,
}
