"""The examples, run as they are."""

import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import psycopg
import pytest

from helpers import ROOT, rows, states
from relay import testing
from runs import examples
from stack import tools

RETRY_NOW = """SELECT relay.act('retry', '{"queue": "*"}')"""


@pytest.fixture
def load(db, url, monkeypatch):
    def load(name):
        monkeypatch.setenv("DATABASE_URL", url)
        example = SimpleNamespace(**examples.load(f"queues/{name}.py"))
        db.execute(example.SCHEMA)
        return example

    return load


def test_photos(db, load):
    example = load("photos")
    with db.transaction():
        example.upload(db, b"pixels" * 100)
    assert testing.drain(example.worker) == 1
    assert [zlib.decompress(data) for (data,) in rows(db, "SELECT thumbnail FROM photos")] == [b"pixels" * 100]


def test_invitations(db, load):
    example = load("invitations")
    with db.transaction():
        example.schedule(db, "Plans", ["a", "b", "c"])
        testing.assert_sent(db, "invitations", {"meeting": 1, "attendee": "b"})
    testing.drain(example.worker)
    assert rows(db, "SELECT * FROM invitations") == [(1, "a"), (1, "b"), (1, "c")]


def test_trial(db, load):
    example = load("trial")
    with db.transaction():
        example.start(db, "pays")
        example.start(db, "lapses")
        example.pay(db, "pays")
        testing.assert_not_sent(db, "trials", key="pays")
    assert testing.drain(example.worker) == 0
    assert testing.drain(example.worker, scheduled=True) == 1
    assert dict(rows(db, "SELECT * FROM subscriptions")) == {"pays": "paid", "lapses": "expired"}


def test_welcome_email(db, load, monkeypatch):
    keys = []

    class Mail(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            keys.append(self.headers["Idempotency-Key"])
            self.send_response(503 if len(keys) == 1 else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Mail) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MAIL_URL", f"http://127.0.0.1:{server.server_port}")
        example = load("welcome")
        with db.transaction():
            example.sign_up(db, "new@example.com")
            [message] = testing.sent(db)
        with pytest.raises(OSError, match="503"):
            testing.drain(example.worker)
        db.execute(RETRY_NOW)
        testing.drain(example.worker)
        server.shutdown()
    assert (keys, states(db)) == ([message.id] * 2, {"delivered": 1})


def test_the_pipeline_resumes_at_the_step_that_failed(db, load):
    example = load("pipeline")
    db.execute("ALTER TABLE steps ADD CONSTRAINT outage CHECK (step <> 'charge')")
    with db.transaction():
        example.place(db, "o1")
    with pytest.raises(psycopg.errors.CheckViolation):
        testing.drain(example.worker)
    db.execute(f"ALTER TABLE steps DROP CONSTRAINT outage; {RETRY_NOW}")
    assert testing.drain(example.worker) == 2
    assert rows(db, "SELECT step FROM steps ORDER BY position") == [("reserve",), ("charge",), ("ship",)]


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("name", "size", "checks"),
    [
        ("transfer", "--transfers=1500", 5),
        ("migration", "--rows=5000 --via=log", 3),
        pytest.param("migration", "--rows=5000", 3, marks=pytest.mark.soak),
    ],
)
def test_under_kills(name, size, checks):
    said = tools.run(sys.executable, "-m", f"runs.{name}", *size.split(), cwd=ROOT / "scripts", start_new_session=True)
    assert said.count("\nok ") == checks
