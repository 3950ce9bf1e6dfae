"""The receivers that are compared, each run as `python -m runs.bench.peers NAME URL ARGUMENT...`.

A job queue's handler either does nothing or inserts a row. Each loads its own backlog first, and prints the seconds
that it then took to finish it.
"""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psycopg

import relay

WRITE = "INSERT INTO effects VALUES (%s)"


def _until_done(receiver: Any, url: str, unfinished: str) -> float:
    with ThreadPoolExecutor(1) as thread, psycopg.connect(url, autocommit=True) as connection:
        started, running = time.monotonic(), thread.submit(receiver.run)
        while connection.execute(unfinished).fetchone() and not running.done():
            time.sleep(0.05)
        seconds = time.monotonic() - started
        receiver.stop()
        running.result()
    return seconds


def _database(url: str, library: str) -> Any:
    if library == "SQLAlchemy":
        from sqlalchemy import create_engine

        return create_engine(url.replace("postgresql://", "postgresql+psycopg://"), pool_size=8)
    if library == "Django":
        from django.conf import settings
        from django.db import connection

        options = psycopg.conninfo.conninfo_to_dict(url)
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
        settings.configure(DATABASES={"default": database})
        return connection
    return url


def worker(url: str, count: str, work: str, batch: str = "1", library: str = "") -> float:
    with psycopg.connect(url) as connection:
        connection.execute("SELECT relay.create_queue('jobs')")
        relay.send_many(connection, (relay.Outgoing("jobs", n) for n in range(int(count))))
    receiver = relay.Worker(_database(url, library))
    executes = {"SQLAlchemy": lambda tx: tx.connection().exec_driver_sql, "Django": lambda tx: tx.cursor().execute}
    execute_of: Any = executes.get(library, lambda tx: tx.execute)

    def handle(tx: Any, message: relay.Message) -> None:
        if work == "write":
            execute_of(tx)(WRITE, (message.payload,))

    async def handle_async(tx: Any, message: relay.Message) -> None:
        if work == "write":
            await tx.execute(WRITE, [message.payload])

    receiver.handler("jobs", batch=int(batch))(handle_async if library == "async" else handle)
    return _until_done(receiver, url, "SELECT 1 FROM relay.outbox ORDER BY queue DESC, stage DESC, seq DESC LIMIT 1")


def pgqueuer(url: str, count: str, work: str) -> float:
    import asyncpg
    import uvloop
    from pgqueuer import AsyncpgDriver, Queries, QueueManager
    from pgqueuer.types import QueueExecutionMode

    async def run() -> float:
        queries = Queries(AsyncpgDriver(await asyncpg.connect(url)))
        await queries.install()
        await queries.enqueue(["jobs"] * int(count), [b"%d" % n for n in range(int(count))], [0] * int(count))
        manager, pool = QueueManager(queries), await asyncpg.create_pool(url, min_size=8, max_size=8)

        async def handle(job: Any) -> None:
            if work == "write":
                await pool.execute("INSERT INTO effects VALUES ($1)", int(job.payload))

        manager.entrypoint("jobs")(handle)
        started = time.monotonic()
        await manager.run(batch_size=200, mode=QueueExecutionMode.drain)
        return time.monotonic() - started

    return float(uvloop.run(run()))


def procrastinate(url: str, count: str, work: str) -> float:
    from procrastinate import App, PsycopgConnector

    app = App(connector=PsycopgConnector(conninfo=url, min_size=8, max_size=16))

    async def handle(n: int) -> None:
        if work == "write":
            await app.connector.execute_query_async("INSERT INTO effects VALUES (%(n)s)", n=n)

    async def run() -> float:
        async with app.open_async():
            await app.schema_manager.apply_schema_async()
            await app.task(name="jobs")(handle).batch_defer_async(*({"n": n} for n in range(int(count))))
            started = time.monotonic()
            await app.run_worker_async(concurrency=8, wait=False)
            return time.monotonic() - started

    return asyncio.run(run())


def inbox(url: str, count: str, bootstrap: str, topic: str, concurrency: str = "8", batch: str = "1") -> float:
    receiver = relay.Inbox(url, {"bootstrap.servers": bootstrap}, topic, int(concurrency))
    receiver.handler(topic, batch=int(batch))(lambda tx, message: tx.execute(WRITE, [message.payload["n"]]))
    return _until_done(receiver, url, f"SELECT 1 WHERE (SELECT count(*) FROM effects) < {count}")


def usual_loop(url: str, count: str, bootstrap: str, topic: str) -> float:
    """One transaction and one offset commit for each message."""
    import json

    from confluent_kafka import Consumer

    settings = {"bootstrap.servers": bootstrap, "group.id": topic, "auto.offset.reset": "earliest"}
    consumer, started = Consumer(settings | {"enable.auto.commit": "false"}), time.monotonic()
    consumer.subscribe([topic])
    with psycopg.connect(url) as connection:
        connection.execute("CREATE TABLE processed (id bytea PRIMARY KEY)")
        for _ in range(int(count)):
            record: Any = consumer.poll()
            remember = "INSERT INTO processed VALUES (%s) ON CONFLICT DO NOTHING"
            if connection.execute(remember, [dict(record.headers())["id"]]).rowcount:
                connection.execute(WRITE, [json.loads(record.value())["n"]])
            connection.commit()
            consumer.commit(message=record, asynchronous=False)
    return time.monotonic() - started


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
