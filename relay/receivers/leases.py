"""A message of a pull queue while it is leased: acking it, and keeping its lease alive."""

import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from relay.client.adapters import aexecute, execute
from relay.errors import LeaseLostError
from relay.message import Message
from relay.receivers.databases import Database, Transaction
from relay.store.errors import sqlstate
from relay.store.queries import query

LEASE_LOST = "RL001"


@dataclass
class LeasedMessage(Message):
    lease_token: str = field(repr=False)
    _lease_seconds: float = field(repr=False)
    _database: Database = field(repr=False)
    _renew_at: float = field(default=0, repr=False)
    is_acked: bool = field(default=False, repr=False)

    def ack(self) -> "_Acking":
        """In a handler with transactional=False: `with` or `async with` it for a transaction that also acks."""
        return _Acking(self)


class _Acking:
    def __init__(self, message: LeasedMessage) -> None:
        self._message, self._database = message, message._database
        self._parameters = {"tokens": _tokens([message])}

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if sqlstate(error) == LEASE_LOST:
                raise LeaseLostError("the message was acked already, or has gone to another receiver") from error
            raise
        self._message.is_acked = True

    # The ack comes last, so it fails if the block has swallowed an error of the database.
    @contextmanager
    def _sync(self) -> Iterator[Any]:
        with self._watching(), self._database.begin() as connection:
            with self._database.lend(connection) as tx:
                yield tx
            execute(connection, query("ack"), self._parameters)

    @asynccontextmanager
    async def _async(self) -> AsyncIterator[Any]:
        with self._watching():
            async with self._database.abegin() as connection:
                async with self._database.alend(connection) as tx:
                    yield tx
                await aexecute(connection, query("ack"), self._parameters)

    def __enter__(self) -> Any:
        self._entered = self._sync()
        return self._entered.__enter__()

    def __exit__(self, *raised: Any) -> None:
        self._entered.__exit__(*raised)

    async def __aenter__(self) -> Any:
        self._aentered = self._async()
        return await self._aentered.__aenter__()

    async def __aexit__(self, *raised: Any) -> None:
        await self._aentered.__aexit__(*raised)


def ack_first(transaction: Transaction, messages: Sequence[LeasedMessage]) -> tuple[str, list[bool]]:
    """The ack locks the rows, so nobody takes them over however long the handlers run."""
    return transaction.query("ack", tokens=_tokens(messages))[0][0], [True] * len(messages)


def _tokens(messages: Sequence[LeasedMessage]) -> str:
    return f"{{{','.join(message.lease_token for message in messages)}}}"


class Renewals:
    """Renews the leases of messages whose handlers hold no transaction, when a third of each has passed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._kept: dict[str, LeasedMessage] = {}

    @contextmanager
    def keeping(self, message: LeasedMessage) -> Iterator[None]:
        message._renew_at = time.monotonic() + message._lease_seconds / 3
        self._kept[message.lease_token] = message
        try:
            yield
        finally:
            del self._kept[message.lease_token]

    @contextmanager
    def running(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._run, args=(done,), name="relay-renewals", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _run(self, done: threading.Event) -> None:
        while not done.wait(0.1):
            for token, message in list(self._kept.items()):
                if (now := time.monotonic()) > message._renew_at and not message.is_acked:
                    try:
                        self._database.call("renew", token=token)
                        message._renew_at = now + message._lease_seconds / 3
                    except Exception as error:  # a lost lease shows at the ack; an outage is tried again
                        message._renew_at = float("inf") if sqlstate(error) == LEASE_LOST else now + 0.25
