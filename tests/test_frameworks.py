"""Handlers on SQLAlchemy and Django, and the pytest fixture."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import DataError
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

import relay
from helpers import cli, fill, one, rows, running, send, states, wait_states
from relay import testing
from stack.process import Program, wait_for


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    number: Mapped[int] = mapped_column(primary_key=True)


@pytest.fixture(autouse=True)
def schema(db):
    db.execute("CREATE TABLE effects (number int PRIMARY KEY)")
    db.execute("SELECT relay.create_queue('q', '1 s', '10 ms', '50 ms', max_attempts => 1)")


def address(url, driver="psycopg"):
    return url.replace("postgresql://", f"postgresql+{driver}://")


def effects(db):
    return [number for (number,) in rows(db, "SELECT number FROM effects ORDER BY 1")]


@pytest.mark.parametrize("bound", ["by bind", "by both", "by binds", "later"])
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_a_write_commits_with_the_ack_however_the_session_is_bound(driver, bound, db, url):
    is_async = driver == "asyncpg"
    engine = (create_async_engine if is_async else create_engine)(address(url, driver))
    options = {"bind": engine} if bound in ("by bind", "by both") else {}
    options |= {"binds": {Base: engine}} if bound in ("by both", "by binds") else {}
    sessions = (async_sessionmaker if is_async else sessionmaker)(**options)
    worker, committed = relay.Worker(sessions), []

    def prepare(session, message):
        session.add(Effect(number=message.payload))
        event.listen(session, "after_commit", lambda _: committed.append(message.payload))

    def handle(session, message):
        prepare(session, message)
        session.commit()
        assert message.payload % 2

    async def handle_async(session, message):
        prepare(session.sync_session, message)
        await session.commit()
        assert message.payload % 2

    worker.handler("q")(handle_async if is_async else handle)
    if bound == "later":
        with pytest.raises(relay.ConfigError, match="configure"):
            worker.run()
        sessions.configure(bind=engine)
    fill(db, "q", 6)
    with running(worker):
        wait_states(db, delivered=3, dead=3)
    assert effects(db) == sorted(committed) == [1, 3, 5]


def test_what_a_listener_adds_during_the_flush_is_written_too(db, url):
    sessions = sessionmaker(create_engine(address(url)).execution_options(logging_token="of the application"))
    audits = [Effect(number=2)]
    event.listen(sessions, "after_flush_postexec", lambda session, _: audits and session.add(audits.pop()))
    worker = relay.Worker(sessions)
    worker.handler("q")(lambda session, message: session.add(Effect(number=1)))
    send(db, "q")
    testing.drain(worker)
    assert effects(db) == [1, 2]


@pytest.mark.parametrize("way", ["on the connection", "after a rollback"])
def test_a_handler_cannot_commit_without_the_ack(way, db, url):
    worker = relay.Worker(create_engine(address(url)))

    @worker.handler("q")
    def handle(session, message):
        if way == "on the connection":
            session.execute(text("INSERT INTO effects VALUES (1)"))
            session.connection().commit()
        with suppress(DataError), session.begin():
            session.execute(text("SELECT 1 / 0"))
        with session.begin():
            session.add(Effect(number=1))

    send(db, "q")
    with pytest.raises(relay.TransactionError):
        testing.drain(worker)
    assert (states(db), effects(db)) == ({"dead": 1}, [])


def test_handlers_that_time_out_do_not_use_up_the_pool(db, url):
    worker = relay.Worker(create_engine(address(url), pool_size=2, max_overflow=0), concurrency=2)
    released = threading.Event()
    worker.handler("q", timeout=1)(lambda session, message: message.payload < 2 and released.wait(100))
    fill(db, "q", 6)
    with running(worker):
        wait_states(db, dead=2, delivered=4)
    released.set()


def test_a_write_to_a_second_engine_is_refused(db, url):
    worker = relay.Worker(sessionmaker(create_engine(address(url)), binds={Base: create_engine(address(url))}))
    worker.handler("q")(lambda session, message: session.add(Effect(number=1)))
    send(db, "q")
    with pytest.raises(relay.ConfigError, match="second engine"):
        testing.drain(worker)
    assert (states(db), effects(db)) == ({"dead": 1}, [])


def test_handlers_that_use_up_the_pool_do_not_starve_their_renewals(db, url, stack):
    calls = []

    def handle(message, engine):
        calls.append(message.payload)
        with engine.connect():
            time.sleep(2.5)

    fill(db, "q", 2)
    for _ in range(2):
        engine = create_engine(address(url), pool_size=2, max_overflow=0)
        worker = relay.Worker(engine, concurrency=2)
        worker.handler("q", transactional=False)(lambda message, engine=engine: handle(message, engine))
        stack.enter_context(running(worker))
        wait_for(lambda: len(calls) == 2)
    wait_states(db, delivered=2)
    assert sorted(calls) == [0, 1]


def test_an_async_engine_serves_arun_and_then_drain(db, url):
    worker = relay.Worker(create_async_engine(address(url, "asyncpg")))

    @worker.handler("q")
    async def handle(session, message):
        await session.execute(text("SELECT 1"))
        worker.stop()

    send(db, "q")
    asyncio.run(worker.arun())
    send(db, "q")
    assert testing.drain(worker) == 1


SETTINGS = """
import os, psycopg
options = psycopg.conninfo.conninfo_to_dict(os.environ["URL"])
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}}
DATABASES["default"]["AUTOCOMMIT"] = "NO_AUTOCOMMIT" not in os.environ
options |= {"pool": True} if "POOL" in os.environ else {}
INSTALLED_APPS = ["django.contrib.contenttypes"]
"""
JOBS = """
import os, relay
from django.contrib.contenttypes.models import ContentType  # which needs Django to have been set up
from django.db import connection, transaction
worker = relay.Worker(connection)
@worker.handler("q", batch=int(os.environ.get("BATCH", 1)))
def handle(tx, message):
    def hook():
        assert message.payload != 50
        connection.cursor().execute("INSERT INTO effects VALUES (%s)", [message.payload])
    transaction.on_commit(hook)
    relay.send(tx, "out", message.payload)
"""
USERS_TESTS = """
import pytest, relay
{setup}
@pytest.mark.parametrize("again", range(2))
{mark}
def test_it(outbox, again):
    assert "{transaction}".count("atomic") == outbox.conn.cursor().execute("SELECT (current_database() ~ '^test_')::int").fetchone()[0]
    outbox.create_queue("q")
    assert outbox.sent() == []
    with {transaction}:
        relay.send(outbox.conn, "q", 1)
    outbox.assert_sent("q", 1)
    assert outbox.drain(worker) == 1
    outbox.assert_sent("out", 1)
    outbox.assert_not_sent("out", 2)
"""


@pytest.fixture
def project(url, tmp_path):
    (tmp_path / "settings.py").write_text(SETTINGS)
    (tmp_path / "jobs.py").write_text(JOBS)
    return {"URL": url, "PYTHONPATH": f"{tmp_path}:{':'.join(sys.path)}", "DJANGO_SETTINGS_MODULE": "settings"}


@pytest.mark.parametrize("batch", ["1", "200"])
def test_a_django_hook_that_raises_costs_no_other_its_own(batch, db, project):
    fill(db, "q", 100, keys=0)
    with Program(sys.executable, "-m", "relay", "worker", "jobs:worker", BATCH=batch, **project) as program:
        wait_for(lambda: len(effects(db)) == 99)
        assert program.stop() == 0
        assert (program.log.count("hook.failed"), "lease.lost" in program.log) == (1, False)
    assert states(db) == {"delivered": 100, "ready": 100}


def test_django_with_a_pool_smaller_than_the_concurrency(db, project):
    fill(db, "q", 40, keys=0)
    with Program(sys.executable, "-m", "relay", "worker", "jobs:worker", POOL="1", **project):
        wait_for(lambda: len(effects(db)) == 40, timeout=25)  # under the pool's own timeout


def test_django_without_autocommit_is_refused(project):
    assert "AUTOCOMMIT off" in cli("worker", "jobs:worker", code=2, NO_AUTOCOMMIT="1", **project)


def test_a_django_worker_whose_idle_connections_were_ended_loses_no_attempt(db, project):
    others = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with Program(sys.executable, "-m", "relay", "worker", "jobs:worker", **project):
        for start in (0, 20):
            fill(db, "q", 20, start=start)
            wait_for(lambda start=start: len(effects(db)) == start + 20)
            assert one(db, others)
    assert rows(db, "SELECT DISTINCT attempts FROM relay.messages WHERE queue = 'q'") == [(1,)]


@pytest.mark.parametrize("kind", ["a URL", "django_db", "django_db(transaction=True)", "unmarked"])
def test_the_fixture_gives_each_test_a_clean_outbox(kind, new_database, project, tmp_path):
    if kind == "a URL":
        project = {
            "PYTHONPATH": project["PYTHONPATH"],
            "RELAY_TEST_DATABASE_URL": (url := new_database(migrated=False)),
        }
        setup = f"worker = relay.Worker({url!r})\nworker.handler('q')(lambda tx, m: relay.send(tx, 'out', m.payload))"
        parts = {"setup": setup, "mark": "", "transaction": "outbox.conn.transaction()"}
    else:
        setup = "from django.db.transaction import atomic\nfrom jobs import worker"
        parts = {"setup": setup, "mark": f"@pytest.mark.{kind}" * (kind != "unmarked"), "transaction": "atomic()"}
    (tmp_path / "test_users.py").write_text(USERS_TESTS.format(**parts))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, env=os.environ | project, capture_output=True, text=True
    )
    assert "2 passed" in done.stdout, done.stdout + done.stderr
