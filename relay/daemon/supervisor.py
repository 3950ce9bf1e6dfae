"""The process: starts a service for the database, and answers signals."""

import ctypes
import gc
import logging
import platform
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from importlib.metadata import version

from relay.config.model import Config
from relay.daemon.gauges import Gauges
from relay.daemon.health import healthz, readyz
from relay.daemon.service import Service
from relay.delivery.instruments import Instruments
from relay.errors import ConfigError
from relay.telemetry import logs
from relay.telemetry.sdk import Sdk

_SIGNAL_GAP = 0.1
_FINISH_SERVICE = 7.5  # with telemetry's share, this keeps a stop under 10 seconds
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


class Supervisor:
    def __init__(self, load: Callable[[], Config], is_once: bool) -> None:
        self._load = load
        self._is_once = is_once
        self._config = load()
        self._serves_http = self._config.http is not None and not is_once
        self._sdk = Sdk(prometheus=self._serves_http)
        self._instruments = Instruments(self._sdk.tracing)
        self._service = Service(self._config, self._instruments, is_once)
        self._gauges = Gauges(self._config.database, self._instruments.label, lambda: self._service.lanes())
        # Plain flags: a signal handler must not take a lock that the code it interrupted may hold.
        self._is_stopping = self._is_reloading = False

    def run(self) -> bool:
        """Relays until told to stop. With --once, until what is due has gone; False if some has not."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_is_stopping", True))
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_is_reloading", True))
        if self._serves_http and self._config.http:
            from relay.telemetry.http import serve  # its imports cost memory that most relays need not spend

            checks = {"/healthz": lambda: healthz(self._service.hang()), "/readyz": lambda: readyz(self._service)}
            serve(self._config.http, checks)
        _tune_memory()
        logs.event("relay.started", version=version("outbox-relay"), routes=_names(self._config))
        try:
            return self._supervise()
        finally:
            self._sdk.shutdown()
            logs.event("relay.stopped")

    def _supervise(self) -> bool:
        running, is_restarting = self._start(is_first=True), False
        while not self._is_stopping:
            if wait([running], _SIGNAL_GAP).done:
                is_all_delivered = running.result()
                if not is_restarting:
                    return is_all_delivered
                self._service = Service(self._config, self._instruments, self._is_once)
                running, is_restarting = self._start(is_first=False), False
            elif self._is_reloading and self._reload():
                self._service.stop(is_in_a_hurry=False)
                is_restarting = True
        self._service.stop()
        if wait([running], _FINISH_SERVICE).done:  # one that is stuck on a silent server is left to itself
            running.result()
        return not self._is_once

    def _start(self, is_first: bool) -> Future[bool]:
        return ThreadPoolExecutor(1, "pipeline").submit(self._service.run, is_first)

    def _reload(self) -> bool:
        """True if the routes have changed."""
        self._is_reloading = False
        try:
            routes = self._load().routes
        except ConfigError as error:
            logs.event("config.rejected", logging.ERROR, error=error)
            return False
        is_changed, self._config = routes != self._config.routes, self._config.model_copy(update={"routes": routes})
        logs.event("config.reloaded", routes=_names(self._config))
        return is_changed


def _names(config: Config) -> str:
    return ",".join(route.queue for route in config.routes)


def _tune_memory() -> None:
    # A page is thousands of short-lived tuples with no cycles, which the collector would walk again and again.
    gc.freeze()
    gc.set_threshold(200_000)
    # glibc would hand each page's memory back to the kernel and fault it in again, a third of the work at 100 KiB.
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_TRIM_THRESHOLD, 32 * 2**20)
        set_option(_M_MMAP_THRESHOLD, 8 * 2**20)
