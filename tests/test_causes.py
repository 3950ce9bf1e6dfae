"""Nothing stops in silence, and nothing is taken for an outage that is not one."""

import json
import time
from contextlib import closing

import asyncpg
import psycopg
import psycopg2
import pytest
import sqlalchemy

from helpers import (
    QUICK,
    assert_complete,
    cli,
    fill,
    get,
    join,
    kafka_proxy,
    one,
    payloads,
    problems,
    rows,
    send,
    states,
    wait_drained,
    wait_states,
)
from relay.config.model import Database
from relay.delivery.late_commits import LateCommits
from relay.errors import SchemaError, SecretError
from relay.store.errors import classify
from relay.store.reading import VALUE, Position, fetch
from relay.store.session import Session
from stack import tools
from stack.kafka import Kafka
from stack.postgres import sql
from stack.process import free_port, wait_for
from stack.proxy import Proxy


@pytest.fixture
def port():
    return free_port()


def wait_readyz(port, code, text):
    def answered():
        status, body = get(port, "/readyz")
        return status == code and text in body

    wait_for(answered, f"{code} and {text!r} on /readyz")


def wrapped(error):
    outer = RuntimeError("from a framework")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (psycopg.OperationalError("connection refused"), "database_unreachable"),
        (wrapped(psycopg2.InterfaceError("connection already closed")), "database_unreachable"),
        (wrapped(asyncpg.AdminShutdownError()), "database_unreachable"),
        (ConnectionRefusedError(), "database_unreachable"),
        (sqlalchemy.exc.TimeoutError(), "database_unreachable"),
        (SecretError(), "database_unreachable"),
        (psycopg.errors.ReadOnlySqlTransaction(), "database_unreachable"),
        (psycopg.errors.LockNotAvailable(), "database_busy"),
        (psycopg.errors.DiskFull(), "database_busy"),
        (psycopg.errors.UniqueViolation(), "database_error"),
        (psycopg.errors.ProgramLimitExceeded(), "database_error"),  # though its class is OperationalError
        (psycopg.errors.DataCorrupted(), "database_error"),
        (AttributeError(), "database_error"),
        (SchemaError(), "schema"),
    ],
)
def test_only_listed_errors_are_transient(error, kind):
    assert classify(error) == kind


def test_an_error_that_is_no_outage_is_reported_as_what_it_is(db, url, kafka, topic, start_relay, port):
    db.execute("ALTER TABLE relay.receipts ADD CONSTRAINT broken CHECK (count < 0)")
    send(db, topic, 0)
    daemon = start_relay(http=f"127.0.0.1:{port}")
    wait_readyz(port, 503, 'violates check constraint "broken" (SQLSTATE 23514)')
    wait_for(lambda: problems(db) == ["database_error"])
    assert 'check constraint "broken"' in cli("status", url=url, code=1)
    assert ("database.error" in daemon.log, "database.unavailable" in daemon.log) == (True, False)
    db.execute("ALTER TABLE relay.receipts DROP CONSTRAINT broken")
    wait_drained(db)
    wait_readyz(port, 200, "ok")
    assert_complete(kafka, topic, 1)


def test_an_archiver_that_fails_is_reported_and_stops_nothing(db, kafka, topic, start_relay, port):
    db.execute("ALTER TABLE relay.history ADD CONSTRAINT broken CHECK (count < 0)")
    start_relay(http=f"127.0.0.1:{port}")
    send(db, topic, 0)
    wait_readyz(port, 200, "archiving fails")
    send(db, topic, 1)
    wait_states(db, delivered=2)
    wait_for(lambda: problems(db) == ["housekeeping"])


def test_a_locked_outbox_is_named_with_its_holder(connect, db, url, topic, start_relay, port):
    daemon = start_relay(http=f"127.0.0.1:{port}", lease="1s")
    wait_readyz(port, 200, "ok")
    app = connect()
    app.execute("LOCK relay.outbox")
    wait_readyz(port, 503, "lock timeout")
    said = cli("status", url=url, code=1)
    assert f"(pid {app.info.backend_pid}, unnamed) holds a lock that stops writes to relay.outbox" in said
    assert "lease.lapsed" not in daemon.log
    app.rollback()
    wait_readyz(port, 200, "ok")


def test_readyz_names_what_holds_a_queue_or_a_key(db, kafka, topic, start_relay, port):
    small = kafka.create_topic(config={"max.message.bytes": "1000"})
    start_relay({"queue": "*", "retry": QUICK}, http=f"127.0.0.1:{port}")
    send(db, small, "x" * 2000, "private key")
    db.execute("SELECT relay.pause(%s)", [topic])
    send(db, topic)
    wait_readyz(port, 200, f"{small} has stuck keys (1): topic {small}: Broker: Message size too large")
    wait_readyz(port, 200, f"{topic} is paused")
    send(db, "typo\n")
    wait_readyz(port, 503, "typo\\n is waiting: 'typo\\n' is not a legal topic name")
    assert "private" not in get(port, "/readyz")[1]


def test_status_names_a_locked_scheduled_message_a_silent_relay_and_an_unexplained_stall(connect, db, url):
    id = one(db, "SELECT relay.send('q', '1', deliver_at => now() + '1 hour')")
    db.execute("UPDATE relay.outbox SET due_at = now() - '1 min'::interval, created_at = now() - '1 hour'::interval")
    db.execute("ALTER TABLE relay.outbox DISABLE TRIGGER admit; UPDATE relay.outbox SET deliver_at = due_at")
    db.execute("ALTER TABLE relay.outbox ENABLE TRIGGER admit")
    join(db)
    assert problems(db) == []
    db.execute("SELECT relay.send('q', '2'); UPDATE relay.outbox SET stage = 'dead' WHERE stage = 'push'")
    db.execute("UPDATE relay.relays SET joined_at = now() - '1 min'::interval")
    assert "q has stood still" in cli("status", url=url, code=1)
    db.execute("DELETE FROM relay.outbox WHERE stage = 'dead'")
    app = connect()
    app.execute("SELECT FROM relay.outbox FOR UPDATE")
    [problem] = json.loads(cli("status", "--json", url=url, code=1))["problems"]
    assert (problem["kind"], problem["id"], problem["pid"]) == ("row_locked", str(id), app.info.backend_pid)
    app.rollback()
    db.execute("UPDATE relay.relays SET renewed_at = now() - '1 min'::interval")
    assert "played has not been heard from" in cli("status", url=url, code=1)


@pytest.mark.parametrize("when", ["before the relay starts", "under a running relay"])
def test_a_sequence_that_fell_back_is_mended_before_anything_goes(when, db, kafka, topic, start_relay):
    route = {"queue": "*", "headers": {"version": "{seq}"}}
    fill(db, topic, 100, keys=1)
    daemon = start_relay(route)
    wait_drained(db)
    daemon.stop() if when == "before the relay starts" else daemon.freeze()
    send(db, topic, 100, "k0")
    db.execute("ALTER SEQUENCE relay.seq RESTART")
    fill(db, topic, 2, keys=1, start=101)
    assert "misnumbered" in problems(db)
    daemon.start() if when == "before the relay starts" else daemon.thaw()
    wait_drained(db)
    send(db, topic, 103, "k0")
    wait_drained(db)
    assert_complete(kafka, topic, 104, duplicates=when == "under a running relay")
    versions = list({record.value(): int(dict(record.headers())["version"]) for record in kafka.read(topic)}.values())
    assert versions == sorted(set(versions))
    assert ("sequence.mended renumbered=2" in daemon.log, problems(db)) == (True, [])


def test_a_move_by_logical_replication_keeps_a_pull_queue_and_a_capture_in_order(postgres, db, url, new_database):
    db.execute(
        "SELECT relay.create_queue('q'); CREATE TABLE t (id int PRIMARY KEY, n int); SELECT setval('relay.seq', 500)"
    )
    db.execute("SELECT relay.capture('t', 'q', '{n}'); INSERT INTO t VALUES (1, 0)")
    moved = new_database(migrated=False)
    tools.run(postgres.bin / "psql", moved, "-v", "ON_ERROR_STOP=1", input=postgres.tool("pg_dump", "-s", url))
    db.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    db.execute("SELECT pg_create_logical_replication_slot('move', 'pgoutput')")
    with psycopg.connect(moved, autocommit=True) as new:
        new.execute(f"CREATE SUBSCRIPTION move CONNECTION '{url}' PUBLICATION everything WITH (create_slot = false)")
        wait_for(lambda: one(new, "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel"))
        new.execute("DROP SUBSCRIPTION move")
        for number in (1, 2):
            new.execute("UPDATE t SET n = %s", [number])
        take = "SELECT payload, (headers ->> 'version')::bigint, relay.ack(lease_token) FROM relay.receive('q')"
        changes, versions, _ = zip(*(rows(new, take)[0] for _ in range(3)), strict=True)
        assert (changes, versions) == (({"n": 0}, {"n": 1}, {"n": 2}), tuple(sorted(set(versions))))
        new.execute("CREATE TABLE u (id int PRIMARY KEY); SELECT relay.capture('u', 'q', '{id}')")


@pytest.mark.parametrize(("encoding", "byte"), [("SQL_ASCII", r"\xe9"), ("WIN1252", r"\x81")])
def test_bytes_that_are_not_utf8_hold_only_their_own_message(encoding, byte, new_database, kafka, topic, start_relay):
    url = new_database(encoding=encoding)
    bad = f"convert_from('{byte}', '{encoding}')"
    messages = {
        "payload": f"'{topic}', 'k0', '\"' || {bad} || '\"', NULL",
        "key": f"'{topic}', {bad}, '-1', NULL",
        "header text": f"'{topic}', 'h', '-1', jsonb_build_object('a', {bad})",
        "queue name": f"{bad}, NULL, '-1', NULL",
    }
    insert = "INSERT INTO relay.outbox (queue, key, payload, headers) SELECT a, b, c::json, d::jsonb FROM (VALUES ({})) v (a, b, c, d)"
    with psycopg.connect(url, autocommit=True, client_encoding="UTF8") as db:
        with pytest.raises(psycopg.DataError, match="queue name has bytes that are not valid in UTF-8"):
            db.execute(insert.format(messages["queue name"]))
        db.execute("ALTER TABLE relay.outbox DISABLE TRIGGER refuse_unreadable")  # as schema version 1 took it
        db.execute("SELECT relay.create_queue('pull')")
        db.execute("""SELECT relay.send(%s, '"é"', 'k0')""", [topic])
        for values in (*messages.values(), messages["payload"].replace(topic, "pull")):
            db.execute(insert.format(values))
        fill(db, topic, 10, keys=10)
        send(db, "pull", 1)
        assert rows(db, "SELECT payload, relay.ack(lease_token) FROM relay.receive('pull', 5)") == [(1, "")]
        start_relay({"queue": "t*", "retry": QUICK}, url=url)
        wait_states(db, delivered=11, retrying=4, blocked=1, ready=1)
        said = cli("status", url=url, code=1)
        assert ("Key 'k0'" in said, "not valid in UTF-8" in said, "? is unrouted" in said) == (True, True, True)
        assert '"payload": "?"' in cli("list", "--json", url=url)
        assert "No message matches" in cli("list", "--key", "José", url=url)
        db.execute(
            "UPDATE relay.outbox SET payload = '\"mended\"' WHERE key = 'k0' AND attempts > 0 AND queue = %s", [topic]
        )
        wait_drained(db, left=4)
    assert [json.loads(r.value()) for r in kafka.read(topic) if r.key() == b"k0"] == ["é", "mended", 0]


def test_a_slow_link_is_no_outage(db, kafka, topic, start_relay, port):
    with kafka_proxy(kafka) as proxy:
        proxy.bytes_a_second = 100_000
        daemon = start_relay(bootstrap=f"127.0.0.1:{proxy.port}", http=f"127.0.0.1:{port}")
        send(db, topic, "x" * 900_000)
        wait_readyz(port, 200, "Kafka has not answered for")
        wait_drained(db)
    assert (kafka.count(topic), one(db, "SELECT attempts FROM relay.messages")) == (1, 0)
    assert "WARNING" not in daemon.log


def test_a_broker_that_throttles_is_no_outage(db, start_relay):
    """The pauses that the quota asks for are several times the relay's timeout."""
    with Kafka(settings={"quota.window.num": 2}) as kafka:
        topic = kafka.create_topic(partitions=6)
        kafka.set_producer_quota("outbox-relay", 128 * 1024)
        db.execute(
            "INSERT INTO relay.outbox (queue, key, payload) "
            "SELECT %s, n, (n || repeat(' ', 200))::json FROM generate_series(0, 7999) n",
            [topic],
        )
        daemon = start_relay(
            bootstrap=kafka.bootstrap, kafka={"socket.timeout.ms": "1000", "request.timeout.ms": "900"}
        )
        wait_for(lambda: "quota" in json.dumps(one(db, "SELECT relay.status()")))
        wait_drained(db)
        assert_complete(kafka, topic, 8000)
    assert "WARNING" not in daemon.log


def test_a_stop_under_a_quota_leaves_no_request_that_could_land_last(db, start_relay):
    with Kafka(settings={"quota.window.num": 2}) as kafka:
        topic = kafka.create_topic(partitions=1)
        kafka.set_producer_quota("outbox-relay", 100 * 1024)
        send(db, topic, "x" * 900_000, "large")
        daemon = start_relay(bootstrap=kafka.bootstrap)
        wait_drained(db)
        send(db, topic, 1, "k")
        time.sleep(0.5)
        assert daemon.stop(10) == 0
        send(db, topic, 2, "k")
        start_relay(bootstrap=kafka.bootstrap, kafka={"client.id": "free"})
        wait_drained(db)
        time.sleep(5)  # until the broker has read whatever the first relay left
        assert payloads(kafka, topic)[1:] == [1, 2]


def test_a_slow_link_to_postgres_is_no_outage(postgres, url):
    with Proxy(postgres.port) as proxy, closing(Session(Database(url=proxy.front(url)), timeout=1)) as session:
        fill_large = "SELECT relay.send('q', payload_bytes => repeat('x', 300000)::bytea)"
        with psycopg.connect(url, autocommit=True) as db:
            db.execute(fill_large)
            me = join(db)
        proxy.bytes_a_second = 100_000
        fetched = fetch(session, me, [Position("q", 0, 2**60 - 1, ())], LateCommits().horizon, 1, 1, None)()
    assert len(fetched.pages[0].rows[0][VALUE]) == 300_000


def test_a_command_names_a_migration_that_was_left_open(connect, url):
    migrator = connect()
    migrator.execute("LOCK relay.migrations")
    assert f"a migration (pid {migrator.info.backend_pid}) has" in cli("status", url=url, code=3)


def test_a_relay_waits_for_its_schema_and_says_so(new_database, kafka, topic, start_relay, port):
    url = new_database(migrated=False)
    daemon = start_relay(url=url, http=f"127.0.0.1:{port}")
    wait_readyz(port, 503, "version 0 (not installed)")
    assert (get(port, "/healthz"), "schema.waiting" in daemon.log) == ((200, "ok\n"), True)
    cli("migrate", url=url)
    with psycopg.connect(url, autocommit=True) as db:
        db.execute("INSERT INTO relay.migrations (version, oldest_served) VALUES (8, 2)")  # one that only adds
        send(db, topic, 0)
        wait_drained(db)
        assert "up to date at version 8" in cli("migrate", url=url)
        db.execute("INSERT INTO relay.migrations (version, oldest_served) VALUES (9, 9)")
        wait_readyz(port, 503, "is version 9 and this release needs version 2: upgrade outbox-relay")
        send(db, topic, 1)
        time.sleep(0.5)
        assert (states(db), sql(url, "TABLE relay.relays")) == ({"delivered": 1, "ready": 1}, [])
        db.execute("DELETE FROM relay.migrations WHERE version = 9")
        wait_drained(db)
    assert sorted(payloads(kafka, topic)) == [0, 1]
