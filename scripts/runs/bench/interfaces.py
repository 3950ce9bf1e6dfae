"""What a call costs through each database library, and how long each command takes."""

import asyncio
import inspect
import json
import os
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import asyncpg
import django
import psycopg
import psycopg2
import sqlalchemy
from django.conf import settings
from django.db import connection as django_connection
from django.db import transaction
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import relay
from runs.bench.rig import RELAY, Figures, Results, Rig, load
from stack.postgres import sql
from stack.process import Program

_PAYLOAD = {"order": 123456, "customer": "someone@example.com", "total": 12.5, "note": "x" * 150}
_INSERT = "INSERT INTO relay.outbox (queue, key, payload) VALUES ('q', {}, {})"


@asynccontextmanager
async def _open(library: str, url: str) -> AsyncIterator[tuple[Any, Callable[[str, str], Any]]]:
    """A connection in a transaction, and the INSERT that a user of that library would write by hand."""
    plain, clause = _INSERT.format("%s", "%s"), sqlalchemy.text(_INSERT.format(":key", ":payload"))
    connection: Any
    match library:
        case "psycopg" | "psycopg2":
            with (psycopg if library == "psycopg" else psycopg2).connect(url) as connection:
                yield connection, lambda *values: connection.cursor().execute(plain, values)
        case "psycopg async":
            async with await psycopg.AsyncConnection.connect(url) as connection:
                yield connection, lambda *values: connection.execute(plain, values)
        case "asyncpg":
            async with (connection := await asyncpg.connect(url)).transaction():
                yield connection, lambda *values: connection.execute(_INSERT.format("$1", "$2"), *values)
        case "Session":
            with Session(sqlalchemy.create_engine(url.replace(":", "+psycopg2:", 1))) as connection:
                yield connection, lambda key, payload: connection.execute(clause, {"key": key, "payload": payload})
        case "AsyncSession":
            async with AsyncSession(create_async_engine(url.replace(":", "+asyncpg:", 1))) as connection:
                yield connection, lambda key, payload: connection.execute(clause, {"key": key, "payload": payload})
        case _:
            with transaction.atomic():
                yield django_connection, lambda *values: django_connection.cursor().execute(plain, values)


async def _time_calls(library: str, url: str) -> Figures:
    async def each(calls: int, messages: int, call: Callable[[], Any]) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            if inspect.iscoroutine(result := call()):
                await result
        return (time.perf_counter() - started) / calls / messages * 1e6

    send, send_many = (relay.asend, relay.asend_many) if "sync" in library else (relay.send, relay.send_many)
    async with _open(library, url) as (connection, by_hand):
        figures = {"INSERT µs": 0.0, "send µs": 0.0}
        for _ in range(10):
            figures["INSERT µs"] += await each(100, 10, lambda: by_hand("key", json.dumps(_PAYLOAD)))
            figures["send µs"] += await each(100, 10, lambda: send(connection, "q", _PAYLOAD, key="key"))
        for size in (1000, 10_000):
            messages = [relay.Outgoing("q", _PAYLOAD, "key")] * size
            figures[f"send_many of {size:,}, µs each"] = await each(1, size, partial(send_many, connection, messages))
    return figures


def libraries(rig: Rig) -> Results:
    with rig.fresh(0) as (url, _):
        parts = conninfo_to_dict(url)
        database = {"NAME": parts["dbname"], "USER": parts["user"], "HOST": parts["host"], "PORT": parts["port"]}
        settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **database}})
        os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"  # one loop times them all, and nothing else runs on it
        django.setup()

        def trial(library: str) -> Figures:
            return asyncio.run(_time_calls(library, url))

        names = ("psycopg", "psycopg async", "psycopg2", "asyncpg", "Session", "AsyncSession", "Django")
        return rig.alternate({name: partial(trial, name) for name in names})


def time_command(url: str, *arguments: str) -> float:
    started = time.monotonic()
    with Program(sys.executable, "-m", "relay", *arguments, port=None, RELAY_DATABASE_URL=url) as program:
        if program.process and (program.process.wait() > 1 or "Traceback" in program.log):
            raise RuntimeError(program.log)
    return time.monotonic() - started


def commands(rig: Rig) -> Results:
    """Seconds for each command, with this many messages waiting and as many in history."""

    def trial(count: int) -> Figures:
        with rig.fresh() as (url, topics):
            load(url, RELAY, topics, count)
            with RELAY.running(rig, url, rig.kafka.bootstrap):
                while sql(url, "SELECT 1 FROM relay.outbox LIMIT 1"):
                    time.sleep(0.1)
            [(oldest,)] = sql(url, "SELECT id::text FROM relay.archived LIMIT 1")
            everything = ("--queue", topics[0], "--yes")
            steps = {
                "replay": ("replay", *everything),
                "status": ("status",),
                "list": ("list",),
                "show": ("show", oldest),
                "purge a key": ("purge", "--key", "key-7", "--yes"),
                "discard": ("discard", *everything),
                "retry": ("retry", *everything),
                "move": ("move", "--to", "other", *everything),
            }
            return {name: time_command(url, *arguments) for name, arguments in steps.items()}

    return rig.alternate({f"{count:,}": partial(trial, rig.scaled(count)) for count in (20_000, 200_000)})


CASES: dict[str, Callable[[Rig], Results]] = {"libraries": libraries, "commands": commands}
