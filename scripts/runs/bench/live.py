"""Benchmarks under live writes: latency, idling, a steady stream, and what the writers pay."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial

from runs.bench.drains import warm_up
from runs.bench.latency import commits_a_second, measure_latency, pgbench, timed_insert
from runs.bench.rig import (
    BOTH,
    BOTH_MODES,
    EXACTLY_ONCE,
    TUNED,
    Contender,
    DebeziumRouter,
    Figures,
    OutboxRelay,
    Results,
    Rig,
)
from stack.postgres import sql
from stack.process import Server, wait_for


@contextmanager
def started(rig: Rig, contender: Contender) -> Iterator[tuple[str, str, Server]]:
    with rig.fresh() as (url, [topic]):
        contender.prepare(url)
        with contender.running(rig, url, rig.kafka.bootstrap) as server:
            yield url, topic, server


def send_one(rig: Rig, contender: Contender, url: str, topic: str) -> float:
    """Returns the milliseconds from its insert until the broker had it."""
    before = rig.kafka.count(topic)
    sql(url, timed_insert(contender, topic).replace(":key", "0"))
    wait_for(lambda: rig.kafka.count(topic) > before)
    *_, record = rig.kafka.read(topic)
    return record.timestamp()[1] - 1000 * float((record.value() or b"")[1:].partition(b",")[0])


def latency(rate: int) -> Callable[[Rig], Results]:
    def trial(rig: Rig, contender: Contender) -> Figures:
        with started(rig, contender) as (url, topic, _):
            send_one(rig, contender, url, topic)
            return measure_latency(rig, contender, url, topic, rate, seconds=12 if rate < 100 else 6)

    def case(rig: Rig) -> Results:
        warm_up_transactions(rig)
        return compare(rig, trial, BOTH_MODES | {"Debezium, tuned": DebeziumRouter(True, linger_ms=0)})

    return case


@cache
def warm_up_transactions(rig: Rig) -> None:
    """A broker's first few thousand take three times as long, until its JVM has compiled that code."""
    with started(rig, EXACTLY_ONCE) as (url, topic, _):
        send_one(rig, EXACTLY_ONCE, url, topic)
        measure_latency(rig, EXACTLY_ONCE, url, topic, 300, seconds=max(3, rig.scaled(45)))


def compare(rig: Rig, trial: Callable[[Rig, Contender], Figures], contenders: dict[str, Contender]) -> Results:
    warm_up(rig, TUNED)
    return rig.alternate({name: partial(trial, rig, each) for name, each in contenders.items()})


def idle(rig: Rig, contender: Contender) -> Figures:
    seconds = rig.scaled(60)
    with started(rig, contender) as (url, topic, server):
        send_one(rig, contender, url, topic)
        before = server.cpu_seconds() + rig.postgres.cpu_seconds()
        time.sleep(seconds)
        used = server.cpu_seconds() + rig.postgres.cpu_seconds() - before
        return {"% of a core": 100 * used / seconds, "first message ms": send_one(rig, contender, url, topic)}


def steady(rig: Rig, contender: Contender) -> Figures:
    """5,000 messages a second, ten a transaction. PostgreSQL's share includes the inserts."""
    step, figures = rig.scaled(60), {}
    with started(rig, contender) as (url, topic, server):
        send_one(rig, contender, url, topic)
        before, count = (server.cpu_seconds(), rig.postgres.cpu_seconds()), 0
        with pgbench(rig, url, timed_insert(contender, topic, 10), "-R", 500, "-T", 5 * step + 1, "-c", 8):
            for minute in range(1, 6):
                time.sleep(step)
                last, count = count, rig.kafka.count(topic)
                figures[f"minute {minute} msg/s"] = (count - last) / step
                figures[f"minute {minute} database MiB"] = (
                    sql(url, "SELECT pg_database_size(current_database())")[0][0] / 2**20
                )
            figures["own µs/msg"] = (server.cpu_seconds() - before[0]) / count * 1e6
            figures["PostgreSQL µs/msg"] = (rig.postgres.cpu_seconds() - before[1]) / count * 1e6
    return figures


def writers(rig: Rig, contender: Contender) -> Figures:
    """32 writers, each transaction an order and its message."""
    with started(rig, contender) as (url, topic, _):
        sql(url, "CREATE TABLE orders (id bigserial PRIMARY KEY, customer integer, total numeric)")
        order = "INSERT INTO orders (customer, total) VALUES (:key, 12.5)"
        with pgbench(
            rig, url, f"BEGIN;\n{order};\n{timed_insert(contender, topic)};\nCOMMIT", "-T", 6, "-c", 32
        ) as run:
            return {"commits/s": commits_a_second(run)}


class _BesideAPullQueue(OutboxRelay):
    def prepare(self, url: str) -> None:
        sql(url, "SELECT relay.create_queue('jobs')")


_WRITING_TO = {
    "bare table": Contender(),
    "outbox, no relay": OutboxRelay(is_running=False),
    "the same, with a pull queue": _BesideAPullQueue(is_running=False),
    **BOTH,
}
CASES: dict[str, Callable[[Rig], Results]] = {
    **{f"latency-{rate}": latency(rate) for rate in (10, 300, 3000)},
    "writers": lambda rig: compare(rig, writers, _WRITING_TO),
    "idle": lambda rig: compare(rig, idle, BOTH),
    "steady": lambda rig: compare(rig, steady, BOTH | {"relay": OutboxRelay({"keep_delivered": "30s"})}),
}
