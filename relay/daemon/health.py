"""Serves /healthz, /readyz and /metrics."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from relay.daemon.service import Service
from relay.errors import ConfigError
from relay.telemetry.logs import printable
from relay.trouble import MAKES_UNREADY


def healthz(service: Service) -> tuple[bool, list[str]]:
    hang = service.hang()
    return hang is None, [hang or "ok"]


def readyz(service: Service) -> tuple[bool, list[str]]:
    """A line for each trouble. One that is a message's own, or was asked for, is listed below an "ok"."""
    if hang := service.hang():
        return False, [hang]
    troubles = service.troubles()
    lines = [printable(trouble.summary) for trouble in troubles]
    is_ready = not any(trouble.kind in MAKES_UNREADY for trouble in troubles)
    return is_ready, ["ok", *lines] if is_ready else lines


def serve(address: tuple[str, int], service: Callable[[], Service]) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                status, body = 200, generate_latest()
            elif check := {"/healthz": healthz, "/readyz": readyz}.get(path):
                is_ok, lines = check(service())
                status, body = 200 if is_ok else 503, "".join(f"{line}\n" for line in lines).encode()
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
