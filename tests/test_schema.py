"""Installing the schema, and what the outbox accepts."""

import json
from concurrent.futures import ThreadPoolExecutor
from random import Random

import psycopg
import pytest
from psycopg.types.json import Json, Jsonb

from helpers import cli, in_thread, jdbc, one, rows, run_java, send, states, wait_blocked, waiting
from relay.store import schema
from stack import tools
from stack.postgres import sql

FLYWAY = """class Migrate { public static void main(String[] given) {
    org.flywaydb.core.Flyway.configure().dataSource(given[0], "postgres", "").locations(given[1]).load().migrate();
} }"""


def test_migrate_is_safe_to_repeat_and_to_run_at_once(new_database):
    url = new_database(migrated=False)
    with ThreadPoolExecutor(3) as pool:
        said = sorted(pool.map(lambda _: cli("migrate", url=url), range(3)))
    assert ["is now at" in text for text in said] == [True, False, False]
    sql(url, "SELECT relay.send('q', '1')")
    assert "up to date" in cli("migrate", url=url)
    assert sql(url, "SELECT payload FROM relay.messages") == [(1,)]


@pytest.mark.parametrize("tool", ["psql", "Flyway"])
def test_the_printed_script_gives_the_same_schema(tool, postgres, new_database, url, tmp_path):
    scripted = new_database(migrated=False)
    (script := tmp_path / "V1__relay.sql").write_text(cli("migrate", "--sql"))
    if tool == "psql":
        tools.run(postgres.bin / "psql", scripted, "-1", "-v", "ON_ERROR_STOP=1", "-f", script)
    else:
        (program := tmp_path / "Migrate.java").write_text(FLYWAY)
        run_java(program, ["flyway", "jdbc"], jdbc(scripted), f"filesystem:{tmp_path}")

    def dump(of):
        lines = postgres.tool("pg_dump", "-s", "-T", "flyway_schema_history", of).splitlines()
        return [line for line in lines if "restrict " not in line]

    assert dump(scripted) == dump(url)


def test_replacing_the_functions_keeps_the_messages(db):
    send(db, "q")
    db.execute(cli("migrate", "--sql", "--from", schema.VERSION))
    assert states(db) == {"ready": 1}


def test_a_command_names_the_version_found_the_version_needed_and_the_fix(new_database):
    settings = {"RELAY_KAFKA_BOOTSTRAP_SERVERS": "127.0.0.1:1", "RELAY_QUEUES": "*", "code": 3}
    said = cli("run", "--once", url=new_database(migrated=False), **settings)
    assert f"version 0 (not installed) and this release needs version {schema.VERSION}: run `relay migrate`" in said
    newer = new_database()
    sql(newer, "INSERT INTO relay.migrations VALUES (9)")
    for command in ("status", "migrate"):
        assert f"version 9 and this release needs version {schema.VERSION}: upgrade" in cli(
            command, url=newer, **settings
        )


@pytest.mark.parametrize(
    ("columns", "values", "cause"),
    [
        ("queue", "'q'", "exactly one"),
        ("queue, payload, payload_bytes", "'q', '1', 'x'", "exactly one"),
        ("queue, key, payload, tombstone", "'q', 'k', '1', true", "exactly one"),
        ("queue, tombstone", "'q', true", "needs a key"),
        ("queue, payload_bytes", "'q', repeat('x', 1000001)::bytea", "1000001 bytes, over the limit of 1000000"),
        ("queue, payload, headers", "'q', '1', json_build_object('h', repeat('x', 1000000))", "too large"),
        ("queue, payload, key", "'q', '1', repeat('é', 513)", "1026 bytes"),
        ("queue, payload, headers", """'q', '1', '{"a": {"b": 1}}'""", "nested"),
        ("queue, payload, headers", """'q', '1', '{"a": []}'""", "nested"),
        *(
            ("queue, payload, headers", f"""'q', '1', '{{"a": {value}}}'""", "binary value is written")
            for value in (
                '{"base64": "AP8"}',
                '{"base64": "A-8="}',
                '{"base64": 1234}',
                '{"base64": "", "b": 1}',
                '{"base64": null}',
                '["base64"]',
            )
        ),
        ("queue, payload, key, key_bytes", "'q', '1', 'a', 'b'", "key or key_bytes, not both"),
        ("queue, payload, key_bytes", "'q', '1', decode(repeat('ff', 1025), 'hex')", "1025 bytes"),
        ("queue, payload, headers", "'q', '1', '[1]'", "not a JSON array"),
        ("queue, payload", """'q', '"\\u0000"'""", "Unicode escape"),
        ("queue, payload, tombstone", """'q', '1e999999', NULL""", "overflows"),
        ("queue, payload", "'', '1'", "is empty"),
        ("queue, payload", "NULL, '1'", "is empty"),
        ("queue, payload", "repeat('q', 250), '1'", "is 250"),
        ("queue, payload, deliver_at", "'q', '1', 'infinity'", "never be due"),
    ],
)
def test_refused_at_insert(db, columns, values, cause):
    with pytest.raises(psycopg.DataError, match=cause):
        db.execute(f"INSERT INTO relay.outbox ({columns}) VALUES ({values})")


def test_an_edit_is_checked_like_an_insert(db):
    send(db, "q")
    with pytest.raises(psycopg.DataError, match="exactly one"):
        db.execute("UPDATE relay.outbox SET payload = NULL")


def test_the_nulls_that_an_orm_writes_mean_not_given(db):
    db.execute(
        "INSERT INTO relay.outbox (queue, payload, headers, id, tombstone) VALUES ('q', '1', 'null', NULL, NULL)"
    )
    assert rows(db, "SELECT headers, id IS NULL, tombstone FROM relay.messages") == [(None, False, False)]


def test_the_size_limit_can_be_raised_to_16_mib(db):
    db.execute("SELECT relay.set_max_message_bytes(2000000)")
    db.execute("SELECT relay.send('q', payload_bytes => %s)", [b"x" * 2_000_000])
    with pytest.raises(psycopg.DataError, match="limit of 2000000"):
        db.execute("SELECT relay.send('q', payload_bytes => %s)", [b"x" * 2_000_001])
    with pytest.raises(psycopg.DataError, match="to 16777216"):
        db.execute("SELECT relay.set_max_message_bytes(16777217)")


def test_send_takes_each_form_of_json_without_a_cast(db):
    for argument in (
        """'{"a": 1}'""",
        """'{"a": 1}'::text""",
        "json_build_object('a', 1)",
        "jsonb_build_object('a', 1)",
    ):
        db.execute(f"SELECT relay.send('q', {argument}, key => 'k')")
    for value in (json.dumps({"a": 1}), Json({"a": 1}), Jsonb({"a": 1})):
        db.execute("SELECT relay.send(%s, %s)", ["q", value])
    assert rows(db, "SELECT payload FROM relay.messages") == [({"a": 1},)] * 7


def test_cancel_removes_only_what_is_still_scheduled(db):
    later = "SELECT relay.send('q', '1', key => %s, deliver_at => now() + '1 hour')"
    first, _, _ = (one(db, later, key) for key in ("a", "b", "b"))
    due = send(db, "q", key="b")
    assert states(db) == {"scheduled": 3, "ready": 1}
    assert one(db, "SELECT relay.cancel(id => %s)", due) == 0
    assert one(db, "SELECT relay.cancel(id => %s, queue => 'other')", first) == 0
    assert one(db, "SELECT relay.cancel(id => %s)", first) == 1
    assert one(db, "SELECT relay.cancel(queue => 'q', key => 'b')") == 2
    assert rows(db, "SELECT id FROM relay.outbox") == [(due,)]
    with pytest.raises(psycopg.DataError, match="both a queue and a key"):
        db.execute("SELECT relay.cancel(queue => 'q')")


def test_cancel_does_not_count_a_message_that_was_promoted_first(db, connect):
    id = one(db, "SELECT relay.send('q', '1', deliver_at => clock_timestamp() + '20 ms')")
    db.execute("SELECT pg_sleep(0.03)")
    promoter, canceller = connect(), connect()
    assert one(promoter, "SELECT relay.promote('q', 10)") == 1
    cancelling = in_thread(one, canceller, "SELECT relay.cancel(%s)", id)
    wait_blocked(db, canceller)
    promoter.commit()
    assert cancelling.result() == 0
    assert waiting(db) == 1


def test_backoff_doubles_with_jitter_up_to_the_maximum(db):
    statement = "SELECT min(s), max(s) FROM (SELECT date_part('epoch', relay.backoff(%s, '1s', '1 min')) s FROM generate_series(1, 300)) x"
    for attempts, top in ((1, 1), (2, 2), (5, 16), (7, 60), (10**9, 60)):
        [(low, high)] = rows(db, statement, attempts)
        assert 0.75 * top <= low < 0.8 * top
        assert 0.95 * top < high <= top


@pytest.mark.parametrize("size", [100, 3000, 7900, 9000, 300_000])
def test_history_holds_its_own_copy_of_a_payload_of_any_size(db, size):
    data = Random(size).randbytes(size // 4) * 4
    db.execute("SELECT relay.send('q', payload_bytes => %s)", [data])
    send(db, "q", text := data.hex()[:size])
    db.execute("SELECT relay.archive('q', ARRAY(SELECT ctid FROM relay.outbox), '1 hour')")
    db.execute("TRUNCATE relay.outbox")
    assert rows(db, "SELECT payload_bytes, payload FROM relay.messages ORDER BY seq") == [(data, None), (None, text)]


def test_a_relays_wait_ends_at_the_commit_and_not_at_the_insert(db, connect):
    sender, waiter = connect(), connect(autocommit=True)
    send(sender, "q")
    xid = one(sender, "SELECT pg_current_xact_id()::text")
    wait = "SELECT count(*) FROM relay.wait_and_fetch(0, %s, NULL, '{}', '{}', '{}', '{}', 1, 1, pg_current_snapshot(), ARRAY[%s::xid8], '{0}', NULL)"
    took = f"SELECT clock_timestamp() - statement_timestamp() >= '50 ms' FROM ({wait} OFFSET 0) waited"
    assert one(waiter, took, 0.05, xid)
    sender.commit()
    waiter.execute("SET statement_timeout = '30s'")
    waiter.execute(wait, [3600, xid])


def test_rows_that_are_copied_back_keep_their_place(db):
    for deliver_at in (None, None, "2999-01-01"):
        db.execute("SELECT relay.send('q', '1', 'k', deliver_at => %s)", [deliver_at])
    db.execute("UPDATE relay.outbox SET attempts = 2, due_at = now() WHERE seq = 1")
    db.execute("UPDATE relay.outbox SET stage = 'dead' WHERE seq = 2")
    db.execute("CREATE TABLE saved AS TABLE relay.outbox; TRUNCATE relay.outbox; SELECT relay.create_queue('q')")
    db.execute("INSERT INTO relay.outbox SELECT * FROM saved ORDER BY seq DESC")
    everything = "SELECT to_jsonb(m) FROM {} m ORDER BY seq"
    assert rows(db, everything.format("relay.outbox")) == rows(db, everything.format("saved"))


def test_a_delivery_after_the_sequence_fell_back_leaves_no_message_unmended(db):
    db.execute("SELECT setval('relay.seq', 100)")
    send(db, "q")
    db.execute("ALTER SEQUENCE relay.seq RESTART")
    send(db, "q")
    db.execute("SELECT relay.archive('q', ARRAY(SELECT ctid FROM relay.outbox WHERE seq = 101), '1 hour')")
    assert one(db, "SELECT relay.mend_numbering()") == 1
    assert one(db, "SELECT seq FROM relay.outbox") > 101


def test_a_move_across_queues_keeps_each_ones_order_and_its_dead(db):
    db.execute("INSERT INTO relay.outbox (queue, payload, stage) VALUES ('x.b', '0', 'dead')")
    db.execute("SELECT relay.send('x.a', to_json(n), 'k') FROM generate_series(1, 300) n")
    db.execute("UPDATE relay.outbox SET last_error = 'stored out of order' WHERE seq % 2 = 0")
    db.execute("""SELECT relay.act('move', '{"queue": "x.*"}', 't')""")
    moved = rows(db, "SELECT payload::text::int, stage = 'dead' FROM relay.outbox WHERE queue = 't' ORDER BY seq")
    assert moved == [(n, n == 0) for n in range(301)]


@pytest.mark.parametrize("statistics", ["none", "of an empty outbox", "of the messages while they were ready", "fresh"])
@pytest.mark.parametrize("action", ["retry", "move"])
def test_an_action_keeps_the_order_whatever_the_statistics_say(db, action, statistics):
    def analyze(when):
        if statistics == when:
            db.execute("VACUUM ANALYZE relay.outbox")

    analyze("of an empty outbox")
    db.execute("SELECT relay.send('q', to_json(n), 'k') FROM generate_series(1, 1500) n")
    analyze("of the messages while they were ready")
    stage = "dead" if action == "retry" else "push"
    for odd in (0, 1):  # stores them out of order
        db.execute("UPDATE relay.outbox SET stage = %s WHERE seq %% 2 = %s", [stage, odd])
    analyze("fresh")
    db.execute("""SELECT relay.act(%s, '{"queue": "q"}', %s)""", [action, "t" if action == "move" else None])
    sent = rows(db, "SELECT payload FROM relay.outbox WHERE seq > 1500 ORDER BY seq")
    assert sent == [(n,) for n in range(1, 1501)]
