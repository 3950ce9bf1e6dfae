"""relay.Worker."""

import asyncio
import sys
import threading
import time
from contextlib import suppress

import psycopg
import pytest

import relay
from helpers import fill, one, rows, running, send, states, wait_drained, wait_states
from relay import testing
from stack.postgres import PgBouncer
from stack.process import Program, wait_for

RECORD = "INSERT INTO effects (key, number) VALUES (%s, %s)"
ONCE_AND_IN_ORDER = """
SELECT count(*), count(DISTINCT number), bool_and(rises)
FROM (SELECT number, number > lag(number) OVER (PARTITION BY key ORDER BY step) AS rises FROM effects) e
"""
PROGRAM = f"""
import sys, time, relay
worker = relay.Worker(sys.argv[1], concurrency=2)
@worker.handler("q")
def handle(tx, message):
    tx.execute({RECORD!r}, [message.key, message.payload])
    if message.key == "slow":
        print("started", flush=True)
        time.sleep(1)
worker.run()
"""


@pytest.fixture(autouse=True)
def schema(db):
    db.execute("CREATE TABLE effects (step serial, key text, number int)")
    db.execute("SELECT relay.create_queue('q', lease => '1 s', retry_initial => '10 ms', retry_max => '50 ms')")


@pytest.fixture
def worker(url):
    return relay.Worker(url, concurrency=4)


@pytest.mark.parametrize("batch", [1, 200])
def test_a_failure_rolls_back_only_that_message_and_is_retried(db, worker, caplog, batch):
    @worker.handler("q", batch=batch)
    def handle(tx, message):
        tx.execute(RECORD, [message.key, message.payload])
        if message.payload % 400 == 399 and message.attempts < 3:
            raise ValueError(f"secret\0\ud800 {message.payload}")

    fill(db, "q", 2000, keys=500)
    with running(worker):
        wait_drained(db)
    assert rows(db, ONCE_AND_IN_ORDER) == [(2000, 2000, True)]
    failed = rows(
        db, "SELECT attempts, last_error FROM relay.messages WHERE last_error LIKE 'Value%%' ORDER BY payload"
    )
    assert failed == [(3, f"ValueError: secret? {n}") for n in range(399, 2000, 400)]
    assert f"ValueError at {__file__}" in caplog.text
    assert "secret" not in caplog.text


@pytest.mark.parametrize("options", [{}, {"batch": 200}])
def test_quick_messages_share_transactions_only_if_asked(db, worker, options):
    worker.handler("q", **options)(lambda tx, message: tx.execute(RECORD, [None, message.payload]))
    fill(db, "q", 500, keys=0)
    with running(worker):
        wait_drained(db)
    assert (one(db, "SELECT count(DISTINCT xmin::text) FROM effects") == 500) == (not options)


@pytest.mark.parametrize(
    "sin", ["swallows an error", "rolls back", "commits", "raises Rollback", "returns a coroutine", "yields"]
)
def test_a_handler_whose_work_was_undone_is_not_acked(db, worker, sin):
    @worker.handler("q")
    def handle(tx, message):
        tx.execute(RECORD, [None, 1])
        if sin == "raises Rollback":
            raise psycopg.Rollback
        if sin == "commits":
            tx.commit()
        with suppress(psycopg.Error):
            tx.execute({"swallows an error": "SELECT 1 / 0", "rolls back": "ROLLBACK"}.get(sin, "SELECT 1"))
        if sin == "yields":
            return (step for step in ())
        return asyncio.sleep(0) if sin == "returns a coroutine" else None

    send(db, "q")
    with pytest.raises((psycopg.Error, psycopg.Rollback, relay.TransactionError, TypeError)):
        testing.drain(worker)
    assert (states(db), one(db, "SELECT count(*) FROM effects")) == ({"retrying": 1}, 0)


def test_concurrency_is_reached_and_bounded(db, worker):
    together, inside, most = threading.Barrier(4, timeout=20), set(), []

    @worker.handler("q")
    def handle(tx, message):
        inside.add(message.id)
        together.wait()
        most.append(len(inside))
        time.sleep(0.05)
        inside.remove(message.id)

    fill(db, "q", 12)
    with running(worker):
        wait_drained(db)
    assert (len(most), max(most)) == (12, 4)


@pytest.mark.parametrize("kind", ["transactional", "long", "long and async"])
def test_a_handler_that_outlasts_its_lease_keeps_its_message(db, worker, kind):
    calls = []

    def transactional(tx, message):
        calls.append(message.attempts)
        time.sleep(2.5)
        tx.execute(RECORD, [None, 1])

    def long(message):
        calls.append(message.attempts)
        time.sleep(2.5)
        with message.ack() as tx:
            tx.execute(RECORD, [None, 1])

    async def long_and_async(message):
        calls.append(message.attempts)
        await asyncio.sleep(2.5)
        async with message.ack() as tx:
            await tx.execute(RECORD, [None, 1])

    worker.handler("q", transactional=kind == "transactional")(locals()[kind.replace(" ", "_")])
    send(db, "q")
    with running(worker):
        wait_states(db, delivered=1)
    assert (calls, one(db, "SELECT count(*) FROM effects")) == ([1], 1)


def test_a_long_handler_that_lost_its_message_rolls_back(db, worker):
    @worker.handler("q", transactional=False)
    def handle(message):
        db.execute("SELECT relay.ack(%s)", [message.lease_token])
        with message.ack() as tx:
            tx.execute(RECORD, [None, 1])

    send(db, "q")
    with pytest.raises(relay.LeaseLostError):
        testing.drain(worker)
    assert one(db, "SELECT count(*) FROM effects") == 0


def test_arun_uses_the_applications_event_loop(db, worker):
    async def application():
        got = asyncio.Queue()

        @worker.handler("q")
        async def handle(tx, message):
            await relay.asend(tx, "out", message.payload + 1)
            await got.put(asyncio.get_running_loop())

        task = asyncio.create_task(worker.arun())
        send(db, "q", 1)
        assert await got.get() is asyncio.get_running_loop()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(application())
    assert rows(db, "SELECT queue, payload FROM relay.outbox") == [("out", 2)]


def test_it_reconnects(db, worker):
    worker.handler("q")(lambda tx, message: tx.execute(RECORD, [message.key, message.payload]))
    others = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with running(worker):
        for start in (0, 100, 200):
            fill(db, "q", 100, keys=10, start=start)
            db.execute(others)
            wait_drained(db)
    assert rows(db, ONCE_AND_IN_ORDER) == [(300, 300, True)]


def test_mistakes_are_named_at_the_start(url, worker, new_database):
    with pytest.raises(relay.ConfigError, match="no handler"):
        worker.run()
    worker.handler("undeclared")(print)
    with pytest.raises(relay.ConfigError, match=r"relay.create_queue\('undeclared'\)"):
        worker.run()
    bare = relay.Worker(new_database(migrated=False))
    bare.handler("q")(print)
    with pytest.raises(relay.SchemaError, match="relay migrate"):
        testing.drain(bare)


def test_sigterm_lets_a_handler_finish(db, url):
    send(db, "q", 1, "slow")
    send(db, "q", 2, "slow")
    with Program(sys.executable, "-c", PROGRAM, url) as program:
        wait_for(lambda: "started" in program.log)
        assert program.stop() == 0
    assert states(db) == {"delivered": 1, "ready": 1}


def test_the_assertion_helpers_fail_when_they_should(connect):
    tx = connect()
    relay.send(tx, "q", {"a": 1.5}, key=7)
    relay.send(tx, "q", b"\xff")
    testing.assert_sent(tx, "q", {"a": 1.5}, key=7)
    testing.assert_sent(tx, "q", b"\xff")
    with pytest.raises(AssertionError, match="found 0 among 2 sent\n  key='7'"):
        testing.assert_sent(tx, "q", {"a": 2})
    with pytest.raises(AssertionError, match="expected 0"):
        testing.assert_not_sent(tx, "q", key=7)


def test_a_handler_that_is_run_again_gets_the_message_as_it_was_sent(db, worker):
    @worker.handler("q", batch=200)
    def handle(tx, message):
        message.payload["amount"] *= 100
        tx.execute(RECORD, [None, message.payload["amount"] + len(message.headers)])
        message.headers["seen"] = 1
        assert message.payload["n"] % 50 or message.attempts > 1

    with db.transaction():
        relay.send_many(db, [relay.Outgoing("q", {"amount": 10, "n": n}) for n in range(1, 500)])
    with running(worker):
        wait_drained(db)
    assert rows(db, "SELECT number, count(*) FROM effects GROUP BY 1") == [(1000, 499)]


def test_a_connection_closed_while_idle_costs_no_attempt(db, worker):
    worker.handler("q")(lambda tx, message: None)
    with running(worker):
        for _ in range(2):
            send(db, "q")
            wait_drained(db)
            db.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE datname = current_database() AND query LIKE '%COMMIT'"
            )
    assert rows(db, "SELECT attempts FROM relay.messages") == [(1,), (1,)]


def test_drain_takes_scheduled_messages_in_order_of_time(db, worker):
    handled = []
    worker.handler("q")(lambda tx, message: handled.append(message.payload))
    with db.transaction():
        for days in (30, 1):
            relay.send(db, "q", days, key="k", delay=days * 86400)
    testing.drain(worker, scheduled=True)
    assert handled == [1, 30]


@pytest.mark.parametrize("pooled", [False, True])
def test_statements_are_prepared_only_on_a_direct_connection(pooled, postgres, db, url, stack):
    worker = relay.Worker(stack.enter_context(PgBouncer(postgres)).front(url) if pooled else url, concurrency=4)
    count = "INSERT INTO effects (number) SELECT count(*) FROM pg_prepared_statements"
    worker.handler("q")(lambda tx, message: tx.execute(count))
    fill(db, "q", 300)
    with running(worker):
        wait_drained(db)
    assert rows(db, "SELECT count(*), max(number) = 0 FROM effects") == [(300, pooled)]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_setting_does_not_reach_the_next_message(db, url, is_async):
    worker = relay.Worker(url, concurrency=1)
    leaking = """INSERT INTO effects (key) SELECT concat(current_setting('app.tenant', true));
                 SET app.tenant = 'first'"""

    async def handle(tx, message):
        await tx.execute(leaking)

    worker.handler("q")(handle if is_async else lambda tx, message: tx.execute(leaking))
    fill(db, "q", 3)
    with running(worker):
        wait_drained(db)
    assert rows(db, "SELECT key FROM effects") == [("",)] * 3
