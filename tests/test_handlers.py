"""One message's failure, hang or crash costs no other anything."""

import asyncio
import sys
import threading
import time

import pytest

import relay
from helpers import cli, fill, get, one, problems, rows, running, send, states, wait_drained, wait_states
from relay import testing
from stack.process import Program, free_port, wait_for
from stack.proxy import Proxy

APPLICATION = """
import os, time, relay
worker = relay.Worker(os.environ["URL"])
@worker.handler("q")
def handle(tx, message):
    tx.execute("INSERT INTO effects VALUES (%s)", [message.id])
    print("began", flush=True)
    if message.key == "poison":
        time.sleep(0.2)
        os._exit(9)
    if message.key == "fails":
        raise ValueError("no")
    time.sleep(float(os.environ["TAKES"]))
"""


@pytest.fixture(autouse=True)
def schema(db):
    db.execute("CREATE TABLE effects (id text PRIMARY KEY)")
    declare(db)


def declare(db, name="q", max_attempts=None):
    db.execute("SELECT relay.create_queue(%s, '1 s', '10 ms', '50 ms', %s)", [name, max_attempts])


@pytest.fixture
def worker(url):
    return relay.Worker(url, concurrency=4)


@pytest.fixture
def start_worker(url, tmp_path, stack):
    (tmp_path / "application.py").write_text(APPLICATION)

    def start(*options, takes=0, url=url):
        command = (sys.executable, "-m", "relay", "worker", "application:worker", *options)
        path = f"{tmp_path}:{':'.join(sys.path)}"
        return stack.enter_context(Program(*command, URL=url, TAKES=str(takes), PYTHONPATH=path))

    return start


@pytest.fixture
def released():
    yield (event := threading.Event())
    event.set()


def write(tx, message):
    return tx.execute("INSERT INTO effects VALUES (%s)", [message.id])


def attempts(db):
    return dict(rows(db, "SELECT attempts, count(*) FROM relay.messages GROUP BY 1"))


def test_a_local_setting_ends_with_its_message(db, worker):
    seen = []

    @worker.handler("q")
    def handle(tx, message):
        seen.append(one(tx, "SELECT coalesce(current_setting('app.tenant', true), '')"))
        tx.execute("SET LOCAL app.tenant = 'first'")

    fill(db, "q", 500)
    with running(worker):
        wait_drained(db)
    assert seen == [""] * 500


@pytest.mark.parametrize("batch", [1, 200])
def test_a_slow_failure_kills_only_its_message(db, worker, batch):
    declare(db, max_attempts=1)

    @worker.handler("q", batch=batch)
    def handle(tx, message):
        if message.payload == 1500:
            time.sleep(2.5)
            raise ValueError

    fill(db, "q", 2000, keys=0)
    with running(worker):
        wait_states(db, delivered=1999, dead=1)
    assert attempts(db) == {1: 2000}


def test_what_waits_behind_hung_handlers_is_given_back_unharmed(db, url, released):
    hanging, healthy = relay.Worker(url, concurrency=1), relay.Worker(url)
    hanging.handler("q")(lambda tx, message: message.payload < 200 or released.wait())
    healthy.handler("q")(write)
    fill(db, "q", 1000, keys=300)
    with running(hanging):
        wait_for(lambda: states(db).get("delivered") == 200)
        with running(healthy):
            wait_drained(db, left=3)
            released.set()
            wait_drained(db)
    assert attempts(db) == {1: 1000}


def test_a_hung_handler_is_reported_and_can_be_taken_back(db, url, worker, released):
    worker.handler("q")(lambda tx, message: (write(tx, message), message.attempts > 1 or released.wait()))
    id = send(db, "q")
    with running(worker):
        wait_for(lambda: problems(db) == ["slow_handler"])
        assert f"relay take-back {id}" in cli("status", url=url, code=1, COLUMNS="400")
        assert "Took back 1 message" in cli("take-back", id, url=url)
        wait_drained(db)  # which needs the first transaction's lock
    assert rows(db, "SELECT attempts, last_error FROM relay.messages") == [(2, "taken back by an operator")]
    cli("take-back", id, url=url, code=1)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_fails_the_message_and_frees_its_slot_and_locks(is_async, db, url, released):
    declare(db, max_attempts=2)
    errors = []
    worker = relay.Worker(url, concurrency=1, on_error=lambda error, message: errors.append(type(error)))

    def hangs(tx, message):
        write(tx, message)
        released.wait(60 * message.payload)

    async def hangs_async(tx, message):
        await write(tx, message)
        await asyncio.sleep(60 * message.payload)

    worker.handler("q", timeout=1)(hangs_async if is_async else hangs)
    hung = send(db, "q", 1)
    send(db, "q", 0)
    with running(worker):
        wait_states(db, delivered=1, dead=1)
    assert (errors, one(db, "SELECT count(*) FROM effects")) == ([relay.HandlerTimeoutError] * 2, 1)
    assert "60 * message.payload" in cli("show", hung, url=url)


def test_a_failure_keeps_its_traceback_and_reaches_the_hook(db, url):
    declare(db, max_attempts=1)
    seen = []
    worker = relay.Worker(
        url, on_error=lambda error, message: seen.append((sys.exception(), error, message.id)) or 1 / 0
    )
    worker.handler("q")(lambda tx, message: {}["\x1b[2J"])
    id = send(db, "q")
    with running(worker):
        wait_states(db, dead=1)
    [(being_handled, error, message_id)] = seen
    assert (being_handled, type(error), message_id) == (error, KeyError, str(id))
    shown = cli("show", id, url=url)
    assert f'File "{__file__}"' in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("is_async", [False, True])
def test_a_handler_that_exits_only_fails(is_async, db, worker):
    async def exits(tx, message):
        sys.exit(3)

    declare(db, max_attempts=2)
    worker.handler("q")(exits if is_async else lambda tx, message: sys.exit(3))
    send(db, "q")
    with running(worker):
        wait_states(db, dead=1)
    assert one(db, "SELECT last_error FROM relay.messages") == "SystemExit: 3"


def test_an_exception_that_is_its_own_cause(db, worker):
    @worker.handler("q", transactional=False)
    def handle(message):
        error = ValueError()
        raise error from error

    declare(db, max_attempts=1)
    send(db, "q")
    with running(worker):
        wait_states(db, dead=1)


def test_an_async_handler_that_blocks_past_its_timeout_gives_its_connection_back(db, url):
    worker = relay.Worker(url, concurrency=1)

    @worker.handler("q", timeout=0.5)
    async def handle(tx, message):
        time.sleep(message.attempts == 1)

    send(db, "q")
    with running(worker):
        wait_drained(db)


def test_slow_work_with_its_own_slots_starves_nothing(db, worker, released):
    declare(db, "slow")
    worker.handler("slow", concurrency=2)(lambda tx, message: released.wait())
    worker.handler("q")(write)
    fill(db, "slow", 10, keys=0)
    with running(worker):
        wait_states(db, leased=2, ready=8)
        fill(db, "q", 100)
        wait_states(db, leased=2, ready=8, delivered=100)
        released.set()


def test_500_async_handlers_wait_at_once_on_few_threads(db, url):
    worker, together, threads = relay.Worker(url, concurrency=500), asyncio.Barrier(500), []

    @worker.handler("q", transactional=False)
    async def handle(message):
        await together.wait()
        threads.append(threading.active_count())
        if message.payload % 2:
            async with message.ack() as tx:
                await write(tx, message)

    fill(db, "q", 500, keys=0)
    before = threading.active_count()
    with running(worker):
        wait_drained(db)
    assert max(threads) < before + 20
    assert (attempts(db), one(db, "SELECT count(*) FROM effects")) == ({1: 500}, 250)


def test_drain_works_after_arun(db, worker):
    @worker.handler("q")
    async def handle(tx, message):
        worker.stop()

    send(db, "q")
    asyncio.run(worker.arun())
    send(db, "q")
    assert testing.drain(worker) == 1


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_a_long_handler_at_a_strict_isolation_level(level, db, worker):
    db.execute(f"ALTER DATABASE {db.info.dbname} SET default_transaction_isolation = '{level}'")
    worker.handler("q")(lambda tx, message: time.sleep(2))
    send(db, "q")
    with running(worker):
        wait_drained(db)
    assert attempts(db) == {1: 1}


def test_a_frozen_workers_messages_come_back_with_its_locks_freed(db, start_worker):
    frozen = start_worker(takes=2)
    fill(db, "q", 8)
    wait_for(lambda: frozen.log.count("began") == 8)
    frozen.freeze()
    start_worker()
    wait_drained(db)
    frozen.thaw()
    assert frozen.stop() == 0
    assert one(db, "SELECT count(*) FROM effects") == 8


@pytest.mark.parametrize("max_attempts", [1, 3])
def test_only_the_message_that_ends_the_process_dies(max_attempts, db, start_worker):
    declare(db, max_attempts=max_attempts)
    fill(db, "q", 7)
    poison = send(db, "q", key="poison")
    program, starts = start_worker(takes=0.5), 1
    while states(db) != {"delivered": 7, "dead": 1}:
        if not program.is_running:
            program.start()
            starts += 1
        time.sleep(0.1)
    assert (one(db, "SELECT id FROM relay.messages WHERE state = 'dead'"), starts) == (poison, 4)


def test_a_suspect_that_never_ran_is_not_blamed(db):
    declare(db, max_attempts=1)
    send(db, "q")
    lease = "SELECT lease_token FROM relay.receive_for_handlers('q', 1, 1000, true)"
    for _ in range(5):
        [(token,)] = rows(db, lease)
        db.execute("UPDATE relay.outbox SET due_at = clock_timestamp()")
    db.execute("SELECT relay.announce_alone(%s)", [token])
    assert (rows(db, lease), states(db)) == ([], {"dead": 1})


def test_a_stop_gives_back_what_is_not_done_by_its_deadline(db, start_worker):
    declare(db, max_attempts=1)
    program = start_worker("--stop-timeout", "500ms", takes=600)
    fill(db, "q", 3)
    wait_for(lambda: program.log.count("began") == 3)
    assert program.stop() == 0
    assert rows(db, "SELECT state, retry_at < now(), count(*) FROM relay.messages GROUP BY 1, 2") == [
        ("retrying", True, 3)
    ]
    start_worker()
    wait_states(db, delivered=3)


@pytest.mark.parametrize("how", ["refuses", "is silent"])
def test_a_stop_is_bounded_while_the_database(how, db, url, postgres, start_worker):
    with Proxy(postgres.port) as proxy:
        program = start_worker("--stop-timeout", "1s", takes=0.02, url=proxy.front(url))
        fill(db, "q", 5000, keys=0)
        wait_for(lambda: program.log.count("began") > 100)
        proxy.refusing = True
        (proxy.cut if how == "refuses" else proxy.silence)()
        assert program.stop(30) == 0


def test_large_messages_are_leased_by_their_bytes(db, start_worker):
    db.execute(
        "INSERT INTO relay.outbox (queue, payload_bytes) SELECT 'q', repeat('x', 900000)::bytea FROM generate_series(1, 400)"
    )
    program = start_worker()
    wait_drained(db)
    assert program.peak_mib() < 200


def test_relay_worker_has_logs_a_probe_and_metrics(db, url, start_worker):
    declare(db, max_attempts=1)
    fill(db, "q", 5)
    send(db, "q", key="fails")
    assert problems(db) == ["unserved"]
    program = start_worker("--http", f"127.0.0.1:{(port := free_port())}", "--log-format", "json")
    wait_states(db, delivered=5, dead=1)
    assert get(port, "/healthz") == (200, "ok\n")
    lines = [line.replace(" ", "") for line in get(port, "/metrics")[1].splitlines() if 'queue="q"' in line]
    for name, value in (
        ("handled_total", 5),
        ("handler_failed_total", 1),
        ("handler_duration_seconds_count", 6),
        ("handler_lag_seconds", 0),
    ):
        assert any(line.startswith(f"relay_{name}{{") and line.endswith(f"}}{value}.0") for line in lines)
    assert '"event": "handler.failed"' in program.log
    assert f":{program.process.pid}" in cli("status", url=url, code=1)
    assert program.stop() == 0
    assert one(db, "SELECT relay.status() -> 'receivers'") == []


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("jobs.py", "MODULE:NAME"),
        ("no.such:worker", "no module"),
        ("json:worker", "has no 'worker'"),
        ("json:loads", "not a relay.Worker"),
    ],
)
def test_relay_worker_names_a_mistake(name, said):
    assert said in cli("worker", name, code=2)
