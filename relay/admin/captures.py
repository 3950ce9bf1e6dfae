"""Beginning and ending captures, with the slot that those from the log share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import psycopg
import tenacity

from relay.capture.duty import read_to_the_end
from relay.config.model import Database
from relay.errors import RelayError
from relay.store import capturing, streaming
from relay.store.capturing import Via, Wanted
from relay.store.connection import Direct, connect
from relay.store.errors import describe

_LONGEST_STOP = 2  # of a table's writers, while the rest of the log is read
_GIVE_UP_AFTER = 60
_GIVING_WAY = (
    psycopg.errors.LockNotAvailable,
    psycopg.errors.DeadlockDetected,
    psycopg.errors.ObjectInUse,
    TimeoutError,
)


def capture(caller: Direct, database: Database, wanted: Wanted) -> bool:
    """False if the table was captured just so already."""
    with _turn(caller, database):
        if capturing.is_captured(caller, wanted):
            return False
        capturing.check(caller, wanted)
        slot = streaming.slot(caller)
        if wanted.via == Via.log and (slot is None or slot["loss"]):
            _drop_slot(caller)
            capturing.make_slot(caller)
        _change(caller, database, wanted.table, wanted.queue, partial(capturing.begin, caller, wanted))
    return True


def uncapture(caller: Direct, database: Database, table: str, queue: str | None) -> list[str]:
    """Returns the queues. What was committed before it returns is still sent."""
    with _turn(caller, database):
        return _change(caller, database, table, queue, partial(capturing.end, caller, table, queue))


def renew_old(caller: Direct) -> Iterator[str]:
    """Gives the captures of release 0.1.0 today's trigger. Yields a line for each that it has to leave."""
    for table, queue in capturing.old_captures(caller):
        try:
            is_renewed = _patiently(
                partial(_without_writers, caller, table, partial(capturing.renew, caller, table, queue))
            )
            cause = None if is_renewed else "the table has changed since it was captured"
        except (psycopg.Error, RelayError) as error:
            cause = describe(error)
        if cause:
            yield f"{table} keeps its old trigger ({cause}): as its owner, call relay.capture() on it again."


@contextmanager
def _turn(caller: Direct, database: Database) -> Iterator[None]:
    """However it ends, no slot is left that nothing uses. It outlasts the caller's transactions."""
    with connect(database) as connection, connection.transaction():
        capturing.take_turn(Direct(connection))
        try:
            yield
        finally:
            if streaming.slot(caller) and not capturing.has_log_captures(caller):
                _drop_slot(caller)


def _change[T](caller: Direct, database: Database, table: str, queue: str | None, change: Callable[[], T]) -> T:
    """A capture from the log is changed only once all of its changes have been read, so none is lost or overtaken."""
    is_from_log = capturing.is_from_log(caller, table, queue)

    def read_and_change() -> T:
        if is_from_log:
            deadline = time.monotonic() + _LONGEST_STOP
            read_to_the_end(database, lambda: time.monotonic() > deadline)
        return change()

    def attempt() -> T:
        if is_from_log:
            read_to_the_end(database)  # most of it, while the writers go on
        return _without_writers(caller, table, read_and_change)

    if is_from_log:
        capturing.check_log_access(caller)
    return _patiently(attempt)


def _without_writers[T](caller: Direct, table: str, change: Callable[[], T]) -> T:
    with caller.transaction():
        capturing.stop_writers(caller, table)
        return change()


def _drop_slot(caller: Direct) -> None:
    if slot := capturing.stop_stream(caller):
        _patiently(partial(capturing.drop_slot, caller, slot))
    capturing.forget_slot(caller)


def _patiently[T](attempt: Callable[[], T]) -> T:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(_GIVING_WAY),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=3),
        stop=tenacity.stop_after_delay(_GIVE_UP_AFTER) & tenacity.stop_after_attempt(3),
    )
    try:
        return retrying(attempt)
    except tenacity.RetryError as error:
        cause = describe(error.last_attempt.exception() or error) or "the log was not read to its end in time"
        raise RelayError(f"it gave way to others for a minute ({cause}): run it again") from None
