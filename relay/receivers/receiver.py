"""What a Worker and an Inbox have in common: a database, and running until told to stop."""

import asyncio
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tenacity

from relay.client.adapters import Rows
from relay.errors import SchemaError
from relay.receivers.databases import Loop, open_database
from relay.store import schema
from relay.store.errors import is_transient
from relay.store.retrying import retrying

_SCHEMA_CHECK_GAP = 2


class Receiver:
    def __init__(self, db: Any, connections: int) -> None:
        self._loop = Loop()
        self._database = open_database(db, self._loop, connections)
        self._stopping = False
        self._check_schema_at = 0.0

    def run(self) -> None:
        """Runs until `stop()`, SIGTERM or Ctrl-C, and lets the handlers that have started finish."""
        with self._stopped_by_signals():
            self._run_and_close()

    async def arun(self) -> None:
        """`run` for an application that has an event loop, on which async handlers then run. Cancel it to stop."""
        self._loop.loop = asyncio.get_running_loop()
        running = asyncio.ensure_future(asyncio.to_thread(self._run_and_close))
        with self._stopped_by_signals(and_pass_on=True):
            try:
                await asyncio.shield(running)
            except asyncio.CancelledError:
                self.stop()
                await running
                raise

    def stop(self) -> None:
        self._stopping = True

    def _serve(self) -> None:
        raise NotImplementedError

    def _run_and_close(self) -> None:
        try:
            self._serve()
        finally:
            self._stopping = False
            self._database.close()

    def _patiently(self, name: str, /, **parameters: object) -> Rows:
        """Runs a named query through an outage, or once the schema can be used. No rows if told to stop first."""
        return self._until_stopped()(self._call_on_usable_schema, name, parameters)

    def _wait_for_schema(self) -> None:
        if time.monotonic() >= self._check_schema_at:
            self._until_stopped()(self._check_schema)

    def _until_stopped(self) -> tenacity.Retrying:
        return retrying(
            lambda error: isinstance(error, SchemaError) or is_transient(error),
            stop=lambda _: self._stopping,
            retry_error_callback=lambda _: (),
        )

    def _call_on_usable_schema(self, name: str, parameters: Mapping[str, object]) -> Rows:
        if time.monotonic() >= self._check_schema_at:
            self._check_schema()
        try:
            return self._database.call(name, **parameters)
        except Exception as error:
            if not is_transient(error):  # a migration since the last check may be the cause
                self._check_schema()
            raise

    def _check_schema(self) -> None:
        self._check_schema_at = 0
        schema.require(self._database)
        self._check_schema_at = time.monotonic() + _SCHEMA_CHECK_GAP

    @contextmanager
    def _stopped_by_signals(self, and_pass_on: bool = False) -> Iterator[None]:
        def on_signal(number: int, frame: Any) -> None:
            self.stop()
            signal.signal(number, before[number])  # a second signal does not wait
            if and_pass_on and callable(earlier := before[number]):
                earlier(number, frame)

        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before: dict[int, Any] = {number: signal.signal(number, on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
