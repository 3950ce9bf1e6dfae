"""Runs a job: begins its transaction, calls the handler, acks and commits."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any

from relay.errors import LeaseLostError, MessageError, TransactionError
from relay.message import Message
from relay.receivers.databases.base import Database, Transaction
from relay.receivers.errors import loggable
from relay.receivers.job import DONE, Job, Outcome
from relay.store.errors import describe, sqlstate
from relay.store.receiving import LEASE_LOST, TRANSACTION_ENDED, Ending, token_array
from relay.telemetry import logs, traces

OnError = Callable[[BaseException, Message], object]

_CONFLICTS = ("40001", "40P01")
_BAD_DATA = "22"


class Attempts:
    def __init__(self, database: Database, receiver: int, on_error: OnError | None) -> None:
        self._database = database
        self._receiver = receiver
        self._on_error = on_error

    async def run(self, job: Job) -> Outcome:
        """Raises nothing but Ctrl-C: even sys.exit() in a handler only fails its message."""
        if not job.handler.is_transactional:
            return await self._run_without_transaction(job)
        transaction = None
        try:
            transaction, answer = await self.begin(job)
            for place, message in enumerate(job.messages):
                if job.claim is None or answer[place] == "1":
                    job.current = place
                    await self._call(job, job.view(message), transaction.lend())
                    await self.collect(message, transaction)
            await self.commit(job, transaction)
            return DONE
        except KeyboardInterrupt:
            raise
        except BaseException as raised:
            error = raised
        finally:
            if transaction:
                await self.close(job, transaction)
        return Outcome(_ending(error, transaction), error)

    async def begin(self, job: Job, is_second_try: bool = False) -> tuple[Transaction, Any]:
        """With the first statement's answer. A connection that was closed while idle costs only a second try."""
        parameters = {"receiver": self._receiver, "job": job.number, "tokens": token_array(job.tokens)}
        parameters |= {"is_shared": len(job.messages) > 1, **(job.claim(job.messages)._asdict() if job.claim else {})}
        name = "begin_job_and_claim" if job.claim else "begin_job"
        transaction = self._database.transaction(job.handler.is_async)
        job.make_room = transaction.make_room
        try:
            return transaction, await transaction.begin(name, parameters)
        except BaseException as error:
            await self.close(job, transaction)
            if is_second_try or job.is_abandoned or not (transaction.is_cut_off and isinstance(error, Exception)):
                raise
        return await self.begin(job, is_second_try=True)

    async def collect(self, message: Message, transaction: Transaction) -> None:
        await transaction.collect(partial(self._hook_failed, message))

    async def commit(self, job: Job, transaction: Transaction) -> None:
        """The ack comes last, so that until then nothing keeps the message from another receiver but its lease."""
        _end_if_abandoned(job)
        job.is_committing = True
        try:
            await transaction.commit("end_job", {"job": job.number, "tokens": token_array(job.tokens)})
        except Exception as error:
            job.is_committing = False
            if sqlstate(error) == LEASE_LOST:
                raise LeaseLostError("the message was acked already, or has gone to another receiver") from error
            if sqlstate(error) == TRANSACTION_ENDED:
                raise TransactionError(describe(error)) from None
            raise

    async def close(self, job: Job, transaction: Transaction) -> None:
        """A cancellation must not keep the connection from going back."""
        job.make_room = None
        await (asyncio.shield(transaction.close()) if job.handler.is_async else transaction.close())

    def tell(self, error: BaseException, message: Message) -> None:
        """Shows the exception to the application's hook, as the one that is being handled."""
        if self._on_error is None:
            return
        trace = error.__traceback__
        try:
            try:
                raise error
            except BaseException:
                error.__traceback__ = trace
                self._on_error(error, message)
        except (Exception, SystemExit) as problem:
            logs.trouble("hook.failed", "on_error", hook="on_error", error=loggable(problem))

    async def _run_without_transaction(self, job: Job) -> Outcome:
        try:
            if not job.handler.is_async:
                self._database.prepare_thread()
            await self._call(job, job.messages[0])
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return Outcome(Ending.failed, error)
        return DONE

    async def _call(self, job: Job, message: Message, *tx: object) -> None:
        _end_if_abandoned(job)
        job.called_at = time.monotonic()
        traced = traces.Traced(message.id, message.headers, message.tombstone)
        with traces.processing("postgresql" if job.tokens else "kafka", message.queue, traced, job.consumer_group):
            result = job.handler.function(*tx, message)
            if job.handler.is_async:
                result = await result
            if result is not None and _has_not_run(result, job.handler.is_async):
                getattr(result, "close", lambda: None)()
                raise TypeError(
                    "the handler returned work that has not run: it lacks `async def` or `await`, or yields"
                )

    def _hook_failed(self, message: Message, error: BaseException) -> None:
        logs.event(
            "hook.failed", logging.WARNING, hook="on_commit", queue=message.queue, id=message.id, error=loggable(error)
        )
        self.tell(error, message)


def _has_not_run(result: object, is_async: bool) -> bool:
    """An async handler may return what only happens to be awaitable, such as a session's result."""
    return isinstance(result, Generator | AsyncGenerator | (Coroutine if is_async else Awaitable))


def _end_if_abandoned(job: Job) -> None:
    if job.is_abandoned:
        raise asyncio.CancelledError if job.handler.is_async else LeaseLostError("the message has been given back")


def _ending(error: BaseException, transaction: Transaction | None) -> Ending:
    code = sqlstate(error) or ""
    if transaction is None:
        return Ending.failed if isinstance(error, MessageError) or code.startswith(_BAD_DATA) else Ending.not_begun
    if transaction.is_cut_off:
        return Ending.cut_off
    return Ending.conflicted if code in _CONFLICTS else Ending.failed
