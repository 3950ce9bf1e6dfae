"""Capture from the log, through real relays."""

import json

import psycopg
import pytest

from helpers import (
    QUICK,
    capture_from_log,
    changes,
    cli,
    get,
    in_thread,
    kafka_proxy,
    one,
    problems,
    rows,
    wait_drained,
    wait_states,
)
from stack.late_proxy import Hold, LateProxy, Request
from stack.postgres import Postgres, sql
from stack.process import free_port, wait_for

COMPACTED = {"cleanup.policy": "compact"}


@pytest.fixture(autouse=True)
def table(db):
    db.execute("CREATE TABLE t (id int PRIMARY KEY, a text, secret text)")


def stored(db):
    return one(db, "SELECT count(*) FROM relay.messages")


def wait_read(db):
    mark = one(db, "SELECT relay.mark_log()")
    wait_for(lambda: one(db, "SELECT relay.has_read_log(%s)", mark), "the log to be read")


def last_values(kafka, topic):
    last = {int(record.key()): record.value() for record in kafka.read(topic)}
    return {id: json.loads(value)["a"] for id, value in last.items() if value is not None}


@pytest.mark.parametrize("envelope", [False, True])
def test_a_consumer_cannot_tell_the_log_from_a_trigger(db, url, kafka, start_relay, envelope):
    by_log, by_trigger = kafka.create_topic(config=COMPACTED), kafka.create_topic(config=COMPACTED)
    db.execute(
        'CREATE TABLE u (zone text, at timestamptz, "100%" numeric, j json, secret text, PRIMARY KEY (zone, at))'
    )
    db.execute("""INSERT INTO u VALUES ('old "row"', '2027-01-01Z', 1.50, '{"b": 1, "a": 1e2}', 'hidden')""")
    capture_from_log(url, "u", by_log, "100%,j,zone", envelope)
    db.execute("SELECT relay.capture('u', %s, '{100%%,j,zone}', %s)", [by_trigger, envelope])
    start_relay({"queue": "*", "headers": {"source": "db"}})
    cli("backfill", "u", url=url)
    db.execute("SET timezone = 'Asia/Tokyo'; INSERT INTO u VALUES (E'é\\n', now(), NULL, 'null', 'hidden')")
    db.execute("""UPDATE u SET "100%" = 2; UPDATE u SET zone = zone || '!'; DELETE FROM u""")

    def read(topic):
        assert len(changes(kafka, topic, 10)) == 10
        headed = [(record, record.headers()) for record in kafka.read(topic)]
        headed.sort(key=lambda each: each[0].key())
        return [
            (r.partition(), r.key(), r.value(), headers[:2], [name for name, _ in headers]) for r, headers in headed
        ]

    assert read(by_log) == read(by_trigger)
    assert one(db, "SELECT count(*) FROM relay.messages WHERE queue = %s", by_log) == 0


def test_a_table_moves_between_the_two_with_rising_versions_and_leaves_no_slot(db, url, kafka, topic, start_relay):
    moves = [("capture", "t", "--queue", topic, "--columns", "a", "--via", via) for via in ("trigger", "log") * 2]
    for step, command in enumerate(moves):
        cli(*command, url=url)
        db.execute(f"INSERT INTO t VALUES (1, '{step}') ON CONFLICT (id) DO UPDATE SET a = excluded.a")
        if step == 2:  # so far the command has had to read the log itself
            start_relay()
    assert rows(db, "SELECT tgname FROM pg_trigger WHERE tgrelid = 't'::regclass") == []
    with pytest.raises(psycopg.DataError, match="from the log"):
        db.execute("SELECT relay.uncapture('t')")
    cli("uncapture", "t", url=url)
    db.execute("DELETE FROM t")
    assert [payload["a"] for _, _, payload in changes(kafka, topic, 4)] == ["0", "1", "2", "3"]
    assert [json.loads(record.value())["a"] for record in kafka.read(topic)] == ["0", "1", "2", "3"]
    left = "SELECT (SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM pg_publication), relreplident FROM pg_class WHERE oid = 't'::regclass"
    assert rows(db, left) == [(0, 0, "d")]


def test_a_rejected_change_holds_only_its_key_and_then_the_outbox_is_left_again(db, url, kafka, start_relay):
    topic = kafka.create_topic(partitions=1, config={"max.message.bytes": "2000"})
    capture_from_log(url, "t", topic, "a")
    start_relay({"queue": topic, "retry": QUICK})
    db.execute("INSERT INTO t VALUES (1, repeat('x', 3000)), (2, 'two'); UPDATE t SET a = 'later'")
    wait_states(db, retrying=1, blocked=1, delivered=2)
    assert last_values(kafka, topic) == {2: "later"}
    kafka.configure_topic(topic, "max.message.bytes", 10_000)
    wait_drained(db)
    assert last_values(kafka, topic) == {1: "later", 2: "later"}

    def goes_straight():
        before = stored(db)
        db.execute("UPDATE t SET a = 'straight'")
        wait_read(db)
        return stored(db) == before

    wait_for(goes_straight)


def test_pauses_pull_queues_and_rows_that_are_too_large(db, url, kafka, topic, start_relay):
    db.execute("SELECT relay.create_queue('jobs')")
    for queue in (topic, "jobs"):
        capture_from_log(url, "t", queue, "a")
    start_relay()
    db.execute("INSERT INTO t VALUES (1, 'before')")
    changes(kafka, topic, 1)
    db.execute(f"SELECT relay.pause('{topic}')")
    db.execute("UPDATE t SET a = 'paused'; INSERT INTO t VALUES (2, repeat('x', 1100000))")
    wait_read(db)
    assert (kafka.count(topic), problems(db).count("row_unsent")) == (1, 2)
    assert rows(db, "SELECT payload::text FROM relay.receive('jobs', 5)") == [('{"a": "before"}',)]
    db.execute(f"SELECT relay.resume('{topic}'); UPDATE t SET a = 'small' WHERE id = 2")
    changes(kafka, topic, 3)
    assert last_values(kafka, topic) == {1: "paused", 2: "small"}
    assert "row_unsent" not in problems(db)


@pytest.mark.parametrize("delivery", ["at-least-once", "exactly-once"])
def test_an_outage_of_kafka_does_not_grow_the_slot(db, url, kafka, topic, stack, start_relay, delivery):
    proxy = stack.enter_context(kafka_proxy(kafka))
    capture_from_log(url, "t", topic, "a")
    start_relay({"queue": topic, "delivery": delivery}, bootstrap=f"127.0.0.1:{proxy.port}")
    db.execute("INSERT INTO t SELECT n, 'before' FROM generate_series(1, 100) n")
    changes(kafka, topic, 100)
    proxy.refusing = True
    proxy.cut()
    db.execute("UPDATE t SET a = 'during'; DELETE FROM t WHERE id > 50")
    written = one(db, "SELECT pg_current_wal_lsn()")
    wait_for(lambda: one(db, "SELECT confirmed_flush_lsn >= %s FROM pg_replication_slots", written))
    proxy.refusing = False
    db.execute("UPDATE t SET a = 'after' WHERE id > 25")
    wait_read(db)
    wait_drained(db)
    assert last_values(kafka, topic) == dict(rows(db, "SELECT id, a FROM t"))
    assert delivery == "at-least-once" or len(changes(kafka, topic, 275)) == 275


def test_another_takes_over_from_a_frozen_relay_and_a_repeat_has_the_same_id(db, url, kafka, topic, start_relay):
    capture_from_log(url, "t", topic, "a")
    first = start_relay(lease="2s")
    db.execute("INSERT INTO t VALUES (0, 'start')")
    changes(kafka, topic, 1)
    wait_read(db)
    position = rows(db, "SELECT lsn, counted, handled FROM relay.stream")
    db.execute("SELECT pg_copy_logical_replication_slot(slot, 'earlier') FROM relay.stream")
    db.execute("INSERT INTO t SELECT n, 'x' FROM generate_series(1, 10) n")
    changes(kafka, topic, 11)
    wait_read(db)
    first.freeze()
    start_relay(lease="2s")
    db.execute("UPDATE t SET a = 'taken over' WHERE id = 1")
    changes(kafka, topic, 12)
    first.thaw()
    db.execute(
        "UPDATE relay.stream SET slot = 'earlier', lsn = %s, counted = %s, handled = %s, reader = NULL", position[0]
    )
    changes(kafka, topic, 23)
    assert len({(record.key(), record.value(), *record.headers()) for record in kafka.read(topic)}) == 12
    assert last_values(kafka, topic)[1] == "taken over"


def test_a_commit_whose_answer_never_came_is_not_repeated_by_the_next_reader(db, url, kafka, stack, start_relay):
    topic = kafka.create_topic(config=COMPACTED)
    proxy = stack.enter_context(kafka_proxy(kafka, LateProxy))
    capture_from_log(url, "t", topic, "a")
    first = start_relay(bootstrap=f"127.0.0.1:{proxy.port}", lease="2s")
    db.execute("INSERT INTO t VALUES (0, 'start')")
    changes(kafka, topic, 1)
    hold = proxy.hold(Hold(Request.end_txn, False))
    db.execute("INSERT INTO t SELECT n, 'x' FROM generate_series(1, 100) n")
    assert hold.is_caught.wait(30)
    first.freeze()
    hold.is_released.set()
    changes(kafka, topic, 2)
    first.kill()
    db.execute("UPDATE t SET a = 'y' WHERE id = 1")
    start_relay(lease="2s")
    wait_read(db)
    wait_drained(db)
    assert len(changes(kafka, topic, 102)) == 102
    assert last_values(kafka, topic) == dict(rows(db, "SELECT id, a FROM t"))


def test_a_dead_change_is_not_retried_over_a_newer_one_that_history_lacks(db, url, kafka, start_relay):
    topic = kafka.create_topic(config=COMPACTED | {"max.message.bytes": "2000"})
    capture_from_log(url, "t", topic, "a")
    start_relay({"queue": topic, "retry": QUICK | {"max_attempts": 1}})
    db.execute("INSERT INTO t VALUES (1, repeat('x', 3000))")
    wait_states(db, dead=1)
    wait_read(db)
    db.execute("DELETE FROM t")
    changes(kafka, topic, 1)
    assert stored(db) == 1
    assert "Left alone: 1 message" in cli("retry", "--queue", topic, "--yes", url=url, code=1)


def test_run_once_reads_the_log(db, url, kafka, topic):
    capture_from_log(url, "t", topic, "a")
    db.execute("INSERT INTO t VALUES (1, 'x')")
    assert "slot_unread" in problems(db)
    cli("run", "--once", url=url, RELAY_KAFKA_BOOTSTRAP_SERVERS=kafka.bootstrap, RELAY_QUEUES=topic)
    assert last_values(kafka, topic) == {1: "x"}


def test_what_is_missing_is_named_with_its_fix(db, url, kafka, topic, start_relay):
    command = ("capture", "t", "--queue", topic, "--columns", "a", "--via", "log")
    with Postgres(fsync="off") as server:
        sql(plain := server.create_database(), "CREATE TABLE t (id int PRIMARY KEY, a text)")
        assert "ALTER SYSTEM SET wal_level = logical" in cli(*command, url=plain, code=2)
    cli(*command, url=url)
    role = f"runner_{topic}"
    db.execute(f"CREATE ROLE {role} LOGIN; SELECT relay.grant('run', '{role}')")
    as_role, environment = url.replace("postgres@", f"{role}@"), {"RELAY_KAFKA_BOOTSTRAP_SERVERS": kafka.bootstrap}
    assert f"ALTER ROLE {role} REPLICATION" in cli("check", url=as_role, code=1, RELAY_QUEUES=topic, **environment)
    start_relay(url=as_role, http=f"127.0.0.1:{(port := free_port())}")
    wait_for(lambda: "log_unreadable" in problems(db))
    db.execute(f"ALTER ROLE {role} REPLICATION; INSERT INTO t VALUES (1, 'x')")
    assert changes(kafka, topic, 1) == [("1", "insert", {"a": "x"})]
    wait_for(lambda: problems(db) == [])
    assert all(f"\nrelay_slot_{name}" in get(port, "/metrics")[1] for name in ("lag_bytes", "held_bytes", "lost"))
    assert "outbox_relay_" in cli("status", url=as_role)


def test_the_command_reads_the_log_itself_past_a_dead_relay_and_a_retyped_column(db, url):
    db.execute("ALTER TABLE t ADD n numeric")
    capture_from_log(url, "t", "q", "n")
    db.execute("SELECT relay.add_member(id, 'dead', '{}', '0 s'), relay.claim_stream(id) FROM gen_random_uuid() id")
    db.execute("INSERT INTO t (id, n) VALUES (1, 1.5); ALTER TABLE t ALTER n TYPE text; UPDATE t SET n = 'x'")
    cli("uncapture", "t", url=url)
    assert rows(db, "SELECT payload FROM relay.messages ORDER BY seq") == [({"n": 1.5},), ({"n": "x"},)]


def test_a_move_to_a_trigger_waits_for_a_backfill_and_does_not_hide_a_lost_slot(db, url, connect):
    db.execute("INSERT INTO t SELECT generate_series(1, 10)")
    move = ("capture", "t", "--queue", "q", "--columns", "a")
    capture_from_log(url, "t", "q", "a")
    (backfiller := connect()).execute("SELECT relay.backfill('t')")
    moving = in_thread(lambda: cli(*move, url=url))
    wait_for(lambda: one(db, "SELECT count(*) FROM pg_locks WHERE NOT granted"), every=0.005)
    backfiller.commit()
    moving.result()
    assert (stored(db), one(db, "SELECT backfill_done FROM relay.captures")) == (10, True)
    capture_from_log(url, "t", "q", "a")
    db.execute("SELECT pg_drop_replication_slot(slot) FROM relay.stream")
    cli(*move, url=url)
    assert not one(db, "SELECT backfill_done FROM relay.captures")
