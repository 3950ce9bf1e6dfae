"""Wires the daemon together, and answers signals."""

import gc
import logging
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.metadata import version

from relay.config.model import Config
from relay.daemon.instruments import Instruments
from relay.daemon.once import Once
from relay.daemon.pump import Pump
from relay.errors import ConfigError
from relay.postgres import migrations
from relay.postgres.connection import Session
from relay.telemetry import logs
from relay.telemetry.sdk import Sdk


class Service:
    def __init__(self, load: Callable[[], Config]) -> None:
        self._load = load
        self._config = load()
        self._pump: Pump | None = None
        # Plain flags: a signal handler must not take a lock that the code it interrupted may hold.
        self._stopping = self._reloading = False

    def run(self, once: bool) -> bool:
        """Relays until told to stop. With `once`, until what is due has gone; False if some has not."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_reloading", True))
        config = self._config
        sdk = Sdk(prometheus=config.http is not None and not once)
        instruments = Instruments(config.database, sdk.tracing)
        instruments.lanes = lambda: self._pump.upkeep.grant.lanes if self._pump else {}
        if config.http and not once:
            from relay.daemon import health  # its imports cost memory that most relays need not spend

            health.serve(config.http, lambda: self._pump)
        self._check_schema(patiently=not once)
        _tune_interpreter()
        logs.event("relay.started", version=version("outbox-relay"), routes=",".join(r.queue for r in config.routes))
        try:
            while not self._stopping:
                pump = self._pump = Pump(self._config, instruments)
                finish = Once(pump, Session(config.database), config.lease.total_seconds()) if once else None
                try:
                    while not self._stopping and not (self._reloading and self._reload()):
                        pump.step()
                        if finish and finish.is_over():
                            for queue, count in finish.remaining.items():
                                logs.event("queue.undelivered", logging.ERROR, queue=queue, count=count)
                            return not finish.remaining
                finally:
                    self._pump = None
                    pump.close()
            return not once
        finally:
            flushing = threading.Thread(target=sdk.shutdown, daemon=True)
            flushing.start()
            flushing.join(1.5)
            logs.event("relay.stopped")

    def _check_schema(self, patiently: bool) -> None:
        """A sidecar may start before its database, so the daemon waits for it, while still heeding signals."""
        session = Session(self._config.database)
        call = session.call if patiently else session.once

        def check() -> None:
            migrations.require(call("schema_version")[0][0] if call("has_schema")[0][0] else 0)
            session.close()

        checking = ThreadPoolExecutor(1).submit(check)
        while not self._stopping:
            if wait([checking], timeout=0.1).done:
                return checking.result()
        return None

    def _reload(self) -> bool:
        """True if the routes have changed. The pump is then stopped cleanly and started anew."""
        self._reloading = False
        try:
            routes = self._load().routes
        except ConfigError as error:
            logs.event("config.rejected", logging.ERROR, error=error)
            return False
        changed, self._config = routes != self._config.routes, self._config.model_copy(update={"routes": routes})
        logs.event("config.reloaded", routes=",".join(route.queue for route in routes))
        return changed


def _tune_interpreter() -> None:
    # A page is thousands of short-lived tuples with no cycles, which the collector would walk again and again.
    gc.freeze()
    gc.set_threshold(200_000)
    # The database threads need the interpreter for a moment after each read from their sockets.
    sys.setswitchinterval(0.0005)
