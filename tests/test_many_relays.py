"""Relays share the lanes, and take over from each other."""

import time
from datetime import timedelta
from uuid import uuid4

import pytest

from helpers import Traffic, assert_complete, fetch_call, fill, join, one, payloads, rows, send, states, wait_drained
from relay.store.connection import Direct
from relay.store.recording import Receipt, record_deliveries
from stack.process import wait_for
from stack.proxy import Proxy


def shares(db, queue):
    held = rows(db, "SELECT bit_count(lanes::bit(64)) FROM relay.lanes WHERE queue = %s ORDER BY 1", queue)
    return [count for (count,) in held]


def test_joins_and_clean_stops_share_evenly_and_repeat_nothing(db, url, kafka, topic, start_relay):
    relays = []
    with Traffic(url, topic) as traffic:
        for count in (1, 2, 3):
            relays.append(start_relay())
            wait_for(lambda count=count: shares(db, topic) == [60 // count] * count)
            traffic.let_pass()
        for count in (2, 1):
            assert relays.pop(0).stop(10) == 0
            wait_for(lambda count=count: shares(db, topic) == [60 // count] * count)
            traffic.let_pass()
    wait_drained(db)
    assert_complete(kafka, topic, traffic.sent)


def test_relays_with_different_routes_share_only_what_both_route(db, url, kafka, topic, start_relay):
    start_relay({"queue": "a", "topic": topic}, {"queue": "both*", "topic": topic})
    start_relay({"queue": "b*", "topic": topic})
    for number, queue in enumerate(("a", "b")):
        send(db, queue, number)
    wait_drained(db)
    with Traffic(url, "both") as traffic:
        wait_for(lambda: [shares(db, queue) for queue in ("a", "b", "both")] == [[60], [60], [30, 30]])
    wait_drained(db)
    assert sorted(payloads(kafka, topic)) == sorted([0, 1, *range(traffic.sent)])


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_another_relay_takes_over_once_the_lease_is_out(fault, db, url, kafka, topic, start_relay):
    victim, _ = start_relay(lease="2s"), start_relay(lease="2s")
    with Traffic(url, topic) as traffic:
        wait_for(lambda: shares(db, topic) == [30, 30])
        getattr(victim, fault)()
        expiry = one(db, "SELECT expires_at FROM relay.relays WHERE name LIKE %s", f"%:{victim.process.pid}")
        # By the survivor's own heartbeats, not by a clock: its first one after the expiry frees the lanes.
        wait_for(lambda: one(db, "SELECT max(expires_at) - '2.1 s'::interval > %s FROM relay.relays", expiry))
        assert one(db, "SELECT count(*) FROM relay.relays") == 1
        wait_for(lambda: shares(db, topic) == [60])
        traffic.let_pass()
        if fault == "freeze":
            victim.thaw()
            wait_for(lambda: shares(db, topic) == [30, 30])
            traffic.let_pass()
    wait_drained(db)
    assert_complete(kafka, topic, traffic.sent, duplicates=True)


def test_a_relay_that_cannot_reach_kafka_gives_up_its_lanes(db, kafka, topic, start_relay):
    start_relay(topic, bootstrap="127.0.0.1:1")
    wait_for(lambda: shares(db, topic) == [60])
    fill(db, topic, 1000)
    start_relay(topic)
    wait_drained(db)
    assert shares(db, topic) == [60]
    assert_complete(kafka, topic, 1000)


def test_a_relay_that_cannot_renew_stops_sending(connect, db, kafka, topic, start_relay):
    daemon = start_relay(topic, lease="1s")
    wait_for(lambda: shares(db, topic) == [60])
    blocker = connect()
    blocker.execute("SELECT FROM relay.relays FOR NO KEY UPDATE")
    wait_for(lambda: "lease.lapsed" in daemon.log)
    send(db, topic, 0)
    time.sleep(1)
    assert kafka.count(topic) == 0
    blocker.rollback()
    wait_drained(db)
    assert_complete(kafka, topic, 1)


def test_a_relay_that_lost_its_membership_cannot_mark_anything_delivered(db):
    send(db, "q")
    receipts = [Receipt("q", [(1, 1)], timedelta(hours=1))]
    assert not record_deliveries(Direct(db), uuid4(), receipts)
    assert states(db) == {"ready": 1}
    assert record_deliveries(Direct(db), join(db), receipts)
    assert states(db) == {"delivered": 1}


def test_a_connection_that_goes_silent_is_replaced(postgres, db, url, kafka, topic, start_relay):
    with Proxy(postgres.port) as proxy:
        start_relay(url=proxy.front(url))
        fill(db, topic, 100)
        wait_drained(db)
        proxy.silence()
        fill(db, topic, 100, start=100)
        wait_drained(db)
    assert_complete(kafka, topic, 200)


def test_a_relay_frozen_in_mid_fetch_does_not_block_ddl_for_long(db, url, connect):
    """The frozen relay is played by a connection that asks for a large page and never reads it."""
    db.execute(
        "INSERT INTO relay.outbox (queue, payload_bytes) SELECT 'q', repeat('x', 900000)::bytea FROM generate_series(1, 40)"
    )
    frozen = connect()
    frozen.pgconn.send_query(f"SELECT * FROM {fetch_call(join(db), 'q', 40, 99999999)}".encode())
    is_stuck = "SELECT count(*) FROM pg_stat_activity WHERE pid = %s AND wait_event = 'ClientWrite'"
    wait_for(lambda: one(db, is_stuck, frozen.info.backend_pid))
    db.execute("SET lock_timeout = '40s'; ALTER TABLE relay.outbox ADD COLUMN extra int")
    assert one(db, is_stuck, frozen.info.backend_pid) == 0


def test_a_row_that_an_application_has_locked_does_not_hold_up_a_handover(connect, db, topic, start_relay):
    send(db, topic)
    connect().execute("DELETE FROM relay.outbox")
    start_relay()
    fill(db, topic, 10)
    wait_drained(db, left=1)
    start_relay()
    wait_for(lambda: shares(db, topic) == [30, 30])


def test_a_long_table_lock_does_not_pile_up_connections(connect, db, topic, start_relay):
    daemon = start_relay()
    connect().execute("LOCK relay.outbox")
    wait_for(lambda: "lock timeout" in daemon.log)
    assert (
        one(db, "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")
        <= 2
    )


def test_a_relay_that_cannot_fetch_gets_out_of_the_way(db, url, kafka, topic, start_relay):
    role = f"run_{db.info.dbname}"
    db.execute(f"CREATE ROLE {role} LOGIN; SELECT relay.grant('run', '{role}')")
    start_relay(topic, url=url.replace("postgres@", f"{role}@"), lease="2s")
    start_relay(topic, lease="2s")
    wait_for(lambda: shares(db, topic) == [30, 30])
    db.execute(f"REVOKE EXECUTE ON FUNCTION relay.fetch, relay.wait_and_fetch FROM {role}")
    fill(db, topic, 1000)
    wait_drained(db)
    assert_complete(kafka, topic, 1000, duplicates=True)
