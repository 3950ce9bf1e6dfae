"""Serves /metrics and the probes."""

import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from relay.errors import ConfigError

Check = Callable[[], tuple[bool, list[str]]]  # whether all is well, and the lines to answer with


def serve(address: tuple[str, int], checks: Mapping[str, Check]) -> None:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                status, body = 200, generate_latest()
            elif check := checks.get(path):
                is_ok, lines = check()
                status, body = 200 if is_ok else 503, "".join(f"{line}\n" for line in lines).encode()
            else:
                status, body = 404, f"try {', '.join(checks)} or /metrics\n".encode()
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
