"""Runs handlers in transactions, for the Worker and the Inbox alike."""

import asyncio
import inspect
import signal
import sysconfig
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import tenacity

from relay.errors import RelayError, TransactionError
from relay.message import Message
from relay.receivers.databases import Database, Loop, Transaction, open_database
from relay.telemetry import logs, traces

M = TypeVar("M", bound=Message)

# Records the messages in the transaction. Returns its id, and for each message whether to call the handler.
Claim = Callable[[Transaction, Sequence[M]], tuple[str, Sequence[bool]]]

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), f"{Path(__file__).parents[1]}/")
_BATCH_SECONDS = 0.05
_LOWERED_SECONDS = 30


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def sqlstate(error: BaseException) -> str | None:
    """The PostgreSQL error code, through whatever a framework has wrapped around it."""
    codes = (getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None) for cause in causes(error))
    return next(filter(None, codes), None)


def loggable(error: BaseException) -> str:
    """A handler's or a driver's own text may quote a payload, so a log gets the type and the place."""
    if isinstance(error, RelayError):
        return str(error)
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    place = " at {}:{}".format(*own[-1]) if own else ""
    return f"{type(error).__name__}{f' (SQLSTATE {code})' if (code := sqlstate(error)) else ''}{place}"


class NotStartedError(RelayError):
    """The transaction failed before any handler was called, so no message is to blame."""


class _RaisedError(Exception):
    """Carries a handler's exception out of the transaction: psycopg would swallow its own Rollback."""


class Runner(Generic[M]):
    """One handler. While it is quick and messages are waiting, several of them share a transaction."""

    def __init__(
        self,
        database: Database,
        handler: Callable[..., Any],
        claim: Claim[M],
        system: str,
        most: int,
        view: Callable[[M], Message] = Message.fresh,
    ) -> None:
        self.handler = handler
        self.is_async = inspect.iscoroutinefunction(handler) or inspect.iscoroutinefunction(type(handler).__call__)
        self.batch_size = 1
        self._database, self._claim, self._system, self._view = database, claim, system, view
        self._most = self._ceiling = most
        self._lowered_at = 0.0

    def check_database(self) -> None:
        if self.is_async not in self._database.kinds:
            needs = "a URL or an asynchronous SQLAlchemy engine" if self.is_async else "a URL, an Engine or Django"
            raise TypeError(f"{'an async' if self.is_async else 'a plain'} handler needs {needs} as its db")

    def run(self, messages: Sequence[M]) -> Iterator[tuple[M, Exception | None]]:
        """Yields each message once it is committed or has failed. A caller that stops early leaves the rest undone."""
        if len(messages) > 1:
            if not self._attempt(messages):
                yield from ((message, None) for message in messages)
                return
            self.batch_size = 1
        failed = False
        for message in messages:
            error = self._attempt([message])
            failed |= error is not None
            yield message, error
        if len(messages) > 1 and not failed:  # sharing was itself the trouble, as when handlers contend for rows
            self._ceiling, self._lowered_at = len(messages) // 2, time.monotonic()

    def _attempt(self, messages: Sequence[M]) -> Exception | None:
        claimed = False
        try:
            with self._database.transaction(self.is_async) as transaction:
                if len(messages) > 1:
                    transaction.query("give_way")
                transaction_id, wanted = self._claim(transaction, messages)
                claimed = True
                started = time.monotonic()
                for message, is_wanted in zip(messages, wanted, strict=True):
                    if is_wanted:
                        self._handle(transaction, self._view(message))
                each = (time.monotonic() - started) / len(messages)
                # COMMIT reports no error after a handler has swallowed one, or has rolled back by itself.
                if transaction.query("transaction_id")[0][0] != transaction_id:
                    raise TransactionError("the handler ended its transaction: leave commit and rollback to relay")
        except _RaisedError as raised:
            self.batch_size = 1
            return raised.args[0]  # type: ignore[no-any-return]
        except Exception as error:
            if claimed or isinstance(error, RelayError) or (sqlstate(error) or "")[:2] in ("22", "RL"):
                return error
            not_started = NotStartedError(loggable(error))
            not_started.__cause__ = error
            return not_started
        fitting = int(_BATCH_SECONDS / max(each, 1e-6))
        most = self._ceiling if time.monotonic() < self._lowered_at + _LOWERED_SECONDS else self._most
        self.batch_size = max(1, min(most, fitting, max(self.batch_size, 2 * len(messages))))
        return None

    def _handle(self, transaction: Transaction, message: Message) -> None:
        try:
            with traces.processing(self._system, message.queue, message.id, message.headers):
                transaction.run(self.handler, message)
        except Exception as error:
            raise _RaisedError(error) from None


class Receiver:
    """What a Worker and an Inbox have in common: a database, and running until told to stop."""

    def __init__(self, db: Any, connections: int) -> None:
        self._loop = Loop()
        self._database = db if isinstance(db, Database) else open_database(db, self._loop, connections)
        self._stopping = False

    def run(self) -> None:
        """Runs until `stop()`, SIGTERM or Ctrl-C, and lets the handlers that have started finish."""
        with self._stopped_by_signals():
            self._run_and_close()

    async def arun(self) -> None:
        """`run` for an application that has an event loop, on which async handlers then run. Cancel it to stop."""
        self._loop.loop = asyncio.get_running_loop()
        running = asyncio.ensure_future(asyncio.to_thread(self._run_and_close))
        with self._stopped_by_signals(and_pass_on=True):
            try:
                await asyncio.shield(running)
            except asyncio.CancelledError:
                self.stop()
                await running
                raise

    def stop(self) -> None:
        self._stopping = True

    def _serve(self) -> None:
        raise NotImplementedError

    def _run_and_close(self) -> None:
        try:
            self._serve()
        finally:
            self._stopping = False
            self._database.close()

    def _patiently(self, name: str, /, **parameters: object) -> Sequence[Sequence[Any]]:
        """Runs a named query through an outage. Returns no rows if told to stop first."""

        def is_outage(error: BaseException) -> bool:
            return isinstance(error, Exception) and (sqlstate(error) or "")[:2] not in ("22", "3F", "42", "RL")

        def report(state: tenacity.RetryCallState) -> None:
            if state.outcome and (error := state.outcome.exception()):
                logs.trouble("database.unavailable", error=str(list(causes(error))[-1]).partition("\n")[0])

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(is_outage),
            wait=tenacity.wait_random_exponential(multiplier=0.05, max=2),
            stop=lambda _: self._stopping,
            after=report,
            retry_error_callback=lambda _: (),
        )(self._database.call, name, **parameters)

    @contextmanager
    def _stopped_by_signals(self, and_pass_on: bool = False) -> Iterator[None]:
        def on_signal(number: int, frame: Any) -> None:
            self.stop()
            signal.signal(number, before[number])  # a second signal does not wait
            if and_pass_on and callable(earlier := before[number]):
                earlier(number, frame)

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before: dict[int, Any] = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
