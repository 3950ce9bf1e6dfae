"""Runs handlers on the messages of pull queues."""

from collections.abc import Callable
from typing import Any, TypeVar

from relay.errors import ConfigError
from relay.receivers.leases import ack_first
from relay.receivers.pulling import PullQueues
from relay.receivers.receiver import Receiver
from relay.receivers.runner import Runner

F = TypeVar("F", bound=Callable[..., Any])


class Worker(Receiver):
    """`db` is a PostgreSQL URL, an SQLAlchemy engine or sessionmaker, or `django.db.connection`."""

    def __init__(self, db: Any, concurrency: int = 8) -> None:
        if concurrency < 1:
            raise ConfigError(f"concurrency must be at least 1, not {concurrency}")
        super().__init__(db, concurrency)
        self.queues = PullQueues(self._database, self._patiently, concurrency)

    def handler(self, queue: str, *, transactional: bool = True, batch: int = 200) -> Callable[[F], F]:
        """Registers `handler(tx, message)`, or with transactional=False `handler(message)`, for a queue.

        Up to `batch` quick messages share a transaction; if one fails, the others are run again, each in its own.
        """

        def register(function: F) -> F:
            self.queues.add(queue, Runner(self._database, function, ack_first, "postgresql", batch), transactional)
            return function

        return register

    def _serve(self) -> None:
        if not self.queues.runners:
            raise ConfigError("the worker has no handler: add one with @worker.handler(queue)")
        self.queues.serve(lambda: self._stopping)
