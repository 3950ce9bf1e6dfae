"""A relay's part in capture from the log: it takes the stream whenever no other has it, and reads it on a thread."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import timedelta
from uuid import UUID, uuid4

import psycopg

from relay.capture.pgoutput import MalformedError
from relay.capture.reader import Reader, TurnOverError
from relay.capture.straight import InDoubtError, Outlet
from relay.config.model import Database
from relay.store import streaming
from relay.store.errors import describe, is_transient
from relay.store.queries import Caller
from relay.store.retrying import DATABASE_ERRORS
from relay.store.session import Session
from relay.telemetry import logs
from relay.trouble import Kind, Trouble, Troubles

_CLAIM_GAP, _CLAIM_GAP_AMONG_MANY = 0.5, 3
_STAND_BACK_FOR = 3  # after an error that needs an operator, so that another relay gets a turn
_FAILURES_TO_TELL = 3  # fewer can be a connection that was closed
_LOOK_GAP = 0.05
_COMMAND_LEASE = timedelta(seconds=10)
_PART = "log"


class Duty:
    """`new_outlet` gives one that is good for the present term of the lease."""

    def __init__(self, me: UUID, new_outlet: Callable[[], Outlet], troubles: Troubles) -> None:
        self._me = me
        self._new_outlet = new_outlet
        self._troubles = troubles
        self._reader: Reader | None = None
        self._thread: threading.Thread | None = None
        self._claim_at = 0.0
        self._failures = 0
        self._is_stopping = False
        self._error: Exception | None = None

    @property
    def unanswered_for(self) -> float:
        return self._reader.unanswered_for if self._reader else 0

    def step(self, caller: Caller) -> float:
        """Returns the seconds until it should be called again."""
        if self._error:
            raise self._error
        outlet = self._new_outlet()
        is_reading = self._thread is not None and self._thread.is_alive()
        if is_reading or self._is_stopping or time.monotonic() < self._claim_at or not outlet.may_send():
            return _CLAIM_GAP
        if self._reader:  # it may not have been able to
            streaming.release(caller, self._me, self._reader.transactional_ids)
            self._reader = None
        if claimed := streaming.claim(caller, self._me):
            self._reader = Reader(self._me, outlet.config.database, claimed, outlet.config.lease, outlet)
            self._thread = threading.Thread(
                target=logs.inheriting(self._read), args=(self._reader,), name="reader", daemon=True
            )
            self._thread.start()
        else:
            self._troubles.set(_PART)
        return _CLAIM_GAP_AMONG_MANY if outlet.config.name else _CLAIM_GAP

    def stop(self) -> None:
        self._is_stopping = True

    def wait(self, until: Callable[[], float]) -> None:
        while self._thread and self._thread.is_alive() and time.monotonic() < until():
            self._thread.join(_LOOK_GAP)

    def _read(self, reader: Reader) -> None:
        try:
            reader.run(lambda: self._is_stopping, self._note_start)
        except TurnOverError, InDoubtError, psycopg.errors.ObjectInUse:  # the last reader's stream is yet to end
            pass
        except (*DATABASE_ERRORS, MalformedError) as error:
            self._note_failure(error)
        except Exception as error:
            self._error = error

    def _note_start(self) -> None:
        logs.event("log.reading")
        self._failures = 0
        self._troubles.set(_PART)

    def _note_failure(self, error: Exception) -> None:
        self._failures += 1
        if not is_transient(error) or self._failures >= _FAILURES_TO_TELL:
            logs.trouble("log.failed", None, logging.ERROR, error=describe(error))
            self._troubles.set(_PART, Trouble(Kind.log_unreadable, f"it cannot read the log: {describe(error)}"))
            self._claim_at = time.monotonic() + _STAND_BACK_FOR


def read_to_the_end(database: Database, should_give_up: Callable[[], bool] = lambda: False) -> None:
    """Until all that has been committed is in Kafka or in the outbox, or the slot is lost. While no relay reads the
    log, this does. It raises TimeoutError once it should give up."""
    me = uuid4()
    with closing(Session(database)) as session:
        if (slot := streaming.slot(session)) is None or slot["loss"]:
            return
        mark = streaming.mark_log(session)

        def is_read() -> bool:
            if should_give_up():
                raise TimeoutError
            return streaming.has_read(session, mark) is not False

        while not is_read():
            if claimed := streaming.claim(session, me):
                with suppress(TurnOverError, psycopg.errors.ObjectInUse):
                    Reader(me, database, claimed, _COMMAND_LEASE, outlet=None).run(is_read)
            time.sleep(_LOOK_GAP)
