"""A message of a pull queue while it is leased."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from relay.message import Message
from relay.receivers.attempt import Attempts
from relay.receivers.job import Job
from relay.receivers.running import run_now


@dataclass
class LeasedMessage(Message):
    lease_token: str = field(repr=False)
    _lease_seconds: float = field(repr=False)
    _due_at: float = field(repr=False)  # by the monotonic clock, as is the next
    _renewed_at: float = field(repr=False)
    _acking: Callable[[], Acking] | None = field(default=None, repr=False)
    _bytes: int = field(default=0, repr=False)  # as it came, whatever its handler does to it
    is_acked: bool = field(default=False, repr=False)

    def ack(self) -> Acking:
        """In a handler with transactional=False: `with` or `async with` it for a transaction that also acks."""
        if self._acking is None:
            raise TypeError("message.ack() is for a handler with transactional=False; any other acks by returning")
        return self._acking()


class Acking:
    def __init__(self, attempts: Attempts, job: Job) -> None:
        self._attempts = attempts
        self._job = job

    async def __aenter__(self) -> Any:
        self._transaction, _ = await self._attempts.begin(self._job)
        return self._transaction.lend()

    async def __aexit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                await self._attempts.collect(self._job.messages[0], self._transaction)
                await self._attempts.commit(self._job, self._transaction)
                self._job.messages[0].is_acked = True
        finally:
            await self._attempts.close(self._job, self._transaction)

    def __enter__(self) -> Any:
        if self._job.handler.is_async:
            raise TypeError("in an async handler, use `async with message.ack()`")
        return run_now(self.__aenter__())

    def __exit__(self, *raised: object) -> None:
        run_now(self.__aexit__(*raised))
