"""Shorthands that most test files use."""

import json
import os
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen
from uuid import uuid4

import psycopg

from relay.admin import captures
from relay.config.model import Database
from relay.store.capturing import Wanted
from relay.store.connection import Direct, connect
from stack import tools
from stack.process import wait_for
from stack.proxy import Proxy

ROOT = Path(__file__).parents[1]
QUICK = {"initial": "50ms", "max": "200ms"}


def one(db, statement, *parameters):
    return db.execute(statement, parameters or None).fetchone()[0]


def rows(db, statement, *parameters):
    return db.execute(statement, parameters or None).fetchall()


def send(db, queue, payload=0, key=None):
    return one(db, "SELECT relay.send(%s, %s, %s)", queue, json.dumps(payload), key)


def fill(db, queue, count, keys=100, start=0):
    """Messages whose payloads count up, over `keys` keys or none."""
    db.execute(
        "INSERT INTO relay.outbox (queue, key, payload) "
        "SELECT %s, 'k' || n %% nullif(%s, 0), to_json(n) FROM generate_series(%s::int, %s::int) n",
        (queue, keys, start, start + count - 1),
    )


def waiting(db):
    return one(db, "SELECT count(*) FROM relay.outbox")


def wait_drained(db, left=0, timeout=60):
    wait_for(lambda: waiting(db) == left, f"{left} messages to be left", timeout)


def states(db):
    return dict(rows(db, "SELECT state, count(*) FROM relay.messages GROUP BY 1"))


def wait_states(db, **expected):
    try:
        wait_for(lambda: states(db) == expected, every=0.1)
    except TimeoutError:
        assert states(db) == expected


def join(db):
    """Plays a relay that routes everything and does nothing. Returns its id."""
    me = uuid4()
    db.execute("SELECT relay.add_member(%s, 'played', '{*}', '1 hour')", [me])
    db.execute("UPDATE relay.relays SET renewed_at = expires_at WHERE id = %s", [me])  # so it never seems silent
    return me


def fetch_call(me, queue, most, budget):
    return f"relay.fetch('{me}', '{{{queue}}}', '{{0}}', '{{{2**60 - 1}}}', '{{}}', {most}, {budget}, '1:1:', '{{}}', '{{}}', 0)"


def problems(db, old_transaction="5 minutes"):
    return [problem["kind"] for problem in one(db, "SELECT relay.status(%s)", old_transaction)["problems"]]


def get(port, path):
    try:
        with urlopen(f"http://127.0.0.1:{port}{path}", timeout=20) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def wait_blocked(db, connection):
    """Until the connection, used by another thread, waits for a lock."""
    wait_for(lambda: one(db, "SELECT pg_blocking_pids(%s)", connection.info.backend_pid), "a lock wait", every=0.005)


def payloads(kafka, *topics):
    return [json.loads(record.value()) for record in kafka.read(*topics)]


def assert_complete(kafka, topic, count, duplicates=False):
    """The topic holds the numbers below `count`, and each key's first appear in rising order."""
    by_key, total = defaultdict(dict), 0
    for record in kafka.read(topic):
        by_key[record.key()].setdefault(int(record.value()))
        total += 1
    assert sorted(number for numbers in by_key.values() for number in numbers) == list(range(count))
    assert all(list(numbers) == sorted(numbers) for key, numbers in by_key.items() if key is not None)
    assert duplicates or total == count


def cli(*arguments, url=None, code=0, **environment):
    """Runs the relay command, checks its exit code, and returns what it printed."""
    environment = os.environ | ({"RELAY_DATABASE_URL": url} if url else {}) | environment
    command = [sys.executable, "-m", "relay", *map(str, arguments)]
    # Linux shares the CPU among sessions, and each server has its own. In the tests' session a command can starve.
    apart = {"stdin": subprocess.DEVNULL, "start_new_session": True}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **apart)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def kafka_proxy(kafka, kind=Proxy):
    broker = kafka.brokers[0]
    return kind(broker.ports["PROXIED"], broker.proxy_port)


def in_thread(function, *arguments):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


@contextmanager
def running(receiver):
    future = in_thread(receiver.run)
    try:
        yield future
    finally:
        if not future.done():
            receiver.stop()
        future.result(30)


class Traffic:
    """Sends numbers in the background, as `fill` does, until the block ends."""

    def __init__(self, url, queue):
        self.sent, self._url, self._queue, self._done = 0, url, queue, threading.Event()

    def __enter__(self):
        self._sending = in_thread(self._send)
        return self

    def __exit__(self, *_):
        self._done.set()
        self._sending.result()

    def _send(self):
        with psycopg.connect(self._url, autocommit=True, prepare_threshold=None) as db:
            while not self._done.wait(0.005):
                fill(db, self._queue, 10, start=self.sent)
                self.sent += 10

    def let_pass(self, count=300):
        goal = self.sent + count
        wait_for(lambda: self.sent > goal or self._sending.done())


def jdbc(url):
    parts = urlsplit(url)
    return f"jdbc:postgresql://{parts.hostname}:{parts.port}{parts.path}?user={parts.username}"


def run_java(source, poms, *arguments):
    return tools.run(tools.java(), "-cp", ":".join(map(tools.classpath, poms)), source, *arguments)


def capture_from_log(url, table, queue, columns, envelope=False):
    """As the command does, without its start-up time."""
    database = Database(url=url)
    with connect(database) as connection:
        captures.capture(Direct(connection), database, Wanted(table, queue, columns.split(","), envelope, "log"))


def changes(kafka, topic, count):
    """Waits for that many. Each is a key, an op and a payload, in the order of their versions."""
    records = wait_for(lambda: len(found := list(kafka.read(topic))) >= count and found, f"{count} changes", every=0.1)
    headed = sorted(((dict(record.headers()), record) for record in records), key=lambda each: int(each[0]["version"]))
    return [
        (record.key().decode(), headers["op"].decode(), json.loads(record.value() or "null"))
        for headers, record in headed
    ]
