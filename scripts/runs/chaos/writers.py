"""Applications that commit out of order, roll back, use savepoints, schedule and cancel."""

import itertools
import time
from collections.abc import Callable
from datetime import UTC, datetime
from random import Random
from typing import Any
from uuid import UUID

import psycopg

import relay
from runs.chaos.checker import Outcome, Write

PLAIN, EXACTLY_ONCE, COMPACTED = QUEUES = ("chaos-plain", "chaos-exactly-once", "chaos-compacted")
LARGE = 3000  # bytes: over the limit that the faults sometimes put on a topic
_ticks = itertools.count()


class Writer:
    def __init__(self, url: str, random: Random, writes: dict[str, Write]) -> None:
        self._url, self._random, self._writes = url, random, writes
        self._scheduled: list[str] = []

    def run(self, may_write: Callable[[], bool | None]) -> None:
        """`may_write` says to go on, to wait (False), or to stop (None)."""
        while may_write() is not None:
            try:
                with psycopg.connect(self._url, autocommit=True, connect_timeout=3) as connection:
                    while (go := may_write()) is not None:
                        if not go:
                            time.sleep(0.01)
                        elif self._scheduled and self._random.random() < 0.2:
                            self._cancel(connection)
                        else:
                            self._transact(connection)
            except psycopg.OperationalError, psycopg.Rollback:  # the latter escapes if the rollback itself fails
                time.sleep(0.2)

    def _transact(self, connection: psycopg.Connection[Any]) -> None:
        random, transaction = self._random, next(_ticks)
        kept: list[str] = []
        outcome: Outcome = "failed"
        try:
            with connection.transaction():
                for _ in range(random.randint(1, 3)):
                    if random.random() < 0.15:
                        with connection.transaction():
                            undone = random.random() < 0.5
                            self._send(connection, transaction, [] if undone else kept)
                            if undone:
                                raise psycopg.Rollback
                    else:
                        self._send(connection, transaction, kept)
                    time.sleep(2 if random.random() < 0.002 else random.random() ** 4 / 20)
                if random.random() < 0.1:
                    raise psycopg.Rollback
                outcome = "unknown"
            outcome = "done" if outcome == "unknown" else outcome
        finally:
            committed = next(_ticks)
            for id in kept:
                write = self._writes[id]
                write.outcome = outcome
                if outcome == "done":
                    write.committed = committed
                    if write.not_before:
                        self._scheduled = [*self._scheduled[-20:], id]

    def _send(self, connection: psycopg.Connection[Any], transaction: int, kept: list[str]) -> None:
        random, messages = self._random, []
        for _ in range(random.choice((1, 1, 5, 20, 60))):
            id, queue, kind = str(UUID(int=random.getrandbits(128))), random.choice(QUEUES), random.random()
            key = (
                None if kind < 0.05 and queue != COMPACTED else f"{queue}:{random.randrange(5 if kind < 0.4 else 5000)}"
            )
            due = time.time() + 3 * random.random() if random.random() < 0.03 and queue != COMPACTED else None
            self._writes[id] = Write(queue, key, transaction, len(kept), next(_ticks), outcome="failed", not_before=due)
            kept.append(id)
            payload = b"x" * (LARGE if random.random() < 0.002 else 20)
            is_deletion = queue == COMPACTED and random.random() < 0.2
            messages.append(relay.Outgoing(queue, None if is_deletion else payload, key, id=id, tombstone=is_deletion))
            messages[-1].deliver_at = datetime.fromtimestamp(due, UTC) if due else None
        relay.send_many(connection, messages)

    def _cancel(self, connection: psycopg.Connection[Any]) -> None:
        id = self._scheduled.pop()
        with connection.transaction():
            if cancelled := relay.cancel(connection, id):
                self._writes[id].outcome = "unknown"
        if cancelled:
            self._writes[id].outcome = "failed"
