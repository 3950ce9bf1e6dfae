"""One database as the page reads it. All tabs share its readings, and it has threads of its own to wait in."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psycopg
from starlette.exceptions import HTTPException

from relay.admin.status import read_status
from relay.config.model import Database
from relay.errors import RelayError, SchemaError, SecretError
from relay.store import browsing, errors, schema
from relay.store.operating import Status
from relay.store.queries import Caller
from relay.store.session import Session
from relay.telemetry import logs
from relay.trouble import Kind, Trouble
from relay.web import trends

_READERS = 3
_REFRESH_GAP = 2
_IDLE_GAP, _LONGEST_IDLE_GAP = 10, 60  # between readings of the status for the charts alone
# A reading is repeated only after so many times its own length, which bounds its share of the database's time.
_REST, _IDLE_REST = 5, 20
_WAIT_FOR_STATUS = 0.5
_WAIT_FOR_READING = 3
_SLOW_AFTER = 5
_MOST_READINGS = 100


class NoAnswerError(Exception):
    """Without a trouble, the answer is still on its way."""

    def __init__(self, source: Source, trouble: Trouble | None) -> None:
        self.source, self.trouble = source, trouble


@dataclass
class _Reading:
    future: asyncio.Future[Any]
    began_at: float
    good_until: float = math.inf
    seconds: float = 0

    def end(self, future: asyncio.Future[Any]) -> None:
        now = time.monotonic()
        has_failed = future.cancelled() or future.exception()
        self.seconds = 0 if has_failed else now - self.began_at
        self.good_until = now + max(_REFRESH_GAP, _REST * self.seconds)


class Source:
    def __init__(self, name: str, database: Database) -> None:
        self.name = name
        self.database = database
        self.status: Status | None = None  # the last that was read, even if there is a trouble now
        self.trouble: Trouble | None = None
        self.trends = trends.Trends()
        self._status_read_at = self._status_took = 0.0
        self._status_reading: _Reading | None = None
        self._readings: dict[Hashable, _Reading] = {}
        self._status_thread = ThreadPoolExecutor(1, f"status {name}")
        self._reader_threads = ThreadPoolExecutor(_READERS, f"reader {name}")
        self._own = threading.local()

    @property
    def status_age(self) -> float:
        return time.monotonic() - self._status_read_at

    @property
    def is_slow(self) -> bool:
        reading = self._status_reading
        return bool(reading and not reading.future.done() and time.monotonic() - reading.began_at > _SLOW_AFTER)

    async def watch(self) -> None:
        """Keeps the charts going while nobody looks."""
        try:
            while True:
                reading = self._read_status()
                await asyncio.wait([reading.future])
                await asyncio.sleep(max(_IDLE_GAP, min(_LONGEST_IDLE_GAP, _IDLE_REST * reading.seconds)))
        finally:
            for threads in (self._status_thread, self._reader_threads):
                threads.shutdown(wait=False, cancel_futures=True)

    async def freshen(self) -> None:
        """Has the status read anew if it is old. That is not waited for if it takes long, or did the last time."""
        reading = self._read_status()
        if self._status_took < _WAIT_FOR_STATUS:
            await asyncio.wait([reading.future], timeout=max(0, reading.began_at + _WAIT_FOR_STATUS - time.monotonic()))

    async def read[T](self, what: Hashable, reader: Callable[[Caller], T], may_be_old: bool) -> T:
        """Requests for the same `what` share one reading."""
        readings = self._readings
        reading = readings.get(what)
        if reading is None or (reading.future.done() and not (may_be_old and time.monotonic() < reading.good_until)):
            readings.pop(what, None)
            reading = readings[what] = _begin(self._in_thread(self._reader_threads, reader))
            for oldest in list(readings)[:-_MOST_READINGS]:
                readings.pop(oldest).future.cancel()
        await asyncio.wait([reading.future], timeout=_WAIT_FOR_READING)
        if not reading.future.done() or reading.future.cancelled():
            raise NoAnswerError(self, self.trouble)
        result: T = await self._answer(reading.future)
        return result

    async def call[T](self, function: Callable[[Caller], T]) -> T:
        """For what is not to be shared or kept. It must be safe to repeat."""
        return await self._answer(self._in_thread(self._reader_threads, function))

    def forget(self) -> None:
        """After a change, so that the next screen shows it. Any thread may call it."""
        self._readings, self._status_reading = {}, None

    async def _answer[T](self, future: asyncio.Future[T]) -> T:
        try:
            return await future
        except (RelayError, psycopg.Error) as error:
            if isinstance(error, (psycopg.DataError, RelayError)) and not isinstance(error, (SchemaError, SecretError)):
                raise HTTPException(400, errors.describe(error)) from None
            raise NoAnswerError(self, self.trouble or errors.as_trouble(error)) from None

    def _read_status(self) -> _Reading:
        reading = self._status_reading
        if reading is None or time.monotonic() > reading.good_until:
            reading = self._status_reading = _begin(asyncio.ensure_future(self._take_status()))
        return reading

    async def _take_status(self) -> None:
        began_at = time.monotonic()
        try:
            status = await self._in_thread(self._status_thread, _checked_status)
        except Exception as error:  # nobody awaits this, so whatever goes wrong must be shown
            self.trouble = errors.as_trouble(error)
            logs.trouble("web.database_failed", self.name, database=self.name, error=self.trouble.summary)
            raise
        is_first = self.status is None
        self.status, self.trouble, self._status_read_at = status, None, time.monotonic()
        self._status_took = self._status_read_at - began_at
        if status["complete"]:
            self.trends.add(time.monotonic(), status["queues"])
        if is_first:
            with suppress(psycopg.Error):  # the charts then begin now
                self.trends.add_past(await self._in_thread(self._status_thread, _past_rates))

    def _in_thread[T](self, threads: ThreadPoolExecutor, function: Callable[[Caller], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(threads, self._on_own_session, function)

    def _on_own_session[T](self, function: Callable[[Caller], T]) -> T:
        if not hasattr(self._own, "session"):
            self._own.session = Session(self.database)
        try:
            return function(self._own.session)
        except psycopg.Error as error:
            if errors.classify(error) is not Kind.database_unreachable:
                raise
        return function(self._own.session)  # the connection may have been lost while it was idle


def _begin(future: asyncio.Future[Any]) -> _Reading:
    reading = _Reading(future, time.monotonic())
    future.add_done_callback(reading.end)
    return reading


def _checked_status(caller: Caller) -> Status:
    schema.require_unlocked(caller)
    schema.require(caller)
    return read_status(caller)


def _past_rates(caller: Caller) -> dict[int, dict[str, float]]:
    return browsing.past_rates(caller, trends.PAST_STEP, trends.KEPT_FOR // trends.PAST_STEP)
