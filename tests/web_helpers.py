"""Shorthands for the tests of the web page."""

from urllib.parse import urlencode

from helpers import rows

TOKEN = "the-token-of-the-tests"
SCREENS = ("", "messages", "processes", "schedules", "captures")

_CAPTURE = {"via": "log", "envelope": False, "columns": ["id", "name"], "backfill": "running", "estimated_rows": None}
CAPTURES = {
    "captures": [
        _CAPTURE | {"table": "orders", "queue": "orders", "backfilled": 250_000, "estimated_rows": 1_000_000},
        _CAPTURE | {"table": "items", "queue": "items", "backfilled": 7},
        _CAPTURE | {"table": "payments", "queue": "audit", "envelope": True, "backfill": "done", "backfilled": 900},
        _CAPTURE | {"table": "users", "queue": "users", "via": "trigger", "backfill": "not started", "backfilled": 0},
    ],
    "slot": {"name": "relay_shop", "relay": "host:41", "lag_bytes": 3 * 2**19, "held_bytes": 48 * 2**20},
    "problems": [{"kind": "unheard_of", "summary": "The slot has been lost.", "fix": "capture the table again"}],
}


def deliver(db, queue, as_receipt=False):
    """Plays a relay that has published all of the queue."""
    undelivered = "FROM relay.undelivered WHERE queue = %(queue)s AND stage = 'push'"
    receipt = f"""
        INSERT INTO relay.receipts (delivered_at, keep, first_seq, last_seq, count, queue, seqs)
        SELECT clock_timestamp(), '1 day', min(seq), max(seq), count(*), queue, range_agg(int8range(seq, seq + 1))
        {undelivered} GROUP BY queue"""
    archive = f"SELECT relay.archive(%(queue)s, ARRAY(SELECT address {undelivered}), '1 day')"
    db.execute(receipt if as_receipt else archive, {"queue": queue})


def fail(db, id, error="too large"):
    """Plays a relay whose publish was rejected."""
    change = "attempts = 1, fault = 'message', last_error = %s, due_at = now() + '1 hour'"
    db.execute(f"UPDATE relay.outbox SET {change} WHERE id = %s", [error, id])
    return id


def reference(db, id, state=None):
    [(queue, seq)] = rows(
        db, "SELECT queue, seq FROM relay.messages WHERE id = %s AND state = coalesce(%s, state)", id, state
    )
    return urlencode({"id": id, "queue": queue, "seq": seq})
