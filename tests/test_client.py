"""send, send_many and cancel: one suite over every supported library."""

import asyncio
import dataclasses
import enum
import inspect
import json
import os
import sys
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID, uuid4

import asyncpg
import django
import psycopg
import psycopg2
import psycopg2.extras
import pydantic
import pytest
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.operations import Operations
from django.conf import settings
from django.db import connection as django_connection
from django.db import transaction as django_transaction
from django.db.migrations import RunSQL
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine

import relay
from helpers import cli, fill, one, rows, running, states, wait_states, waiting
from manual import snippet
from relay.receivers.running import own_loop
from stack import tools
from stack.postgres import sql

LIBRARIES = [
    *("psycopg", "psycopg async", "psycopg2", "asyncpg", "django"),
    *(f"{kind} {driver}" for kind in ("Connection", "Session") for driver in ("psycopg", "psycopg2")),
    *("AsyncConnection asyncpg", "AsyncSession asyncpg", "AsyncSession psycopg"),
]


def awaited(result):
    async def wait():
        return await result

    return asyncio.run_coroutine_threadsafe(wait(), own_loop()).result() if inspect.isawaitable(result) else result


def engine_for(url, driver, is_async, **options):
    create = create_async_engine if is_async else sqlalchemy.create_engine
    return create(url.replace("postgresql", f"postgresql+{driver}"), poolclass=sqlalchemy.NullPool, **options)


def django_on(url):
    if not settings.configured:
        settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql"}})
        django.setup()
    parts = conninfo_to_dict(url)
    django_connection.close()
    django_connection.settings_dict.update(
        NAME=parts["dbname"], USER=parts["user"], HOST=parts["host"], PORT=parts["port"]
    )
    return django_connection


@contextmanager
def opened(library, url, in_transaction=True):
    """A connection of that library, whose transaction commits when the block ends without an error."""
    kind, _, driver = library.partition(" ")
    with ExitStack() as stack:

        def enter(manager):
            if not hasattr(manager, "__aenter__"):
                return stack.enter_context(manager)
            entered = awaited(manager.__aenter__())
            stack.push(lambda *raised: awaited(manager.__aexit__(*raised)))
            return entered

        if kind == "psycopg":
            connect = psycopg.AsyncConnection.connect if driver else psycopg.connect
            connection = enter(awaited(connect(url, autocommit=not in_transaction, row_factory=dict_row)))
        elif kind == "psycopg2":
            connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
            connection.autocommit = not in_transaction
            stack.callback(connection.close)
            enter(connection)
        elif kind == "asyncpg":
            connection = awaited(asyncpg.connect(url))
            stack.callback(lambda: awaited(connection.close()))
            awaited(connection.set_type_codec("json", encoder=repr, decoder=repr, schema="pg_catalog"))
            if in_transaction:
                enter(connection.transaction())
        elif kind == "django":
            connection = django_on(url)
            stack.callback(connection.close)
            if in_transaction:
                enter(django_transaction.atomic())
        else:
            options = {} if in_transaction else {"isolation_level": "AUTOCOMMIT"}
            engine = engine_for(url, driver, kind.startswith("Async"), **options)
            if kind.endswith("Connection"):
                connection = enter(engine.begin())
            else:
                connection = enter((AsyncSession if kind.startswith("Async") else orm.Session)(engine))
                enter(connection.begin())
        prefix = "a" if "sync" in library else ""

        def bound(name):
            return lambda *given, **named: awaited(getattr(relay, prefix + name)(connection, *given, **named))

        yield SimpleNamespace(**{name: bound(name) for name in ("send", "send_many", "cancel")})


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_library(library, db, url):
    with suppress(ZeroDivisionError), opened(library, url) as client:
        client.send("q", "the first statement of a transaction that rolls back")
        raise ZeroDivisionError
    with opened(library, url, in_transaction=False) as client:
        for call in (
            lambda: client.send("q", 1),
            lambda: client.send_many([relay.Outgoing("q", 1)]),
            lambda: client.cancel(uuid4()),
        ):
            with pytest.raises(relay.TransactionError, match="not in a transaction"):
                call()
    assert waiting(db) == 0

    id, at, odd = uuid4(), datetime(2999, 1, 1, tzinfo=UTC), "'; %s %(x)s :name $1 \\ é"
    messages = [
        {"queue": odd, "payload": {odd: Decimal("1.10")}, "key": odd, "headers": {odd: 1}},
        {"queue": "q", "payload": b"\0\xff", "key": 7, "id": id},
        {"queue": "q", "key": id, "tombstone": True},
        {"queue": "q", "payload": None, "deliver_at": at},
        {"queue": "q", "payload": "text", "key": "later", "delay": timedelta(hours=1)},
        {"queue": "q", "payload": 1, "key": b"\0\xff", "headers": {"h": b"\0\xff"}, "deliver_at": at},
    ]
    with opened(library, url) as client:
        ids = [client.send(**message) for message in messages] + client.send_many(iter(messages))
        assert waiting(db) == 0
    columns = "id, queue, payload::text, payload_bytes, key, tombstone, headers, deliver_at > now() + '59 min'"
    stored = rows(db, f"SELECT {columns} FROM relay.outbox ORDER BY seq")
    assert ([row[0] for row in stored], ids[1]) == (ids, id)
    assert [row[1:] for row in stored] == 2 * [
        (odd, """{"'; %s %(x)s :name $1 \\\\ é":1.10}""", None, odd, False, {odd: 1}, None),
        ("q", None, b"\0\xff", "7", False, None, None),
        ("q", None, None, str(id), True, None, None),
        ("q", "null", None, None, False, None, True),
        ("q", '"text"', None, "later", False, None, True),
        ("q", "1", None, "bytes:00ff", False, {"h": {"base64": "AP8="}}, True),
    ]
    with opened(library, url) as client:
        assert [client.cancel(ids[3]), client.cancel(id=id), client.cancel(queue="q", key="later")] == [1, 0, 2]
        assert [client.cancel(queue="q", key=key) for key in ("bytes:00ff", b"\0\xff")] == [0, 2]
    assert waiting(db) == 7


class Colour(enum.Enum):
    RED = "red"


class Model(pydantic.BaseModel):
    amount: Decimal
    ratio: float = 0.5


@dataclasses.dataclass
class Order:
    at: datetime
    id: UUID
    rest: tuple


def test_payload_types(connect):
    tx = connect()
    rest = (
        Decimal("12345678901234567890.123456789"),
        date(2027, 1, 2),
        Colour.RED,
        Model(amount=Decimal("1.10")),
        2**70,
    )
    relay.send(tx, "q", Order(datetime(2027, 1, 2, 3, tzinfo=UTC), UUID(int=1), rest))
    assert one(tx, "SELECT payload::text FROM relay.outbox") == (
        '{"at":"2027-01-02T03:00:00+00:00","id":"00000000-0000-0000-0000-000000000001","rest":'
        '[12345678901234567890.123456789,"2027-01-02","red",{"amount":"1.10","ratio":0.5},1180591620717411303424]}'
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"payload": [float("nan")]}, "NaN"),
        ({"payload": Decimal("NaN")}, "NaN"),
        ({"payload": Model(amount=1, ratio=float("inf"))}, "Infinity"),
        ({"payload": {"a": b"bytes"}}, "bytes has no JSON form"),
        ({"payload": {1, 2}}, "set has no JSON form"),
        ({"payload": 1, "deliver_at": datetime(2999, 1, 1)}, "naive"),
        ({"payload": 1, "deliver_at": datetime.now(UTC), "delay": 1}, "not both"),
        ({"payload": 1, "key": 1.5}, "not a float"),
        ({"payload": 1, "id": "nope"}, "must be a UUID"),
        ({"payload": 1, "tombstone": True}, "has no payload"),
        ({}, "give a payload"),
    ],
)
def test_a_bad_message_is_refused_and_leaves_the_transaction_as_it_was(connect, arguments, cause):
    tx = connect()
    with pytest.raises(relay.MessageError, match=cause):
        relay.send_many(tx, [relay.Outgoing("q", 1), relay.Outgoing("q", **arguments)])
    assert waiting(tx) == 0


@pytest.mark.parametrize(
    ("payloads", "keys"), [([b""], [""]), ([b"-", "-", b"", -1], ["-", None, "", "a\x1eb"]), (["\x1e\n"], ["\n"])]
)
def test_send_many_takes_values_that_look_like_its_separators(connect, payloads, keys):
    tx = connect()
    with tx.transaction():
        relay.send_many(tx, map(relay.Outgoing, "qqqq", payloads, keys, strict=False))
        stored = rows(tx, "SELECT coalesce(payload_bytes, json_send(payload)), key FROM relay.outbox ORDER BY seq")
    values = [each if isinstance(each, bytes) else json.dumps(each).encode() for each in payloads]
    assert stored == list(zip(values, keys, strict=True))


def test_send_many_keeps_its_order_across_statements(connect):
    tx = connect()
    relay.send_many(tx, (relay.Outgoing("q", [n, "x" * 5000]) for n in range(2500)))
    assert rows(tx, "SELECT (payload ->> 0)::int FROM relay.outbox ORDER BY seq") == [(n,) for n in range(2500)]


def test_the_wrong_kind_of_connection(connect, url):
    with pytest.raises(TypeError, match="not a pool, an engine or a cursor"):
        relay.send(engine_for(url, "psycopg", False), "q", 1)
    with pytest.raises(TypeError, match="is not asynchronous"):
        asyncio.run(relay.asend(connect(), "q", 1))


class Base(orm.DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    number: orm.Mapped[int] = orm.mapped_column(primary_key=True)


def test_a_session_is_flushed_before_the_send(db, url):
    db.execute("CREATE TABLE effects (number int)")
    with orm.Session(engine_for(url, "psycopg", False), autoflush=False) as session:
        session.add(Effect(number=1))
        relay.send(session, "q", 1)
        assert not session.new


@pytest.mark.parametrize("framework", ["Engine", "sessionmaker", "async_sessionmaker", "django"])
def test_a_handler_gets_its_frameworks_transaction(framework, db, url):
    db.execute(
        "CREATE TABLE effects (number int); SELECT relay.create_queue('q', retry_initial => '1 hour', retry_max => '1 hour')"
    )
    database = {
        "Engine": lambda: engine_for(url, "psycopg2", False),
        "sessionmaker": lambda: orm.sessionmaker(engine_for(url, "psycopg", False)),
        "async_sessionmaker": lambda: async_sessionmaker(engine_for(url, "asyncpg", True)),
        "django": lambda: django_on(url),
    }[framework]()

    def handle(tx, message):
        if framework == "django":
            django_connection.cursor().execute("INSERT INTO effects VALUES (%s)", [message.payload])
        else:
            tx.add(Effect(number=message.payload))
            tx.commit()  # out of habit: it must not commit the ack, or the write, by itself
        relay.send(tx, "out", 1 / (message.payload - 20))

    async def ahandle(tx, message):
        tx.add(Effect(number=message.payload))
        await relay.asend(tx, "out", 1 / (message.payload - 20))

    worker = relay.Worker(database, concurrency=2)
    right, wrong = (ahandle, handle) if framework.startswith("async") else (handle, ahandle)
    with pytest.raises(TypeError, match="handler needs"):
        worker.handler("q")(wrong)
    worker.handler("q")(right)
    fill(db, "q", 40, keys=0)
    with running(worker):
        wait_states(db, delivered=39, retrying=1, ready=39)
    assert rows(db, "SELECT * FROM effects ORDER BY 1") == [(n,) for n in range(40) if n != 20]
    assert states(db)["ready"] == 39


def test_importing_relay_loads_no_driver_and_no_framework():
    loaded = tools.run(sys.executable, "-c", "import relay, sys; print(*{name.split('.')[0] for name in sys.modules})")
    heavy = {"confluent_kafka", "psycopg", "sqlalchemy", "django", "asyncpg", "pydantic", "opentelemetry", "asyncio"}
    assert heavy & set(loaded.split()) == set()


def test_the_printed_schema_goes_through_djangos_migrations(new_database):
    url = new_database(migrated=False)
    with (connection := django_on(url)).schema_editor() as editor:
        RunSQL([cli("migrate", "--sql")]).database_forwards("app", editor, None, None)
    connection.close()
    assert sql(url, "SELECT relay.send('q', '1') IS NOT NULL") == [(True,)]


@pytest.mark.parametrize("driver", ["psycopg2", "psycopg", "asyncpg"])
def test_the_manuals_alembic_revision(driver, new_database, tmp_path):
    url = new_database(migrated=False)
    (tmp_path / "relay.sql").write_text(cli("migrate", "--sql"))
    revision = {"__file__": tmp_path / "revision.py"}
    exec(snippet("python.md", "from alembic import op"), revision)

    def upgrade(connection):
        with Operations.context(MigrationContext.configure(connection)):
            revision["upgrade"]()

    async def upgrade_async():
        async with engine_for(url, driver, True).begin() as connection:
            await connection.run_sync(upgrade)

    if driver == "asyncpg":
        awaited(upgrade_async())
    else:
        with engine_for(url, driver, False).begin() as connection:
            upgrade(connection)
    assert sql(url, "SELECT relay.send('q', '1') IS NOT NULL") == [(True,)]


def test_the_manuals_session_sends_the_id_that_the_database_gave(db, url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url)
    db.execute("CREATE TABLE orders (id serial, total numeric)")
    exec(snippet("python.md", "session.flush()"), {"os": os, "relay": relay})
    assert rows(db, "SELECT key, payload FROM relay.messages") == [("1", {"order": 1})]
