"""A table is captured both ways under random writes and DDL, while relays and servers are killed, frozen and cut off.
Each compacted topic must end equal to the table, with no change twice and no column that was not captured."""

import argparse
import json
import os
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from random import Random

import psycopg

from runs.chaos import faults
from runs.examples import report, wait_read
from stack import tools
from stack.daemon import Relay
from stack.kafka import Kafka
from stack.postgres import Postgres, sql
from stack.process import exit_on_sigterm, wait_for
from stack.proxy import Proxy

_KEYS = 2000
_SCHEMA = f"""
CREATE TABLE t (junk_0 int, junk_1 int, junk_2 int, id int PRIMARY KEY, n int, renamed_0 text, big text, secret text);
ALTER TABLE t ALTER secret SET DEFAULT 'private', ALTER big SET STORAGE EXTERNAL, ALTER renamed_0 SET DEFAULT 'public';
INSERT INTO t (id, n) SELECT id, 0 FROM generate_series(1, {_KEYS}) id
"""
_WRITES = (
    "INSERT INTO t (id, n) VALUES (%(id)s, 0) ON CONFLICT (id) DO UPDATE SET n = t.n + 1",
    "UPDATE t SET n = n + 1 WHERE id BETWEEN %(id)s AND %(id)s + 20",
    "UPDATE t SET big = repeat(md5(random()::text), 100) WHERE id = %(id)s",
    "UPDATE t SET id = -id WHERE id IN (%(id)s, -%(id)s)",
    "DELETE FROM t WHERE id = %(id)s",
)
_WAYS = ("log", "trigger")


def _write(url: str, random: Random, over: threading.Event) -> None:
    while not over.wait(0.1):
        with suppress(psycopg.OperationalError, psycopg.IntegrityError), psycopg.connect(url, connect_timeout=3) as tx:
            while not over.wait(0.01):
                for _ in range(random.randint(1, 3)):
                    tx.execute(random.choice(_WRITES), {"id": random.randint(1, random.choice((20, _KEYS)))})
                tx.rollback() if random.random() < 0.1 else tx.commit()


def _alter(url: str) -> faults.Fault:
    """Renames a captured column and gives its name to a private one; and drops or adds another."""
    numbers = count()

    def fault(_: Random) -> None:
        n = next(numbers)
        changes = (
            f"ALTER TABLE t RENAME renamed_{n} TO renamed_{n + 1};ALTER TABLE t ADD renamed_{n} text DEFAULT 'private'",
            f"ALTER TABLE t DROP IF EXISTS junk_{n}, ADD added_{n} text DEFAULT 'private'",
        )
        for change in changes:
            wait_for(lambda change=change: _is_done(url, change), "the DDL", timeout=120)  # type: ignore[misc]

    return fault


def _is_done(url: str, statement: str) -> bool:
    try:
        sql(url, statement)
    except psycopg.OperationalError:
        return False
    except psycopg.errors.DuplicateColumn:  # the try before was committed after all
        pass
    return True


def _verdicts(kafka: Kafka, way: str, table: dict[int, object]) -> dict[str, bool]:
    last: dict[int, object] = {}
    versions: dict[int, int] = {}
    total = stale = leaks = 0
    for record in kafka.read(way):
        id, value = int(record.key() or b""), record.value()
        version = int(dict(record.headers() or ())["version"] or b"")
        stale += version <= versions.get(id, 0)
        leaks += b"private" in (value or b"")
        last[id], versions[id], total = value and json.loads(value), version, total + 1
    return {
        f"{way}: the topic equals the table, {len(table):,} rows": {id: row for id, row in last.items() if row}
        == table,
        f"{way}: none of {total:,} changes is repeated or out of order": not stale,
        f"{way}: no other column was sent": not leaks,
    }


def main() -> int:
    parser = argparse.ArgumentParser("scripts/chaos-capture", description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    exit_on_sigterm()
    started, tally, over = time.monotonic(), Counter[str](), threading.Event()
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(wal_level="logical"))
        kafka = stack.enter_context(Kafka(listeners={"PROXIED": "PLAINTEXT"}))
        [broker], url = kafka.brokers, postgres.create_database()
        to_postgres = stack.enter_context(Proxy(postgres.port))
        to_kafka = stack.enter_context(Proxy(broker.ports["PROXIED"], broker.proxy_port))

        def command(*arguments: str) -> None:
            tools.run(sys.executable, "-m", "relay", *arguments, env=os.environ | {"RELAY_DATABASE_URL": url})

        sql(url, _SCHEMA)
        for way in _WAYS:
            kafka.create_topic(way, config={"cleanup.policy": "compact"})
            command("capture", "t", "--queue", way, "--columns", "n,renamed_0,big", "--via", way)
        through = to_postgres.front(url), f"127.0.0.1:{to_kafka.port}"
        relays = [stack.enter_context(Relay(*through, lease=f"{faults.LEASE}s")) for _ in range(2)]
        plans = [
            {"kill relay": faults.kill(relays), "freeze relay": faults.freeze(relays)}
            | {"cut from PostgreSQL": faults.cut([to_postgres]), "kill PostgreSQL": faults.kill([postgres])},
            {"cut from Kafka": faults.cut([to_kafka]), "freeze broker": faults.freeze([broker]), "DDL": _alter(url)},
        ]
        with ThreadPoolExecutor(5) as pool:
            writing = [pool.submit(_write, url, Random(options.seed + n), over) for n in range(3)]
            try:
                command("backfill", "t", "--rows", "100")
                breaking = [
                    pool.submit(faults.inflict, each, Random(options.seed), tally, options.faults, over)
                    for each in plans
                ]
                for each in breaking:
                    each.result()
            finally:
                over.set()
        for each in writing:
            each.result()
        wait_read(url)
        wait_for(lambda: not sql(url, "SELECT 1 FROM relay.outbox LIMIT 1"), "an empty outbox", 120)
        name = f"renamed_{tally['DDL']}"
        table = dict(sql(url, f"SELECT id, jsonb_build_object('n', n, 'renamed_0', {name}, 'big', big) FROM t"))
        checks = {claim: holds for way in _WAYS for claim, holds in _verdicts(kafka, way, table).items()}
        checks["no capture reports a gap"] = sql(url, "SELECT gap FROM relay.captures WHERE gap IS NOT NULL") == []
        checks["no relay crashed"] = not any("Traceback" in relay.log for relay in relays)
    return report(checks, started, tally)


if __name__ == "__main__":
    raise SystemExit(main())
