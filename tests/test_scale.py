"""A large backlog costs no memory, and the plans hold whatever the statistics say."""

import pytest

from helpers import assert_complete, fetch_call, fill, join, one, payloads, send, wait_drained
from stack.process import wait_for


@pytest.mark.soak
def test_a_million_messages_wait_and_then_drain_in_bounded_memory(db, kafka, topic, start_relay):
    """They wait behind a missing topic, then behind a bad key, while other messages flow."""
    late = f"{topic}-late"
    db.execute("SELECT relay.send(%s, payload_bytes => %s, key => 'k0')", [late, b" " * 999_000])
    fill(db, late, 1_000_000, keys=1)
    daemon = start_relay({"queue": "*", "retry": {"initial": "100ms", "max": "1s"}})
    fault = "SELECT fault::text FROM relay.outbox WHERE due_at IS NOT NULL"
    wait_for(lambda: db.execute(fault).fetchall() == [("topic",)])
    send(db, topic, "flows")
    wait_for(lambda: payloads(kafka, topic) == ["flows"])

    kafka.create_topic(late, config={"max.message.bytes": "990000"})
    wait_for(lambda: db.execute(fault).fetchall() == [("message",)])
    send(db, late, 1_000_000, "other")
    wait_for(lambda: kafka.count(late) == 1)

    db.execute("DELETE FROM relay.outbox WHERE due_at IS NOT NULL")
    wait_for(lambda: kafka.count(late) > 1_000_000, timeout=120, every=0.5)
    wait_drained(db)
    assert daemon.peak_mib() < 100
    assert_complete(kafka, late, 1_000_001)


def test_large_messages_drain_in_bounded_memory(db, kafka, topic, start_relay):
    db.execute(
        "INSERT INTO relay.outbox (queue, key, payload_bytes) "
        "SELECT %s, n, repeat('x', 500000)::bytea FROM generate_series(1, 500) n",
        [topic],
    )
    daemon = start_relay(kafka={"compression.type": "lz4"})
    wait_drained(db)
    assert kafka.count(topic) == 500
    assert daemon.peak_mib() < 130


def rows_read(db, statement, *parameters):
    """How many rows and index entries of the outbox a statement reads: a measure of work that needs no clock."""
    counter = (
        "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class "
        "WHERE relnamespace = 'relay'::regnamespace AND relkind IN ('r', 'i')"
    )
    with db.transaction():
        before = one(db, counter)
        db.execute(statement, parameters or None)
        return one(db, counter) - before


@pytest.mark.parametrize("statistics", ["none", "stale", "fresh"])
def test_each_operation_reads_only_its_own_rows(db, statistics):
    db.execute("ALTER TABLE relay.outbox SET (autovacuum_enabled = false); SELECT relay.create_queue('pull')")
    me, lanes = join(db), 2**60 - 1
    operations = [
        f"SELECT {fetch_call(me, 'push', 10, 9999)}",
        f"SELECT relay.review('{{push}}', '{{{lanes}}}', 10, 9999)",
        f"SELECT relay.record_deliveries('{me}', '{{push}}', ARRAY['{{[5,7]}}'::int8multirange], '{{3}}', '{{60}}')",
        "SELECT relay.archive_receipts(NULL, '0')",
        f"SELECT relay.record_failures('{me}', '{{push}}', '{{8000}}', '{{message}}', '{{rejected}}', '{{bad}}', '1s', '1s', NULL)",
        f"SELECT relay.claim_lanes('{me}', '{{push}}', '{{1}}', '{{0}}')",
        "SELECT relay.cleared('{push}', '{7000}')",
        "SELECT relay.discover('{push}', 10)",
        "SELECT relay.mend_numbering()",
        "SELECT relay.promote_all('{push}')",
        "SELECT relay.cancel(gen_random_uuid()), relay.cancel(queue => 'pull', key => 'absent')",
        "SELECT relay.renew(lease_token), relay.ack(lease_token) FROM relay.receive('pull', 3)",
        "SELECT relay.nack(lease_token) FROM relay.receive('pull', 3)",
    ]
    if statistics == "stale":
        db.execute("VACUUM ANALYZE")
    for _ in range(6):  # plans are cached while the outbox is nearly empty
        send(db, "pull", key="warm")
        for operation in operations:
            db.execute(operation)
    fill(db, "push", 10_000)
    fill(db, "pull", 10_000, keys=10_000)
    db.execute(
        "INSERT INTO relay.outbox (queue, key, payload, deliver_at) "
        "SELECT queue, n, '1', now() + '1 day' FROM unnest('{push,pull}'::text[]) queue, generate_series(1, 5000) n"
    )
    if statistics == "fresh":
        db.execute("ANALYZE")
    work = {operation: rows_read(db, operation) for operation in operations}
    assert {operation: read for operation, read in work.items() if read > 300} == {}


def test_receive_does_not_walk_over_a_hot_key_or_what_an_old_snapshot_keeps(db, connect):
    db.execute("SELECT relay.create_queue('q', lease => '1 hour')")
    report = connect()
    report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    fill(db, "q", 5000, keys=1)
    fill(db, "q", 5000, keys=0)
    for _ in range(5):
        db.execute("SELECT relay.ack(array_agg(lease_token)) FROM relay.receive('q', 1000) WHERE key IS NULL")
    fill(db, "q", 5000, keys=0)
    wait_for(lambda: rows_read(db, "SELECT relay.ack(lease_token) FROM relay.receive('q')") < 100, timeout=20)


@pytest.mark.soak
def test_twenty_thousand_queues_drain_and_are_then_closed(db, kafka, topic, start_relay):
    db.execute("INSERT INTO relay.outbox (queue, payload) SELECT 'q' || n, to_json(n) FROM generate_series(0, 19999) n")
    daemon = start_relay({"queue": "*", "topic": topic}, lease="2s")
    wait_drained(db)
    wait_for(lambda: one(db, "SELECT count(*) FROM relay.lanes") == 0)
    send(db, "q7", 20_000)
    wait_drained(db)
    assert_complete(kafka, topic, 20_001)
    assert "WARNING" not in daemon.log


def test_archived_receipts_cost_a_waiting_message_nothing(db, connect):
    fill(db, "q", 200)
    connect().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.execute(
        "INSERT INTO relay.receipts SELECT now(), '1 s', n, n, 1, false, 'q', int8multirange(int8range(n, n + 1)) "
        "FROM generate_series(201, 20000) n; DELETE FROM relay.receipts"
    )
    [plan] = one(db, "EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT count(*) FROM relay.undelivered")
    assert plan["Plan"]["Shared Hit Blocks"] < 200 * 6


def test_thousands_of_missing_topics_do_not_stop_a_healthy_queue(db, kafka, topic, start_relay):
    db.execute(
        "INSERT INTO relay.outbox (queue, payload) SELECT 'no' || n % 8000, '1' FROM generate_series(1, 24000) n"
    )
    start_relay()
    for start in (0, 100, 200):
        fill(db, topic, 100, start=start)
        wait_drained(db, left=24_000)
    wait_for(lambda: one(db, "SELECT count(*) FROM relay.outbox WHERE cause = 'missing_topic'") >= 8000, every=0.5)
    assert_complete(kafka, topic, 300)
