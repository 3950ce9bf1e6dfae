"""The process: starts a service for each database, and answers signals."""

import ctypes
import gc
import logging
import platform
import resource
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from importlib.metadata import version

from relay.config.model import UNNAMED, Config
from relay.daemon.commons import Commons
from relay.daemon.gauges import Gauges
from relay.daemon.health import healthz, readyz
from relay.daemon.runner import Runner
from relay.daemon.service import Service
from relay.delivery.instruments import Instruments
from relay.delivery.room import Room
from relay.errors import ConfigError
from relay.kafka.topics import Topics
from relay.telemetry import logs
from relay.telemetry.sdk import Sdk
lazy from relay.telemetry.http import serve

_SIGNAL_GAP = 0.1
_FINISH_SERVICE = 7.5  # with telemetry's share, this keeps a stop under 10 seconds
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


class Supervisor:
    """`glob` chooses among the configuration's `databases`."""

    def __init__(self, load: Callable[[], Config], glob: str | None, is_once: bool) -> None:
        self._load = load
        self._glob = glob
        self._is_once = is_once
        self._config = load()
        self._is_many = bool(self._config.databases)
        configs = self._config.each(glob)
        self._serves_http = self._config.http is not None and not is_once
        self._sdk = Sdk(prometheus=self._serves_http)
        self._commons = Commons(Topics(self._config.kafka), Room() if self._is_many else None)
        self._ended = threading.Event()
        self._runners = {name: self._runner(config) for name, config in configs.items()}  # replaced, never changed
        self._leaving: list[Runner] = []
        Gauges(lambda: self._runners.values())
        # Plain flags: a signal handler must not take a lock that the code it interrupted may hold.
        self._is_stopping = self._is_reloading = False

    def run(self) -> bool:
        """Relays until told to stop. With --once, until what is due has gone; False if some has not.

        If a database could not be used, it raises that error once the others are done.
        """
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_is_stopping", True))
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_is_reloading", True))
        if self._serves_http and self._config.http:
            checks = {"/healthz": lambda: healthz(self._services()), "/readyz": lambda: readyz(self._services())}
            serve(self._config.http, checks)
        _tune_memory(self._is_many)
        if self._is_many:
            _allow_many_sockets()
        logs.event("relay.started", version=version("outbox-relay"), **self._summary())
        try:
            return self._supervise()
        finally:
            self._sdk.shutdown()
            logs.event("relay.stopped")

    def _runner(self, config: Config) -> Runner:
        instruments = Instruments(self._sdk.tracing, config.name)
        return Runner(config, self._commons, instruments, self._is_once, self._ended.set)

    def _services(self) -> dict[str, Service]:
        return {name: runner.service for name, runner in self._runners.items()}

    def _supervise(self) -> bool:
        for runner in self._runners.values():
            runner.start(is_first=self._is_once or not self._is_many)  # one that lacks rights must not end the others
        while not self._is_stopping:
            self._ended.wait(_SIGNAL_GAP)
            self._ended.clear()
            if not self._commons.topics.thread.is_alive():
                raise RuntimeError("the thread that looks up topics has died")
            if room := self._commons.room:
                room.databases = len(self._runners)
            have_ended = [runner.tend() for runner in self._runners.values()]
            if all(have_ended):
                return _is_all_delivered([runner.running for runner in self._runners.values()])
            if self._is_reloading:
                self._reload()
            self._leaving = [runner for runner in self._leaving if not runner.running.done()]
        return self._stop()

    def _stop(self) -> bool:
        runners = [*self._runners.values(), *self._leaving]
        for runner in runners:
            runner.service.stop()
        # One that is stuck on a silent server is left to itself.
        ended = wait([runner.running for runner in runners], _FINISH_SERVICE).done
        if not self._is_many:
            _is_all_delivered(list(ended))
        return not self._is_once

    def _reload(self) -> None:
        """Takes over the routes and `databases`. The other settings are the process's own, and stay."""
        self._is_reloading = False
        try:
            loaded = self._load()
            if bool(loaded.databases) != self._is_many:
                raise ConfigError("changing between database and databases takes a restart")
            config = self._config.model_copy(update={"routes": loaded.routes, "databases": loaded.databases})
            configs = config.each(self._glob)
        except ConfigError as error:
            logs.event("config.rejected", logging.ERROR, error=error)
            return
        before, self._config = self._runners, config
        self._runners = {name: before.get(name) or self._runner(each) for name, each in configs.items()}
        logs.event("config.reloaded", **self._summary())
        for name in before.keys() - configs.keys():
            logs.event("database.removed", database=name)
            before[name].service.stop(is_in_a_hurry=False)
            self._leaving.append(before[name])
        for name, runner in self._runners.items():
            if name in before:
                runner.change(configs[name])
            else:
                logs.event("database.added", database=name)
                runner.start(is_first=False)

    def _summary(self) -> dict[str, object]:
        routes = ",".join(route.queue for route in self._config.routes)
        return {"routes": routes} if UNNAMED in self._runners else {"routes": routes, "databases": len(self._runners)}


def _is_all_delivered(ended: list[Future[bool]]) -> bool:
    """Raises what ended one of them."""
    results = [each.result() for each in ended]
    return all(results)


def _tune_memory(is_many: bool) -> None:
    # A page is thousands of short-lived tuples with no cycles, which the collector would walk again and again.
    gc.freeze()
    gc.set_threshold(200_000)
    # glibc would hand each page's memory back to the kernel and fault it in again, a third of the work at 100 KiB.
    if platform.libc_ver()[0] == "glibc":
        set_option = ctypes.CDLL(None).mallopt
        set_option(_M_TRIM_THRESHOLD, 32 * 2**20)
        set_option(_M_MMAP_THRESHOLD, 8 * 2**20)
        if is_many:  # each arena keeps that much, and with hundreds of threads there would be eight for each core
            set_option(_M_ARENA_MAX, 4)


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 would be reached at about a hundred databases."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
