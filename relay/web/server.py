"""Serves the page until the process is told to stop."""

import secrets
import signal
import socket
import sys
from collections.abc import Mapping

import uvicorn

from relay.config.model import Database
from relay.errors import ConfigError
from relay.telemetry import logs
from relay.web.app import create_app

_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_STOP_TIMEOUT = 5
_SHORTEST_TOKEN = 16


def serve(databases: Mapping[str, Database], address: tuple[str, int], token: str | None, is_read_only: bool) -> None:
    """Given no token, it makes one and prints it in a link. One that it is given is never printed."""
    if token is not None and len(token) < _SHORTEST_TOKEN:
        raise ConfigError(f"RELAY_WEB_TOKEN needs at least {_SHORTEST_TOKEN} characters: try `openssl rand -hex 24`")
    host, port = address
    try:
        listener = socket.create_server(address, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"--listen: cannot listen on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host = _LOOPBACK_FOR.get(host, host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
    if token is None:
        token = secrets.token_urlsafe(24)
        # A browser sends a cookie to every port of its host, but only below the cookie's path.
        url += f"{secrets.token_hex(8)}/"
        print(f"Sign in at {url}sign-in?token={token}", flush=True)
    logs.event("web.started", url=url, read_only=is_read_only)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again once it has stopped
    app = create_app(databases, token, is_read_only)
    # A request's line can hold the token or a key, so none is logged.
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_STOP_TIMEOUT,
    )
    uvicorn.Server(config).run([listener])
