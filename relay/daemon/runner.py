"""Runs the service of one database on a thread, and replaces it when its configuration changes."""

import logging
import math
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from relay.config.model import Config
from relay.daemon.commons import Commons
from relay.daemon.service import Service
from relay.delivery.instruments import Instruments
from relay.store.errors import describe
from relay.store.retrying import DATABASE_ERRORS
from relay.telemetry import logs

_GAP_AFTER_A_FAULT = 5


class Runner:
    """Only the supervisor's thread changes it."""

    def __init__(
        self, config: Config, commons: Commons, instruments: Instruments, is_once: bool, on_end: Callable[[], None]
    ) -> None:
        self._commons = commons
        self._is_once = is_once
        self._on_end = on_end
        self._restart_at = math.inf
        self.config = config
        self.instruments = instruments
        self.service = Service(config, commons, instruments, is_once)
        self.running: Future[bool] = Future()

    def start(self, is_first: bool) -> None:
        thread = ThreadPoolExecutor(1, "pipeline")
        self.running = thread.submit(self._run, self.service, is_first)
        self.running.add_done_callback(lambda _: self._on_end())
        thread.shutdown(wait=False)

    def change(self, config: Config) -> None:
        if config != self.config:
            self.config, self._restart_at = config, 0
            self.service.stop(is_in_a_hurry=False)

    def tend(self) -> bool:
        """Starts the next service once that is due. True if it has ended for good."""
        if not self.running.done():
            return False
        has_failed = self.running.exception() is not None
        if has_failed and self.config.name and not self._is_once:  # the other databases go on
            self._restart_at = min(self._restart_at, time.monotonic() + _GAP_AFTER_A_FAULT)
        elif has_failed or self._restart_at == math.inf:
            return True
        if time.monotonic() >= self._restart_at:
            self._restart_at = math.inf
            self.service = Service(self.config, self._commons, self.instruments, self._is_once)
            self.start(is_first=False)
        return False

    def _run(self, service: Service, is_first: bool) -> bool:
        logs.database.set(self.config.name)
        try:
            return service.run(is_first)
        except Exception as error:
            if self.config.name:  # otherwise it ends the process, which says why
                is_known = isinstance(error, DATABASE_ERRORS)
                cause = describe(error) if is_known else "".join(traceback.format_exception(error))
                logs.event("database.failed", logging.ERROR, error=cause)
            raise
