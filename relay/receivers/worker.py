"""Runs handlers on the messages of pull queues."""

import json
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from relay.client.adapters import aexecute, execute
from relay.errors import ConfigError, LeaseLostError, SchemaError
from relay.message import Message
from relay.postgres.queries import query
from relay.receivers.databases import Database, Transaction, never_awaitable
from relay.receivers.runner import NotStartedError, Receiver, Runner, causes, loggable, sqlstate
from relay.telemetry import logs, traces

F = TypeVar("F", bound=Callable[..., Any])

_LEASE_LOST = "RL001"
_LONGEST_WAIT = 0.5  # how late a scheduled message or a retry can be on an idle worker


@dataclass
class LeasedMessage(Message):
    lease_token: str = field(repr=False)
    _lease_seconds: float = field(repr=False)
    _database: Database = field(repr=False)
    _renew_at: float = field(default=0, repr=False)
    _is_acked: bool = field(default=False, repr=False)

    def ack(self) -> "_Acking":
        """In a handler with transactional=False: `with` or `async with` it for a transaction that also acks."""
        return _Acking(self)


class _Acking:
    def __init__(self, message: LeasedMessage) -> None:
        self._message, self._database = message, message._database
        self._parameters = {"tokens": f"{{{message.lease_token}}}"}

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if sqlstate(error) == _LEASE_LOST:
                raise LeaseLostError("the message was acked already, or has gone to another receiver") from error
            raise
        self._message._is_acked = True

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
    tokens = f"{{{','.join(message.lease_token for message in messages)}}}"
    return transaction.query("ack", tokens=tokens)[0][0], [True] * len(messages)


class Worker(Receiver):
    """`db` is a PostgreSQL URL, an SQLAlchemy engine or sessionmaker, or `django.db.connection`."""

    def __init__(self, db: Any, concurrency: int = 8) -> None:
        if concurrency < 1:
            raise ConfigError(f"concurrency must be at least 1, not {concurrency}")
        super().__init__(db, concurrency)
        self._concurrency = concurrency
        self._runners: dict[str, Runner[LeasedMessage]] = {}
        self._long: set[str] = set()
        self._renewing: dict[str, LeasedMessage] = {}

    def handler(self, queue: str, *, transactional: bool = True, batch: int = 200) -> Callable[[F], F]:
        """Registers `handler(tx, message)`, or with transactional=False `handler(message)`, for a queue.

        Up to `batch` quick messages share a transaction; if one fails, the others are run again, each in its own.
        """

        def register(function: F) -> F:
            self._add(queue, Runner(self._database, function, ack_first, "postgresql", batch), transactional)
            return function

        return register

    def _add(self, queue: str, runner: Runner[LeasedMessage], transactional: bool = True) -> None:
        if queue in self._runners:
            raise ConfigError(f"the queue {queue!r} has a handler already")
        runner.check_database()
        self._runners[queue] = runner
        if not transactional:
            self._long.add(queue)

    def _serve(self) -> None:
        if not self._runners:
            raise ConfigError("the worker has no handler: add one with @worker.handler(queue)")
        running: set[Future[Any]] = set()
        freed = threading.Event()
        queues, last_seq, active_at = list(self._runners), -1, time.monotonic()
        with self._renewals(), ThreadPoolExecutor(self._concurrency, "relay-worker") as pool:
            while not self._stopping:
                freed.clear()
                for future in [future for future in running if future.done()]:
                    running.remove(future)
                    future.result()
                    active_at = time.monotonic()
                queues.append(queues.pop(0))  # no queue is always served last
                for queue in queues:
                    for batch in self._receive(queue, self._concurrency - len(running)):
                        running.add(future := pool.submit(self._work, queue, batch))
                        future.add_done_callback(lambda _: freed.set())
                # A send shows in the sequence before it commits, so after one the worker looks again, ever less often.
                quiet = time.monotonic() - active_at
                timeout = min(max(quiet / 2, 0.005), _LONGEST_WAIT)
                if running:
                    freed.wait(_LONGEST_WAIT if len(running) == self._concurrency else min(timeout, 0.05))
                    continue
                time.sleep(0.002)  # other queues may keep the sequence moving
                for (seq,) in self._patiently("wait_for_sends", last_seq=last_seq, quiet=quiet, timeout=timeout):
                    if seq != last_seq:
                        last_seq, active_at = seq, time.monotonic()

    def _receive(self, queue: str, slots: int) -> list[list[LeasedMessage]]:
        """At most one batch for each free slot: a message that waited here would spend its lease for nothing."""
        runner = self._runners[queue]
        size = runner.batch_size
        try:
            rows = self._patiently("receive", queue=queue, most=min(slots * size, 1000)) if slots else ()
        except Exception as error:
            text = str(list(causes(error))[-1]).partition("\n")[0]
            if sqlstate(error) == "RL002":
                raise ConfigError(text.removeprefix("relay: ")) from None
            if sqlstate(error) == "3F000":
                raise SchemaError("the database has no relay schema: run `relay migrate`") from None
            raise
        messages = [
            LeasedMessage(
                id, queue, key, None if value is None else bytes(value), json.loads(headers) if headers else {},
                attempts, token, lease, self._database,
            )
            for id, _, key, value, headers, attempts, token, lease in rows
        ]  # fmt: skip
        if any(message.attempts > 1 for message in messages):
            runner.batch_size = 1  # one of them may be what crashed a worker
        size = min(size, -(-len(messages) // slots) if messages and size < 20 else size)
        return [messages[start : start + size] for start in range(0, len(messages), size)]

    def _work(self, queue: str, messages: list[LeasedMessage]) -> list[Exception]:
        runner = self._runners[queue]
        errors = []
        for message, error in [self._run_long(runner, messages[0])] if queue in self._long else runner.run(messages):
            if error is None:
                continue
            errors.append(error)
            if sqlstate(error) == _LEASE_LOST:
                logs.trouble("lease.lost", queue, queue=queue, id=message.id)
                continue
            if isinstance(error, NotStartedError):  # the database is away, and the lease will run out
                continue
            logs.trouble("handler.failed", queue, queue=queue, id=message.id, error=loggable(error))
            text = f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode().replace("\0", "")
            try:
                with self._database.transaction(runner.is_async) as transaction:
                    transaction.query("nack", token=message.lease_token, error=text)
            except Exception as problem:  # the lease will run out instead
                logs.event("nack.failed", logging.DEBUG, queue=queue, id=message.id, error=loggable(problem))
        return errors

    def _run_long(
        self, runner: Runner[LeasedMessage], message: LeasedMessage
    ) -> tuple[LeasedMessage, Exception | None]:
        message._renew_at = time.monotonic() + message._lease_seconds / 3
        self._renewing[message.lease_token] = message
        try:
            with traces.processing("postgresql", message.queue, message.id, message.headers):
                if runner.is_async:
                    self._database.loop.wait(runner.handler(message))
                else:
                    never_awaitable(runner.handler(message))
            if not message._is_acked:
                with self._database.transaction(runner.is_async) as transaction:
                    ack_first(transaction, [message])
        except Exception as error:
            return message, error
        finally:
            del self._renewing[message.lease_token]
        return message, None

    @contextmanager
    def _renewals(self) -> Iterator[None]:
        done = threading.Event()

        def renew() -> None:
            while not done.wait(0.1):
                for token, message in list(self._renewing.items()):
                    if (now := time.monotonic()) > message._renew_at and not message._is_acked:
                        try:
                            self._database.call("renew", token=token)
                            message._renew_at = now + message._lease_seconds / 3
                        except Exception as error:  # a lost lease shows at the ack; an outage is tried again
                            message._renew_at = float("inf") if sqlstate(error) == _LEASE_LOST else now + 0.25

        thread = threading.Thread(target=renew, name="relay-renewals", daemon=True)
        if self._long:
            thread.start()
        try:
            yield
        finally:
            done.set()
            if self._long:
                thread.join()
