"""Runs handlers in transactions, for the Worker and the Inbox alike."""

import inspect
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from relay.errors import RelayError, TransactionError
from relay.message import Message
from relay.receivers.databases import Database, Transaction
from relay.store.errors import sqlstate
from relay.telemetry import traces

M = TypeVar("M", bound=Message)

# Records the messages in the transaction. Returns its id, and for each message whether to call the handler.
Claim = Callable[[Transaction, Sequence[M]], tuple[str, Sequence[bool]]]

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), f"{Path(__file__).parents[1]}/")
_BATCH_SECONDS = 0.05
_LOWERED_SECONDS = 30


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
