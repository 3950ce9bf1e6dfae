"""Leases the messages of pull queues and runs their handlers: for a Worker, and for an Inbox's retry queues."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

from relay.client.adapters import Rows
from relay.errors import ConfigError
from relay.receivers.databases import Database, never_awaitable
from relay.receivers.leases import LEASE_LOST, LeasedMessage, Renewals, ack_first
from relay.receivers.runner import NotStartedError, Runner, loggable
from relay.store.errors import describe, sqlstate
from relay.telemetry import logs, traces

_LONGEST_WAIT = 0.5  # how late a scheduled message or a retry can be on an idle worker


class PullQueues:
    """`patiently` runs a named query through an outage."""

    def __init__(self, database: Database, patiently: Callable[..., Rows], concurrency: int) -> None:
        self.database = database
        self.runners: dict[str, Runner[LeasedMessage]] = {}
        self._patiently = patiently
        self._concurrency = concurrency
        self._long: set[str] = set()
        self._renewals = Renewals(database)

    def add(self, queue: str, runner: Runner[LeasedMessage], transactional: bool = True) -> None:
        if queue in self.runners:
            raise ConfigError(f"the queue {queue!r} has a handler already")
        runner.check_database()
        self.runners[queue] = runner
        if not transactional:
            self._long.add(queue)

    def serve(self, is_stopping: Callable[[], bool]) -> None:
        running: set[Future[Any]] = set()
        freed = threading.Event()
        queues, last_seq, active_at = list(self.runners), -1, time.monotonic()
        renewing = self._renewals.running() if self._long else nullcontext()
        with renewing, ThreadPoolExecutor(self._concurrency, "relay-worker") as pool:
            while not is_stopping():
                freed.clear()
                for future in [future for future in running if future.done()]:
                    running.remove(future)
                    future.result()
                    active_at = time.monotonic()
                queues.append(queues.pop(0))  # no queue is always served last
                for queue in queues:
                    for batch in self.receive(queue, self._concurrency - len(running)):
                        running.add(future := pool.submit(self.work, queue, batch))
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

    def receive(self, queue: str, slots: int) -> list[list[LeasedMessage]]:
        """At most one batch for each free slot: a message that waited here would spend its lease for nothing."""
        runner = self.runners[queue]
        size = runner.batch_size
        try:
            rows = self._patiently("receive", queue=queue, most=min(slots * size, 1000)) if slots else ()
        except Exception as error:
            if sqlstate(error) == "RL002":
                raise ConfigError(describe(error)) from None
            raise
        messages = [LeasedMessage.from_row(*row, self.database) for row in rows]
        if any(message.attempts > 1 for message in messages):
            runner.batch_size = 1  # one of them may be what crashed a worker
        size = min(size, -(-len(messages) // slots) if messages and size < 20 else size)
        return [messages[start : start + size] for start in range(0, len(messages), size)]

    def work(self, queue: str, messages: list[LeasedMessage]) -> list[Exception]:
        runner = self.runners[queue]
        errors = []
        for message, error in [self._run_long(runner, messages[0])] if queue in self._long else runner.run(messages):
            if error is None:
                continue
            errors.append(error)
            if sqlstate(error) == LEASE_LOST:
                logs.trouble("lease.lost", queue, queue=queue, id=message.id)
                continue
            if isinstance(error, NotStartedError):  # the database is away, and the lease will run out
                continue
            logs.trouble("handler.failed", queue, queue=queue, id=message.id, error=loggable(error))
            text = f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode().replace("\0", "")
            try:
                with self.database.transaction(runner.is_async) as transaction:
                    transaction.query("nack", token=message.lease_token, error=text)
            except Exception as problem:  # the lease will run out instead
                logs.event("nack.failed", logging.DEBUG, queue=queue, id=message.id, error=loggable(problem))
        return errors

    def _run_long(
        self, runner: Runner[LeasedMessage], message: LeasedMessage
    ) -> tuple[LeasedMessage, Exception | None]:
        try:
            with self._renewals.keeping(message):
                with traces.processing("postgresql", message.queue, message.id, message.headers):
                    if runner.is_async:
                        self.database.loop.wait(runner.handler(message))
                    else:
                        never_awaitable(runner.handler(message))
                if not message.is_acked:
                    with self.database.transaction(runner.is_async) as transaction:
                        ack_first(transaction, [message])
        except Exception as error:
            return message, error
        return message, None
