"""What a Worker and an Inbox have in common: a database, and running until told to stop."""

import asyncio
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from relay.client.adapters import Rows
from relay.postgres.connection import through_outages
from relay.receivers.databases import Loop, open_database
from relay.receivers.runner import root_cause, sqlstate


class Receiver:
    def __init__(self, db: Any, connections: int) -> None:
        self._loop = Loop()
        self._database = open_database(db, self._loop, connections)
        self._stopping = False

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
        """Runs a named query through an outage. Returns no rows if told to stop first."""

        def is_outage(error: BaseException) -> bool:
            return isinstance(error, Exception) and (sqlstate(error) or "")[:2] not in ("22", "3F", "42", "RL")

        retrying = through_outages(
            is_outage, root_cause, stop=lambda _: self._stopping, retry_error_callback=lambda _: ()
        )
        return retrying(self._database.call, name, **parameters)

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
