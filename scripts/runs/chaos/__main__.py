"""Runs writers and three relays against three brokers and PostgreSQL, breaks them all, and checks what arrived."""

import argparse
import json
import logging
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from random import Random
from threading import Event

from runs.chaos import faults, readers
from runs.chaos.checker import Report, Write, check
from runs.chaos.writers import COMPACTED, EXACTLY_ONCE, PLAIN, QUEUES, Writer
from stack.daemon import Relay
from stack.kafka import Kafka
from stack.late_proxy import Hold, LateProxy
from stack.postgres import Postgres, sql
from stack.process import exit_on_sigterm, wait_for
from stack.proxy import Proxy

_WRITERS = 8
_SECONDS_A_FAULT = 1.6
_COMPACTED_BUT_WHOLE = {"cleanup.policy": "compact", "min.compaction.lag.ms": str(86_400_000)}


def main() -> int:
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="fixes the writes and the faults, though not their timing")
    parser.add_argument("--messages", type=int, default=3_700_000, help="to attempt; about a sixth are rolled back")
    parser.add_argument("--faults", type=int, default=520)
    options = parser.parse_args()
    exit_on_sigterm()
    logging.getLogger("psycopg").setLevel(logging.ERROR)  # it warns of each rollback that a fault cuts short
    writes: dict[str, Write] = {}
    tally: Counter[str] = Counter()
    holds: list[Hold] = []
    started = time.monotonic()

    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres())
        kafka = stack.enter_context(Kafka(3, listeners={"PROXIED": "PLAINTEXT"}))
        url = postgres.create_database()
        kafka.create_topics([PLAIN, EXACTLY_ONCE], 6)
        kafka.create_topic(COMPACTED, 6, config=_COMPACTED_BUT_WHOLE)
        to_kafka = [stack.enter_context(LateProxy(b.ports["PROXIED"], b.proxy_port)) for b in kafka.brokers]
        to_postgres = [stack.enter_context(Proxy(postgres.port)) for _ in range(3)]
        bootstrap = ",".join(f"127.0.0.1:{proxy.port}" for proxy in to_kafka)
        route = {"queue": "*", "retry": {"initial": "100ms", "max": "1s"}}
        routes = (route | {"queue": EXACTLY_ONCE, "delivery": "exactly-once"}, route)
        relays = [
            stack.enter_context(Relay(proxy.front(url), bootstrap, *routes, lease=f"{faults.LEASE}s"))
            for proxy in to_postgres
        ]

        began, rate = time.monotonic(), options.messages / (options.faults * _SECONDS_A_FAULT)

        def may_write() -> bool | None:
            """Paces the writers, who go on until both the messages and the faults have run out."""
            if over.is_set():
                return None
            if all(run.done() for run in nemeses):
                return True if len(writes) < options.messages else None
            return bool(len(writes) < rate * (time.monotonic() - began))

        threads, over = stack.enter_context(ThreadPoolExecutor(_WRITERS + 4)), Event()
        stack.callback(over.set)  # after an error or Ctrl-C, no fault may restart a server that has been closed
        nemeses = [
            threads.submit(faults.inflict, kinds, Random(f"{options.seed} faults {n}"), tally, options.faults, over)
            for n, kinds in enumerate(faults.plan(url, postgres, kafka, relays, to_postgres, to_kafka, holds))
        ]
        writers = [Writer(url, Random(f"{options.seed} writer {n}"), writes) for n in range(_WRITERS)]
        for run in as_completed([*nemeses, *[threads.submit(writer.run, may_write) for writer in writers]]):
            run.result()

        kafka.wait_ready()
        for topic in QUEUES:
            faults.raise_size_limit(kafka, topic)
        crashed = [relay.log[-2000:] for relay in relays if "Traceback" in relay.log or not relay.is_running]
        if crashed:
            raise SystemExit(f"A relay crashed:\n{crashed[0]}")
        wait_for(lambda: sql(url, "SELECT count(*) FROM relay.outbox") == [(0,)], "the outbox to drain", 300, 0.5)
        for hold in holds:
            wait_for(lambda hold=hold: hold.is_delivered.is_set() or not hold.is_caught.is_set())  # type: ignore[misc]
        report = check(writes, readers.read_committed(kafka), (EXACTLY_ONCE, COMPACTED), (COMPACTED,))
        by_java = check(writes, readers.read_as_java_does(kafka), compacted=(COMPACTED,))
        splits = sum(relay.log.count("publish.batch_split") for relay in relays)

    summary = {"seed": options.seed, "seconds": round(time.monotonic() - started), "faults": tally.total()}
    summary |= {
        "by_kind": tally,
        "writes": Counter(write.outcome for write in writes.values()),
        "split_batches": splits,
    }
    summary["delivered_late"] = Counter(hold.kind.name for hold in holds if hold.is_delivered.is_set())
    print(json.dumps(summary | _counts(report) | {"java_default_consumer": _counts(by_java)}, indent=2))
    return 0 if report.is_clean and by_java.is_clean else 1


def _counts(report: Report) -> dict[str, int]:
    return {name: len(value) if isinstance(value, list) else value for name, value in vars(report).items()}


if __name__ == "__main__":
    raise SystemExit(main())
