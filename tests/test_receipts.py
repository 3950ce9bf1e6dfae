"""A message under a receipt is delivered, whatever has become of its row."""

import json
import time
from datetime import timedelta

import psycopg
import pytest

from helpers import (
    QUICK,
    assert_complete,
    cli,
    fill,
    in_thread,
    join,
    one,
    payloads,
    problems,
    rows,
    send,
    states,
    wait_drained,
    wait_states,
    waiting,
)
from relay.delivery import archiver
from relay.delivery.outcomes import cut_into_receipts
from relay.store.connection import Direct
from relay.store.recording import Receipt, record_deliveries
from stack.process import wait_for


def deliver(db, where="true", keep=timedelta(hours=1)):
    """Writes receipts as a relay would, with no archiver behind it."""
    chosen = rows(db, f"SELECT queue, array_agg(seq) FROM relay.undelivered WHERE {where} GROUP BY 1")
    receipts = [Receipt(queue, runs, keep) for queue, seqs in chosen for runs in cut_into_receipts(seqs)]
    me = join(db)
    assert record_deliveries(Direct(db), me, receipts)
    db.execute("SELECT relay.leave(%s)", [me])


def archive(db):
    archiver.archive_all(Direct(db), until=float("inf"))


def everything(db):
    return rows(db, "SELECT * FROM relay.messages ORDER BY seq")


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_locked_row_does_not_bring_a_deleted_key_back(ending, connect, db, kafka, start_relay):
    topic = kafka.create_topic(partitions=1)
    first = send(db, topic, "value", "k")
    db.execute("SELECT relay.send(%s, key => 'k', tombstone => true)", [topic])
    app = connect()
    app.execute("SELECT FROM relay.outbox WHERE id = %s FOR UPDATE", [first])
    daemon = start_relay(lease="1s")
    wait_drained(db, left=1)
    assert (states(db), problems(db)) == ({"delivered": 2}, [])
    getattr(daemon, ending)()
    start_relay(lease="1s")
    send(db, topic, "other", "j")
    wait_states(db, delivered=3)
    app.rollback()
    wait_drained(db)
    assert [record.value() for record in kafka.read(topic)] == [b'"value"', None, b'"other"']
    assert states(db) == {"delivered": 3}


def test_the_view_shows_a_message_the_same_before_and_after_it_is_archived(db, connect):
    fill(db, "q", 900, keys=3)
    fill(db, "unkept", 10)
    db.execute("SELECT relay.send('q', key => 'k', tombstone => true, headers => '{\"a\": 1}')")
    deliver(db, "queue = 'q' AND seq % 3 <> 0")
    deliver(db, "queue = 'unkept'", keep=timedelta(0))
    before = everything(db)
    assert states(db) == {"delivered": 601, "ready": 300}
    app = connect()
    app.execute("SELECT FROM relay.outbox WHERE seq IN (1, 5, 905) FOR SHARE")
    archive(db)
    assert (everything(db), waiting(db)) == (before, 303)
    app.rollback()
    archive(db)
    assert (everything(db), waiting(db), one(db, "SELECT count(*) FROM relay.receipts")) == (before, 300, 0)


def test_update_and_delete_pass_by_a_delivered_message(db):
    fill(db, "q", 4)
    deliver(db, "seq <= 2")
    changes = (
        "UPDATE relay.outbox SET payload = '9'",
        "UPDATE relay.outbox SET queue = 'r'",
        "DELETE FROM relay.outbox",
    )
    assert [db.execute(change).rowcount for change in changes] == [2, 2, 2]
    archive(db)
    assert rows(db, "SELECT queue, payload, state FROM relay.messages") == [("q", n, "delivered") for n in (0, 1)]


def test_a_pull_queue_does_not_adopt_what_was_delivered(db):
    fill(db, "q", 3, keys=1)
    deliver(db, "seq <= 2")
    db.execute("SELECT relay.create_queue('q')")
    assert rows(db, "SELECT payload, relay.ack(lease_token) FROM relay.receive('q', 5)") == [(2, "")]
    assert one(db, "SELECT relay.drop_queue('q')") == 0
    assert states(db) == {"delivered": 3}


def test_every_command_treats_it_as_delivered(db, url, connect):
    ids = [send(db, "q", number, "k") for number in range(4)]
    db.execute(
        "UPDATE relay.outbox SET attempts = 1, fault = 'topic', last_error = 'over', due_at = now() WHERE seq = 1"
    )
    deliver(db, "seq <= 3")
    app = connect()
    app.execute("SELECT FROM relay.outbox WHERE seq = 2 FOR UPDATE")

    status = json.loads(cli("status", "--json", url=url, code=1))
    [queue] = status["queues"]
    assert {state: n for state, n in queue["counts"].items() if n} == {"ready": 1}
    assert (queue["delivered_per_second"], [p["kind"] for p in status["problems"]]) == (0.3, ["no_relay"])
    listed = json.loads(cli("list", "--json", url=url))
    assert [(m["payload"], m["state"]) for m in listed] == [(3, "ready"), *((n, "delivered") for n in (2, 1, 0))]
    assert json.loads(cli("show", ids[1], "--json", url=url))["delivered_at"]
    assert "Nothing to retry" in cli("retry", "--queue", "q", "--yes", url=url)
    assert "Moved 1 message." in cli("move", "--queue", "q", "--to", "r", "--yes", url=url)
    assert "Nothing to discard" in cli("discard", "--queue", "q", "--yes", url=url)
    assert "Replayed 3 messages" in cli("replay", "--queue", "q", "--to", "s", "--yes", url=url)
    assert rows(db, "SELECT payload FROM relay.outbox WHERE queue = 's' ORDER BY seq") == [(0,), (1,), (2,)]

    purging = in_thread(lambda: cli("purge", "--queue", "q", "--yes", url=url))
    wait_for(lambda: one(db, "SELECT count(*) FROM pg_locks WHERE NOT granted"))
    app.rollback()
    assert "Purged 3 messages" in purging.result()
    assert (
        rows(db, "SELECT FROM relay.outbox WHERE queue = 'q' UNION ALL SELECT FROM relay.messages WHERE queue = 'q'")
        == []
    )


def test_the_backlog_is_counted_behind_many_receipts(db):
    fill(db, "q", 30_000, keys=0)
    db.execute("UPDATE relay.outbox SET attempts = 1, fault = 'message', due_at = now() WHERE seq = 15000")
    deliver(db, "seq <= 29990 AND seq <> 15000")
    assert dict(rows(db, "SELECT state, count FROM relay.backlog(200)")) == {"retrying": 1, "ready": 10}


def test_a_relay_that_takes_over_passes_by_the_receipts(connect, db, kafka, topic, start_relay):
    fill(db, topic, 100_000, keys=10)
    deliver(db, "key <> 'k3' AND seq <= 90000")
    blocker = connect()
    blocker.execute("SELECT FROM relay.receipts FOR UPDATE")  # so that none is archived
    start_relay()
    wait_drained(db, left=81_000)
    assert sorted(payloads(kafka, topic)) == [n for n in range(100_000) if n % 10 == 3 or n >= 90_000]


def test_a_retry_that_got_through_frees_its_key_before_it_is_archived(connect, db, kafka, start_relay):
    topic = kafka.create_topic(partitions=1, config={"max.message.bytes": "4000"})
    bad = send(db, topic, "x" * 5000, "k")
    send(db, topic, "next", "k")
    start_relay({"queue": "*", "retry": QUICK})
    wait_states(db, retrying=1, blocked=1)
    connect().execute("SELECT FROM relay.outbox WHERE id = %s FOR UPDATE", [bad])
    wait_for(lambda: "failing_while_locked" in problems(db))
    kafka.configure_topic(topic, "max.message.bytes", 100_000)
    wait_states(db, delivered=2)
    wait_for(lambda: problems(db) == [])
    assert payloads(kafka, topic) == ["x" * 5000, "next"]


def test_the_archiver_gives_way_to_a_drain_but_not_for_ever(db):
    fill(db, "q", 10)
    deliver(db, "seq <= 5")
    db.execute("UPDATE relay.receipts SET delivered_at = delivered_at - interval '11 s'")
    deliver(db)
    is_draining = True
    housekeeper = archiver.Archiver(lambda: is_draining)
    housekeeper.step(Direct(db))
    assert waiting(db) == 5
    is_draining = False
    housekeeper.step(Direct(db))
    assert waiting(db) == 0


@pytest.mark.parametrize("lock", ["REINDEX TABLE relay.seen", "LOCK relay.history"])
def test_housekeeping_that_is_locked_out_delays_nothing(lock, connect, db, kafka, topic, start_relay):
    db.execute("SELECT relay.create_queue('pull')")
    app = connect()
    app.execute(lock)
    daemon = start_relay(lease="1s")
    for start in range(0, 400, 100):  # for longer than the lease, and than the time between two prunings
        fill(db, topic, 100, start=start)
        wait_for(lambda start=start: kafka.count(topic) == start + 100)
        time.sleep(1)
    assert rows(db, "SELECT relay.receive('pull')") == []
    [problem] = [p for p in one(db, "SELECT relay.status()")["problems"] if p["kind"] == "table_locked"]
    assert (problem["pid"], problem["tables"]) == (app.info.backend_pid, [lock.split()[-1]])
    app.rollback()
    wait_drained(db)
    assert "lease.lapsed" not in daemon.log
    assert_complete(kafka, topic, 400)


def test_a_delivered_row_that_is_copied_back_is_delivered_again(db, kafka, topic, start_relay):
    send(db, topic, 0, "k")
    db.execute("CREATE TABLE saved AS TABLE relay.outbox")
    start_relay()
    for _ in range(2):
        wait_drained(db)
        db.execute("INSERT INTO relay.outbox TABLE saved")
    send(db, topic, 1, "j")
    wait_drained(db)
    assert (sorted(payloads(kafka, topic)), states(db), problems(db)) == ([0, 0, 0, 1], {"delivered": 4}, [])
    assert "Replayed 4" in cli("replay", "--queue", topic, "--to", "other", "--yes", url=db.info.dsn)


def test_rows_that_are_copied_back_around_a_locked_one_get_a_receipt_of_their_own(db, connect):
    fill(db, "q", 3)
    db.execute("CREATE TABLE saved AS TABLE relay.outbox")
    deliver(db)
    connect().execute("SELECT FROM relay.outbox WHERE seq = 2 FOR UPDATE")
    archive(db)
    db.execute("INSERT INTO relay.outbox SELECT * FROM saved WHERE seq <> 2")
    deliver(db)
    assert states(db) == {"delivered": 5}


@pytest.mark.parametrize("change", ["UPDATE relay.outbox SET payload = '9'", "DELETE FROM relay.outbox"])
def test_a_snapshot_from_before_the_delivery_cannot_change_the_message(change, db, connect):
    fill(db, "q", 2)
    app = connect()
    app.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    deliver(db, "seq = 1")
    assert app.execute(f"{change} WHERE seq = 2").rowcount == 1
    with pytest.raises(psycopg.errors.SerializationFailure):
        app.execute(f"{change} WHERE seq = 1")


def test_no_receipt_outlives_a_truncate(db):
    fill(db, "q", 2)
    deliver(db)
    db.execute("TRUNCATE relay.outbox; ALTER SEQUENCE relay.seq RESTART")
    fill(db, "q", 2)
    assert states(db) == {"ready": 2}
