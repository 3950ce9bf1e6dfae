"""From the released 0.1.0 to this release, under live senders."""

import sys

import pytest

import relay
from helpers import (
    Traffic,
    assert_complete,
    cli,
    fill,
    in_thread,
    one,
    rows,
    running,
    send,
    wait_blocked,
    wait_drained,
    wait_states,
)
from relay.store import schema
from stack import release, tools
from stack.daemon import Relay
from stack.postgres import Postgres, sql
from stack.process import Program, wait_for

pytestmark = pytest.mark.skipif(not release.is_in_history("0.1.0"), reason="needs the repository's history")

OLD_SENDER = """
import itertools, os, sys, time, psycopg, relay
assert "site" in relay.__file__
with psycopg.connect(sys.argv[1]) as conn:
    for n in itertools.count():
        relay.send(conn, sys.argv[2], n, key=n % 5)
        relay.cancel(conn, relay.send(conn, "later", n, delay=60))
        conn.execute("SELECT relay.first_seen('live', %s)", [n])
        conn.commit()
        if os.path.exists("stop"):
            sys.exit(print(n + 1))
        time.sleep(0.005)
"""
ACCESS = ("send", "receive", "run", "admin")


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return release.install("0.1.0", tmp_path_factory.mktemp("release"))


@pytest.fixture
def url(new_database, old):
    url = new_database(migrated=False)
    assert "version 1." in cli("migrate", url=url, **old)
    return url


def dump(server, url):
    return [line for line in server.tool("pg_dump", "-s", url).splitlines() if "restrict " not in line]


def create_roles(url):
    roles = {access: f"{access}_{url.rpartition('/')[2]}" for access in ACCESS}
    for access, role in roles.items():
        sql(url, f"CREATE ROLE {role} LOGIN; SELECT relay.grant('{access}', '{role}')")
    return roles


def test_everything_stored_is_whole_and_no_sender_fails(old, db, url, kafka, stack, start_relay, caplog):
    roles = create_roles(url)
    as_role = {access: url.replace("postgres@", f"{role}@") for access, role in roles.items()}
    done, old_live, new_live, captured = (kafka.create_topic() for _ in range(4))
    small = kafka.create_topic(config={"max.message.bytes": "1000"})
    fill(db, done, 1000)
    for payload in ("x" * 2000, "behind"):
        send(db, small, payload, "k")
    db.execute("SELECT relay.create_queue('pull', lease => '1 hour', retry_initial => '1 hour', retry_max => '1 hour')")
    fill(db, "pull", 8, keys=4)
    acked, nacked, token = (each for (each,) in rows(db, "SELECT lease_token FROM relay.receive('pull', 3)"))
    db.execute("SELECT relay.ack(%s), relay.nack(%s, error => 'no')", [acked, nacked])
    db.execute(
        "SELECT relay.send('unrouted', payload_bytes => '\\x00ff', headers => '{\"a\": 1}'), relay.send('dead', '1')"
    )
    db.execute("SELECT relay.send('unrouted', key => 'k', tombstone => true, deliver_at => now() + '1 day')")
    db.execute("SELECT relay.first_seen('s', 'id'), relay.is_newer('s', 'k', 5), relay.pause('paused')")
    db.execute(f"CREATE TABLE t (id int PRIMARY KEY); SELECT relay.capture('t', '{captured}', '{{id}}')")
    db.execute(f"CREATE VIEW mine AS SELECT * FROM relay.messages WHERE queue NOT IN ('{old_live}', '{new_live}')")
    cli("discard", "--queue", "dead", "--yes", url=url, **old)
    route = {"queue": "t*", "retry": {"initial": "1h", "max": "1h"}}
    old_relay = stack.enter_context(Relay(as_role["run"], kafka.bootstrap, route, lease="2s", environment=old))
    wait_states(db, delivered=1001, retrying=2, blocked=3, leased=1, ready=4, scheduled=1, dead=1)
    before = rows(db, "SELECT * FROM mine ORDER BY seq")

    new_relay = start_relay(route, url=as_role["run"])
    worker, inbox = relay.Worker(as_role["receive"]), relay.Inbox(as_role["receive"], kafka.client_settings, done)
    db.execute("SELECT relay.create_queue('work')")
    handled, consumed = [], []
    worker.handler("work")(lambda _, message: handled.append(message.payload))
    inbox.handler(done)(lambda _, message: consumed.append(message.id))
    old_sender = stack.enter_context(Program(sys.executable, "-c", OLD_SENDER, as_role["send"], old_live, **old))
    with Traffic(as_role["send"], new_live) as traffic, running(worker), running(inbox):
        needs = "is version 1 and this release needs version 2: run `relay migrate`"
        wait_for(lambda: needs in new_relay.log and needs in caplog.text and kafka.count(old_live))
        assert (consumed, one(db, "SELECT count(*) FROM relay.relays")) == ([], 1)
        assert "is now at version 2" in cli("migrate", url=url)
        assert rows(db, "SELECT * FROM mine ORDER BY seq") == before
        assert old_relay.process.wait(30) == 3
        traffic.let_pass()
        send(db, "work", "job")
        wait_for(lambda: handled == ["job"] and len(consumed) == 1000)
    (old_sender.folder / "stop").touch()
    assert old_sender.process.wait(30) == 0, old_sender.log

    sql(as_role["receive"], "SELECT relay.ack(%s)", [token])
    assert rows(db, "SELECT relay.first_seen('s', 'id'), relay.is_newer('s', 'k', 5)") == [(False, False)]
    db.execute("INSERT INTO t VALUES (1)")
    assert one(db, "SELECT headers ->> 'op' FROM relay.messages WHERE queue = %s", captured) == "insert"
    kafka.configure_topic(small, "max.message.bytes", 10_000)
    cli("retry", "--queue", small, "--yes", url=as_role["admin"])
    wait_drained(db, left=9)
    assert "paused is paused" in cli("status", url=as_role["run"], code=1)
    assert "x" * 2000 in cli("list", "--queue", small, "--json", url=as_role["admin"])
    assert (kafka.count(done), kafka.count(small), kafka.count(captured)) == (1000, 2, 1)
    assert_complete(kafka, old_live, int(old_sender.log), duplicates=True)
    assert_complete(kafka, new_live, traffic.sent, duplicates=True)
    assert "upgrade outbox-relay" in cli("run", "-c", old_relay.config, code=3, **old)


@pytest.mark.parametrize("version", [14, 18])
def test_a_migrated_schema_equals_a_fresh_one_whoever_migrates(version, old, tmp_path):
    with Postgres(version, fsync="off") as server:
        sql(server.url(), "CREATE ROLE owner LOGIN;" + "".join(f'CREATE ROLE "{access}";' for access in ACCESS))
        urls = {}
        for name, installer in (("fresh", {}), ("migrated", old), ("scripted", old)):
            urls[name] = server.create_database(name, migrated=False)
            sql(urls[name], "CREATE SCHEMA relay AUTHORIZATION owner")
            cli("migrate", url=server.url(name, "owner"), **installer)
            grants = [f"relay.grant('{access}', '{access}')" for access in ACCESS] + ["relay.grant('send', 'public')"]
            sql(server.url(name, "owner"), f"SELECT {', '.join(grants)}")
        cli("migrate", url=urls["migrated"])
        (script := tmp_path / "upgrade.sql").write_text(cli("migrate", "--sql", "--from", 1))
        tools.run(server.bin / "psql", urls["scripted"], "-1", "-v", "ON_ERROR_STOP=1", "-f", script)
        fresh, *others = (dump(server, url) for url in urls.values())
        for other in others:
            assert [line for line in other if not line.startswith("GRANT")] == [
                x for x in fresh if not x.startswith("GRANT")
            ]
            assert sorted(other) == sorted(fresh)


def test_a_senders_calls_grants_and_functions_survive(db, url):
    as_sender = url.replace("postgres@", f"{create_roles(url)['send']}@")
    db.execute("CREATE FUNCTION mine() RETURNS uuid LANGUAGE sql RETURN relay.send('q', '1', 'bytes:00ff')")
    db.execute("SELECT mine()")
    schema.migrate(db)
    sql(as_sender, "SELECT mine(), relay.send('q', '1', key_bytes => '\\x00ff', deliver_at => now() + '1 day')")
    sql(as_sender, "INSERT INTO relay.outbox (queue, key_bytes, tombstone) VALUES ('q', '\\xff', true)")
    assert sql(as_sender, "SELECT relay.cancel(queue => 'q', key_bytes => '\\x00ff')") == [(1,)]
    stored = rows(db, "SELECT key, key_bytes FROM relay.messages ORDER BY seq")
    assert stored == [("bytes:00ff", None), ("bytes:00ff", None), ("bytes:ff", b"\xff")]


def test_the_upgrade_gives_way_to_an_open_sender_and_rewrites_no_table(db, url, connect):
    files = "SELECT array_agg(relfilenode ORDER BY oid) FROM pg_class WHERE oid = ANY (%s)"
    stored = one(
        db,
        "SELECT array_agg(oid) FROM pg_class WHERE relnamespace = 'relay'::regnamespace AND relkind IN ('r', 'i') AND relname <> 'captures_pkey'",
    )
    before = one(db, files, stored)
    slow, migrator = connect(), connect(autocommit=True)
    send(slow, "q")
    migrating = in_thread(schema.migrate, migrator)
    wait_blocked(db, migrator)
    send(db, "q")  # it waits behind the upgrade, and must get through while the slow one is still open
    slow.execute("SELECT count(*) FROM relay.messages")  # and this must not be the victim of a deadlock
    assert not migrating.done()
    slow.commit()
    assert migrating.result(30).version == 1
    assert (one(db, files, stored), one(db, "SELECT count(*) FROM relay.messages")) == (before, 2)


def test_an_old_trigger_that_could_not_be_renewed_sends_no_other_column(db, url):
    db.execute(
        "CREATE TABLE t (id int PRIMARY KEY, name text, other text); SELECT relay.capture('t', 'q', '{name,other}')"
    )
    db.execute("ALTER TABLE t RENAME name TO moved; ALTER TABLE t ADD name text DEFAULT 'private'")
    assert "t keeps its old trigger" in cli("migrate", url=url)
    db.execute("INSERT INTO t VALUES (1, 'public', 'o'); ALTER TABLE t DROP other CASCADE; INSERT INTO t VALUES (2)")
    assert rows(db, "SELECT payload FROM relay.messages") == [({"name": "public", "other": "o"},)]
    assert "a captured column has been dropped" in cli("status", url=url, code=1)
