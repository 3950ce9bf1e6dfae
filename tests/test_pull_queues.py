"""Pull queues in SQL. Races are scripted on two connections."""

import resource
import selectors
from datetime import timedelta

import psycopg
import pytest
from psycopg import pq

from helpers import fill, in_thread, one, rows, send, states, wait_blocked, waiting
from stack.postgres import PgBouncer
from stack.process import wait_for


@pytest.fixture(autouse=True)
def queue(db):
    db.execute("SELECT relay.create_queue('q', lease => '1 hour', retry_initial => '1 ms', retry_max => '1 ms')")


def receive(db, most=1, lease=None):
    """Each payload with its token."""
    return dict(rows(db, "SELECT payload, lease_token FROM relay.receive('q', %s, %s)", most, lease))


def expired(db, payload=0, key=None):
    """Sends a message and returns the token of a lease on it that has run out."""
    send(db, "q", payload, key)
    [token] = receive(db, lease="1 ms").values()
    db.execute("SELECT pg_sleep(0.005)")
    return token


def ack(db, token):
    db.execute("SELECT relay.ack(%s)", [token])


def assert_lease_lost(action, *arguments):
    with pytest.raises(psycopg.Error, match="the lease is lost") as raised:
        action(*arguments)
    assert raised.value.sqlstate == "RL001"


def test_an_ack_commits_with_the_receivers_writes_and_only_once(db, connect):
    id = one(db, """SELECT relay.send('q', '{"a": 1}', 'k', '{"h": 2}')""")
    [message] = rows(
        db,
        "SELECT id, key, payload, headers, attempts, lease_expires_at > now() + '59 min', lease_token FROM relay.receive('q')",
    )
    assert message[:-1] == (id, "k", {"a": 1}, {"h": 2}, 1, True)
    receiver = connect()
    ack(receiver, message[-1])
    receiver.rollback()
    assert states(db) == {"leased": 1}
    ack(receiver, str(message[-1]))
    receiver.commit()
    assert states(db) == {"delivered": 1}
    assert_lease_lost(ack, db, message[-1])


def test_one_of_a_key_at_a_time_in_order_and_keyless_ones_in_parallel(db):
    fill(db, "q", 6, keys=2)
    fill(db, "q", 3, keys=0, start=6)
    leased = receive(db, 100)
    assert list(leased) == [0, 1, 6, 7, 8]
    assert (receive(db, 100), states(db)) == ({}, {"leased": 5, "blocked": 4})
    db.execute("SELECT relay.nack(%s, '0')", [leased[1]])
    ack(db, leased[0])
    assert sorted(receive(db, 100)) == [1, 2]


@pytest.mark.parametrize(
    "removal",
    [
        "DELETE FROM relay.outbox WHERE seq = 1",
        "UPDATE relay.outbox SET queue = 'elsewhere' WHERE seq = 1",
        "UPDATE relay.outbox SET deliver_at = now() + '1 day' WHERE seq = 1",
        """SELECT relay.act('discard', '{"state": "leased"}')""",
    ],
)
def test_a_key_moves_on_however_its_first_message_leaves(db, removal):
    fill(db, "q", 3, keys=1)
    [token] = receive(db, 9).values()
    db.execute(removal)
    assert list(receive(db, 9)) == [1]
    assert_lease_lost(ack, db, token)


def test_receivers_in_open_transactions_never_block_each_other(db, connect):
    fill(db, "q", 4, keys=2)
    first, second = connect(), connect(options="-c statement_timeout=5s")
    assert list(receive(first)) == [0]
    [(payload, token)] = receive(second, 5).items()
    second.commit()
    assert payload == 1
    assert receive(first, 5) == {}
    ack(second, token)
    second.commit()
    assert list(receive(second, 5)) == [3]


def test_an_ack_during_a_receive_that_parks_the_next_message_loses_no_wakeup(db, connect):
    send(db, "q", 0, "k")
    [token] = receive(db).values()
    send(db, "q", 1, "k")
    parker = connect()
    assert receive(parker) == {}
    ack(db, token)
    assert receive(db) == {}
    parker.commit()
    assert list(receive(db)) == [1]


@pytest.mark.parametrize("lease_committed", [False, True])
def test_a_late_commit_never_gives_a_key_two_leases(db, connect, lease_committed):
    slow, receiver = connect(), connect()
    send(slow, "q", "late", "k")
    send(db, "q", "early", "k")
    [token] = receive(receiver).values()
    if lease_committed:
        receiver.commit()
    slow.commit()
    send(db, "q", "other", "o")
    assert list(receive(db, 5)) == ["other"]
    ack(receiver, token)
    receiver.commit()
    assert list(receive(db, 5)) == ["late"]


def test_the_floor_waits_for_an_open_sender(db, connect):
    slow = connect()
    send(slow, "q", "late")
    for _ in range(6):
        send(db, "q")
        ack(db, receive(db)[0])
        db.execute("SELECT pg_sleep(0.06)")
    slow.commit()
    assert list(receive(db)) == ["late"]


def test_an_ack_after_the_lease_ran_out_wins_if_it_comes_first(db, connect):
    token, late = expired(db), connect()
    ack(late, token)
    assert receive(db) == {}
    late.commit()
    assert states(db) == {"delivered": 1}


@pytest.mark.parametrize("action", ["ack", "renew", "nack"])
@pytest.mark.parametrize("takeover", ["commit", "rollback"])
def test_against_a_takeover_that_is_under_way(db, connect, action, takeover):
    token, taker, late = expired(db), connect(), connect()
    assert list(receive(taker)) == [0]
    acting = in_thread(late.execute, f"SELECT relay.{action}(%s)", [token])
    wait_blocked(db, late)
    getattr(taker, takeover)()
    if takeover == "commit":
        assert_lease_lost(acting.result)
    else:
        assert acting.result().rowcount == 1


def test_a_renewal_that_comes_first_stops_a_takeover(db, connect):
    token, renewer = expired(db), connect()
    until = one(renewer, "SELECT relay.renew(%s, '9 hours') - now()", token)
    assert receive(db) == {}
    renewer.commit()
    assert (receive(db), states(db)) == ({}, {"leased": 1})
    assert timedelta(hours=9) <= until < timedelta(hours=9, minutes=1)


def test_cancel_against_receive(db, connect):
    id, canceller, receiver = send(db, "q"), connect(), connect()
    assert one(canceller, "SELECT relay.cancel(%s)", id) == 1
    assert receive(db) == {}
    canceller.rollback()
    assert list(receive(receiver)) == [0]
    cancelling = in_thread(one, canceller, "SELECT relay.cancel(%s)", id)
    wait_blocked(db, canceller)
    receiver.commit()
    assert cancelling.result() == 0


def test_batches_are_acked_and_renewed_whole_or_not_at_all(db):
    fill(db, "q", 5)
    tokens = list(receive(db, 5).values())
    assert one(db, "SELECT relay.renew(%s, '2 hours') > now() + '119 min'", tokens)
    ack(db, tokens[:2])
    assert_lease_lost(ack, db, tokens[1:])
    ack(db, [str(token) for token in tokens[2:]])
    assert states(db) == {"delivered": 5}


def test_a_message_comes_back_with_backoff(db):
    db.execute("SELECT relay.create_queue('q', retry_initial => '1 hour', retry_max => '3 hours')")
    wait_in_hours = "SELECT ceil(date_part('epoch', retry_at - now()) / 3600), state, last_error FROM relay.messages"
    expired(db)
    assert (receive(db), rows(db, wait_in_hours)) == ({}, [(1, "retrying", None)])
    for hours in (2, 3, 3):
        db.execute("""SELECT relay.act('retry', '{"queue": "q"}')""")
        db.execute("SELECT relay.nack(%s, error => repeat('e', 5000))", [receive(db)[0]])
        assert rows(db, wait_in_hours) == [(hours, "retrying", "e" * 1000)]


@pytest.mark.parametrize("ending", ["crash", "nack"])
def test_max_attempts(db, ending):
    db.execute("SELECT relay.create_queue('q', retry_initial => '1 ms', max_attempts => 2)")
    fill(db, "q", 2, keys=1)
    for _ in range(2):
        token = receive(db, 5, "1 ms")[0]
        if ending == "nack":
            db.execute("SELECT relay.nack(%s)", [token])
        db.execute("SELECT pg_sleep(0.01)")
    assert list(receive(db, 5)) == [1]
    assert rows(db, "SELECT payload, attempts FROM relay.messages WHERE state = 'dead'") == [(0, 2)]


def test_a_scheduled_message_holds_nothing_back_and_is_never_early(db):
    db.execute("SELECT relay.send('q', '1', 'k', deliver_at => now() + '300 ms'), relay.send('q', '0', 'k')")
    ack(db, receive(db, 5)[0])
    assert wait_for(lambda: rows(db, "SELECT clock_timestamp() >= deliver_at FROM relay.receive('q')")) == [(True,)]


def test_declaring_and_dropping(db, connect):
    with pytest.raises(psycopg.Error, match=r"relay.create_queue\('new'\)"):
        db.execute("SELECT relay.receive('new')")
    slow = connect()
    send(db, "new", 0, "k")
    send(slow, "new", 1)
    db.execute("SELECT relay.create_queue('new', keep_delivered => '0')")
    slow.commit()
    leased = rows(db, "SELECT payload, lease_token FROM relay.receive('new', 5)")
    assert [payload for payload, _ in leased] == [0, 1]
    ack(db, leased[0][1])
    with pytest.raises(psycopg.Error, match="still has messages"):
        db.execute("SELECT relay.drop_queue('new')")
    assert (one(db, "SELECT relay.drop_queue('new', force => true)"), states(db)) == (1, {})


@pytest.mark.parametrize(
    "call",
    ["receive('q', 0)", "receive('q', 1, '-1 s')", "create_queue('')", "create_queue('x', max_attempts => 0)"],
)
def test_bad_arguments(db, call):
    with pytest.raises(psycopg.DataError, match="must be"):
        db.execute(f"SELECT relay.{call}")


def test_receiving_prunes_history_where_no_daemon_runs(db):
    db.execute("SELECT relay.create_queue('q', keep_delivered => '1 ms')")
    send(db, "q")
    ack(db, receive(db)[0])
    wait_for(lambda: receive(db) == states(db) == {})


def test_a_thousand_receivers_through_pgbouncer(postgres, db, url):
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, hard := resource.getrlimit(resource.RLIMIT_NOFILE)[1]), hard))
    db.execute("CREATE TABLE done (step serial, key text, number int UNIQUE)")
    fill(db, "q", 5000, keys=500)
    work = (
        b"INSERT INTO done (key, number) SELECT key, payload::text::int FROM relay.receive('q'), relay.ack(lease_token)"
    )
    with PgBouncer(postgres, pool_size=20) as bouncer, selectors.DefaultSelector() as selector:
        clients = [pq.PGconn.connect(bouncer.front(url).encode()) for _ in range(1000)]
        for client in clients:
            selector.register(client.socket, selectors.EVENT_READ, client)
            client.send_query(work)
        while waiting(db):
            for ready, _ in selector.select(1):
                while result := ready.data.get_result():
                    assert result.status == pq.ExecStatus.COMMAND_OK, result.error_message
                ready.data.send_query(work)
        for client in clients:
            client.finish()
    in_order = "SELECT count(*), bool_and(ok) FROM (SELECT number > lag(number) OVER (PARTITION BY key ORDER BY step) ok FROM done) x"
    assert rows(db, in_order) == [(5000, True)]


def test_a_message_promoted_and_parked_in_one_open_transaction_is_woken(db, connect):
    send(db, "q", 0, "k")
    [token] = receive(db).values()
    db.execute("SELECT relay.send('q', '1', 'k', deliver_at => clock_timestamp() + '5 ms'); SELECT pg_sleep(0.01)")
    parker = connect()
    assert receive(parker) == {}
    ack(db, token)
    assert receive(db) == {}
    parker.commit()
    assert list(receive(db)) == [1]


def test_a_message_sent_while_the_queue_was_declared_is_not_overtaken(db, connect):
    slow, adopter = connect(), connect()
    send(slow, "new", 0, "k")
    db.execute("SELECT relay.create_queue('new')")
    slow.commit()
    send(db, "new", 1, "k")
    adopter.execute("SELECT relay.adopt('new', 1)")
    assert rows(db, "SELECT payload FROM relay.receive('new')") == []
    adopter.commit()
    assert rows(db, "SELECT payload FROM relay.receive('new')") == [(0,)]


def test_a_message_sent_while_the_queue_was_dropped_shows_in_status(db, connect):
    send(slow := connect(), "q")
    db.execute("SELECT relay.drop_queue('q')")
    slow.commit()
    assert "dropped_queue" in [problem["kind"] for problem in one(db, "SELECT relay.status()")["problems"]]


def test_an_open_receive_holds_back_no_scheduled_message_of_another_queue(db, connect):
    db.execute("SELECT relay.create_queue('other')")
    db.execute(
        "SELECT relay.send(q, '1', n::text, deliver_at => clock_timestamp() + '5 ms') "
        "FROM unnest('{q,other}'::text[]) q, generate_series(1, 200) n; SELECT pg_sleep(0.01)"
    )
    connect().execute("SELECT relay.receive('other', 200)")
    assert one(db, "SELECT count(*) FROM relay.receive('q', 200)") == 200
