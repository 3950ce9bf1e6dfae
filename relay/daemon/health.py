"""Serves /healthz, /readyz and /metrics."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from relay.daemon.pump import Pump
from relay.errors import ConfigError

_HUNG_AFTER = 60  # longer than any one wait for PostgreSQL or Kafka


def unhealthy(pump: Pump | None) -> str | None:
    """What is wrong with the process itself. An outage elsewhere is not: a restart would not mend it."""
    if pump is None:
        return None
    for thread in (pump.upkeep.thread, pump.publisher.cluster.thread):
        if not thread.is_alive():
            return f"the {thread.name} thread has died"
    if time.monotonic() - min(pump.stepped_at, pump.upkeep.tried_at) > _HUNG_AFTER:
        return "a thread has hung"
    return None


def unready(pump: Pump | None) -> str | None:
    if pump is None or pump.upkeep.grant.valid_until < time.monotonic():
        return "PostgreSQL cannot be reached"
    return unhealthy(pump) if pump.publisher.cluster.reachable else "Kafka cannot be reached"


def serve(address: tuple[str, int], pump: Callable[[], Pump | None]) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                status, body = 200, generate_latest()
            elif check := {"/healthz": unhealthy, "/readyz": unready}.get(path):
                problem = check(pump())
                status, body = 503 if problem else 200, f"{problem or 'ok'}\n".encode()
            else:
                status, body = 404, b"try /healthz, /readyz or /metrics\n"
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Type", CONTENT_TYPE_PLAIN_0_0_4)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """A probe every few seconds is not news."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET

    try:
        server = Server(address, Handler)
    except OSError as error:
        raise ConfigError(f"http: cannot listen on {address[0]}:{address[1]}: {error.strerror}") from None
    threading.Thread(target=server.serve_forever, args=(3600,), name="http", daemon=True).start()
