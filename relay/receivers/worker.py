"""Runs handlers on the messages of pull queues."""

import time
from collections.abc import Callable
from typing import Any

from relay.receivers.attempt import OnError
from relay.receivers.handler import Handler, Seconds, count, seconds
from relay.receivers.job import Job
from relay.receivers.parts import Parts
from relay.receivers.pulling import Puller, Source
from relay.receivers.receiver import Receiver
from relay.receivers.running import run_now
from relay.store.queries import Caller


class Worker(Receiver):
    """`db` is a PostgreSQL URL, an SQLAlchemy engine or sessionmaker, or `django.db.connection`.

    `on_error(error, message)` sees each failure. At a stop, handlers that take over `stop_timeout` are given up on.
    """

    def __init__(
        self, db: Any, concurrency: int = 8, *, on_error: OnError | None = None, stop_timeout: Seconds | None = None
    ) -> None:
        super().__init__(db, concurrency, on_error, stop_timeout)

    def handler[F: Callable[..., Any]](
        self,
        queue: str,
        *,
        transactional: bool = True,
        timeout: Seconds | None = None,
        concurrency: int | None = None,
        batch: int = 1,
    ) -> Callable[[F], F]:
        """Registers `handler(tx, message)`, or with transactional=False `handler(message)`, for a queue.

        With `concurrency` it has slots of its own. With `batch`, up to that many quick messages share a transaction.
        """
        limits = seconds("timeout", timeout), None if concurrency is None else count("concurrency", concurrency)
        most_in_a_batch = count("batch", batch) if transactional else 1

        def register(function: F) -> F:
            handler = Handler(queue, function, *limits, most_in_a_batch, transactional)
            self._add_handler(handler, Source(queue, handler))
            return function

        return register

    def _drain(self, before: Callable[[Caller, str], None]) -> int:
        """For relay.testing. `before` is called for each queue first."""
        handled, last_time = 0, -1
        with self._opened() as parts:
            parts.check_schema()  # a running worker would wait for it
            puller = Puller(parts, list(self._sources.values()))
            for queue in self._sources:
                before(self._database, queue)
            while handled > last_time:
                last_time = handled
                for source in self._sources.values():
                    source.handler.batch_size = 1
                    for job in puller.receive(source, 1):
                        _run_here(parts, job)
                        handled += 1
        return handled


def _run_here(parts: Parts, job: Job) -> None:
    job.started_at, attempt = time.monotonic(), parts.attempts.run(job)
    outcome = parts.database.wait(attempt) if job.handler.is_async else run_now(attempt)
    job.on_end(job, outcome)
    parts.keeper.flush()
    if outcome.error:
        raise outcome.error
