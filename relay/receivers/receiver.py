"""What a Worker and an Inbox have in common: a database, handlers, and running until told to stop."""

import asyncio
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from typing import Any, Protocol

from relay.errors import ConfigError, RelayError
from relay.receivers import instruments
from relay.receivers.attempt import OnError
from relay.receivers.databases import open_database
from relay.receivers.handler import Handler, Seconds, count, seconds
from relay.receivers.job import NOT_BEGUN, Outcome
from relay.receivers.parts import Parts
from relay.receivers.pulling import Puller, Source
from relay.receivers.running import on_a_thread
from relay.receivers.signals import stopped_by_signals
from relay.receivers.troubles import slow_handlers
from relay.store.receiving import Ending
from relay.telemetry import logs

_WATCH_GAP = 0.05
_FINISH_WITHIN = 3  # for each of: the feeders, and the keeper
_CONNECTIONS_FOR_ACKS = 8  # of handlers without a transaction, however many of them run
_MOST_TROUBLES = 20
_LEAST_HUNG_TO_BE_UNHEALTHY = 8
_INTERRUPTED = Outcome(Ending.interrupted, RelayError("the receiver was stopped before the handler was done"))


class Feeder(Protocol):
    """Brings messages and makes jobs of them, on a thread of its own."""

    def run(self) -> None: ...

    def lags(self) -> Mapping[str, float]: ...


class Receiver:
    _patience: float = 3  # see Keeper

    def __init__(self, db: Any, concurrency: int, on_error: OnError | None, stop_timeout: Seconds | None) -> None:
        self._database = open_database(db)
        self._concurrency = count("concurrency", concurrency)
        self._on_error = on_error
        self._handlers: list[Handler] = []
        self._sources: dict[str, Source] = {}
        self._is_stopping = False
        self._parts: Parts | None = None
        self.stop_timeout = seconds("stop_timeout", stop_timeout)

    def run(self) -> None:
        """Runs until `stop()`, SIGTERM or Ctrl-C, and lets the handlers that have started finish."""
        with stopped_by_signals(self.stop):
            self._run()

    async def arun(self) -> None:
        """`run` for an application that has an event loop, on which async handlers then run. Cancel it to stop."""
        self._database.users_loop = asyncio.get_running_loop()
        running = asyncio.wrap_future(on_a_thread("relay-receiver", self._run))
        try:
            with stopped_by_signals(self.stop, and_pass_on=True):
                await asyncio.shield(running)
        except asyncio.CancelledError:
            self.stop()
            await running
            raise
        finally:
            self._database.users_loop = None

    def stop(self) -> None:
        self._is_stopping = True

    def hang(self) -> str | None:
        """What only a restart would mend."""
        hung = len(parts.slots.hung) if (parts := self._parts) else 0
        if hung < _LEAST_HUNG_TO_BE_UNHEALTHY:
            return None
        return f"{hung} handlers that were given up on are still running"

    def _add_handler(self, handler: Handler, *sources: Source) -> None:
        if handler.is_async not in self._database.kinds:
            needs = "a URL or an asynchronous SQLAlchemy engine" if handler.is_async else "a URL, an Engine or Django"
            raise TypeError(f"{'an async' if handler.is_async else 'a plain'} handler needs {needs} as its db")
        for source in sources:
            if source.queue in self._sources:
                raise ConfigError(f"the queue {source.queue!r} has a handler already")
            self._sources[source.queue] = source
        self._handlers.append(handler)

    def _feeders(self, parts: Parts) -> Sequence[Feeder]:
        """Called once the schema can be used."""
        return [Puller(parts, list(self._sources.values()))]

    def _about(self, parts: Parts) -> dict[str, Any]:
        running = parts.slots.running()
        troubles = slow_handlers(running)[:_MOST_TROUBLES]
        if why := parts.why_no_connection:
            troubles.append({"kind": "no_connection", "error": why})
        name = f"{socket.gethostname()}:{os.getpid()}"
        return {
            "name": name,
            "queues": list(self._sources),
            "topics": [],
            "running": len(running),
            "troubles": troubles,
        }

    @contextmanager
    def _opened(self) -> Iterator[Parts]:
        if not self._handlers:
            raise ConfigError("there is no handler: add one with the decorator `handler`")
        self._database.open(self._connections())
        parts = Parts(
            self._database, self._concurrency, self._on_error, self._patience, self._about, lambda: self._is_stopping
        )
        self._parts = parts
        with parts.slots.lock:
            parts.slots.pools.open()
        try:
            yield parts
        finally:
            with parts.slots.lock:
                parts.slots.pools.close()
            self._parts, self._is_stopping = None, False
            parts.is_stopping = lambda: True  # for a thread that is stuck, and outlives this run
            self._database.close()

    def _connections(self) -> int:
        def needed(handler: Handler) -> int:
            slots = handler.concurrency or self._concurrency
            return slots if handler.is_transactional else min(slots, _CONNECTIONS_FOR_ACKS)

        shared = max((needed(handler) for handler in self._handlers if handler.concurrency is None), default=0)
        return shared + sum(needed(handler) for handler in self._handlers if handler.concurrency)

    def _run(self) -> None:
        """This thread only watches. It never waits for the database, so a stop is bounded whatever that does."""
        with self._opened() as parts:
            starting = self._start("relay-start", lambda: self._prepare(parts))
            while not (self._is_stopping or wait([starting], _WATCH_GAP).done):
                pass
            if self._is_stopping:
                return
            feeders = starting.result()
            keeping = self._start("relay-keeper", lambda: parts.keeper.run(parts.slots))
            feeding = [self._start("relay-feeder", feeder.run) for feeder in feeders]
            instruments.lags.update((feeder, feeder.lags) for feeder in feeders)
            try:
                while not (self._is_stopping or wait([keeping, *feeding], _WATCH_GAP, FIRST_EXCEPTION).done):
                    parts.slots.watch()
            finally:
                self.stop()
                self._finish(parts, feeding, keeping)
                for feeder in feeders:
                    del instruments.lags[feeder]
            for thread in (keeping, *feeding):
                if thread.done():
                    thread.result()

    def _prepare(self, parts: Parts) -> Sequence[Feeder]:
        feeders = self._feeders(parts)
        parts.patiently(lambda _: parts.keeper.report())  # a missing right is an error now, not a retry for ever
        for handler in self._handlers:
            instruments.start(handler.source)
        return feeders

    def _finish(self, parts: Parts, feeding: Sequence[Future[None]], keeping: Future[None]) -> None:
        slots, deadline = parts.slots, time.monotonic() + (math.inf if self.stop_timeout is None else self.stop_timeout)
        slots.close()
        while (running := slots.running()) and time.monotonic() < deadline:
            slots.watch()
            time.sleep(_WATCH_GAP / 5)
        if running:
            logs.event("handlers.interrupted", logging.WARNING, count=len(running))
        for job in running:
            slots.abandon(job, _INTERRUPTED if job.called_at else NOT_BEGUN)
        wait(feeding, _FINISH_WITHIN)
        parts.keeper.close()
        wait([keeping], _FINISH_WITHIN)

    def _start(self, name: str, function: Callable[[], Any]) -> Future[Any]:
        def run() -> Any:
            try:
                return function()
            finally:
                self._database.release_thread()

        return on_a_thread(name, run)
