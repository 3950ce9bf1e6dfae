"""A table moves to a new database under writes, while the relay, the consumer and the broker are killed at random."""

import argparse
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from random import Random

import psycopg

from runs.examples import Receiver, killing, load, read_again, report, wait_read
from stack import tools
from stack.daemon import Relay
from stack.kafka import Kafka
from stack.postgres import Postgres, sql
from stack.process import Program, exit_on_sigterm, wait_for

_FINGERPRINT = "SELECT count(*), md5(string_agg(c::text, '' ORDER BY id)) FROM customers c"


def old_application(url: str, rows: int, random: Random, done: threading.Event) -> int:
    """It knows nothing of the migration."""
    statements = (
        "UPDATE customers SET credit = credit + 0.01 WHERE id = %(id)s",
        "DELETE FROM customers WHERE id = %(id)s",
        "INSERT INTO customers VALUES (%(id)s, 'returned', 0) ON CONFLICT DO NOTHING",
        "UPDATE customers SET id = -id WHERE id = %(id)s AND NOT EXISTS (SELECT FROM customers WHERE id = -%(id)s)",
    )
    writes = 0
    with psycopg.connect(url, autocommit=True) as connection:
        while not done.wait(0.002):
            id = random.randint(1, rows if random.random() < 0.5 else 50)
            writes += connection.execute(random.choice(statements), {"id": id}).rowcount
    return writes


def main() -> int:
    parser = argparse.ArgumentParser("examples/migration/run", description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--via", choices=("trigger", "log"), default="trigger")
    options = parser.parse_args()
    exit_on_sigterm()
    started, example = time.monotonic(), load("migration/customers.py")
    with ExitStack() as stack:
        postgres, kafka = stack.enter_context(Postgres(wal_level="logical")), stack.enter_context(Kafka())
        old, new = postgres.create_database("before"), postgres.create_database("after")
        sql(old, example["SCHEMA"])
        sql(
            old,
            f"INSERT INTO customers SELECT n, 'customer ' || n, n / 100.0 FROM generate_series(1, {options.rows}) n",
        )
        tools.run(
            sys.executable,
            "-m",
            *example["CAPTURE"].split(),
            "--via",
            options.via,
            env=os.environ | {"RELAY_DATABASE_URL": old},
        )
        sql(new, example["NEW_SCHEMA"])
        kafka.create_topic("customers")
        relay = stack.enter_context(Relay(old, kafka.bootstrap, lease="2s"))
        applier = stack.enter_context(Receiver("migration/customers.py", url=new, kafka=kafka))

        def wait_empty(url: str) -> None:
            wait_for(lambda: not sql(url, "SELECT 1 FROM relay.outbox LIMIT 1"), "an empty outbox", 300, 0.2)

        def catch_up() -> None:
            wait_read(old)
            wait_empty(old)
            kafka.wait_consumed("migration", "customers")

        print(f"Backfilling {options.rows:,} rows under writes...", flush=True)
        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(old_application, old, options.rows, Random(options.seed), done)
            try:
                with killing([relay, applier, *kafka.brokers], options.seed) as kills:
                    command = (sys.executable, "-m", "relay", "backfill", "customers")
                    with Program(*command, port=None, RELAY_DATABASE_URL=old) as backfill:
                        wait_for(lambda: sql(old, "SELECT backfilled FROM relay.captures")[0][0], every=0.01)
                        backfill.kill()
                        kills["backfill"] += 1
                        backfill.launch()
                        wait_for(lambda: not backfill.is_running, "the backfill", timeout=600)
                        print(backfill.log.splitlines()[-1], flush=True)
            finally:
                done.set()
        catch_up()
        wait_empty(new)
        [(count, _)] = fingerprint = sql(new, _FINGERPRINT)
        checks = {
            f"the tables are equal: {count:,} rows, after {writing.result():,} writes": fingerprint
            == sql(old, _FINGERPRINT)
        }

        print("Switching traffic, with old events still on their way...", flush=True)
        first, second, third = (options.rows + n for n in (1, 2, 3))
        sql(new, "ALTER TABLE customers ADD CONSTRAINT picky CHECK (name <> 'refused')")
        sql(old, f"INSERT INTO customers VALUES ({first}, 'refused', 0)")
        wait_for(lambda: sql(new, "SELECT 1 FROM relay.outbox"), "an event in the retry queue")
        applier.stop()
        sql(old, f"INSERT INTO customers VALUES ({second}, 'old', 0), ({third}, 'old', 0)")
        sql(old, f"DELETE FROM customers WHERE id = {third}")
        with psycopg.connect(new) as tx:
            for id, row in ((first, None), (second, None), (third, {"name": "new", "credit": 1})):
                example["write"](tx, id, row)
            tx.execute("ALTER TABLE customers DROP CONSTRAINT picky")
        fingerprint = sql(new, _FINGERPRINT)
        applier.start()
        catch_up()
        wait_empty(new)
        checks["late inserts and deletes, from the topic and the retry queue, changed nothing"] = (
            sql(new, _FINGERPRINT) == fingerprint
        )
        read_again(kafka, applier, "migration", "customers")
        checks["reading the topic again from the start changed nothing"] = sql(new, _FINGERPRINT) == fingerprint
    return report(checks, started, kills)


if __name__ == "__main__":
    raise SystemExit(main())
