"""The web command."""

import os
from typing import Annotated

import typer

from relay.cli.options import ConfigFile, DatabaseGlob, LogFormat, LogsAs, chosen
from relay.config.model import address
from relay.errors import RelayError
from relay.telemetry import logs


def web(
    config: ConfigFile = None,
    database: DatabaseGlob = None,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to serve the page.")] = "127.0.0.1:9470",
    read_only: Annotated[bool, typer.Option("--read-only", help="Show everything, and change nothing.")] = False,
    log_format: LogsAs = LogFormat.text,
) -> None:
    """See what is stuck, and fix it, in a browser. Without RELAY_WEB_TOKEN, it prints a link to sign in with."""
    try:
        where = address(listen)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--listen") from None
    try:
        from relay.web.server import serve
    except ModuleNotFoundError as error:
        raise RelayError(
            f"the page needs {error.name}: install outbox-relay with its extra `web`, "
            'as with `pip install ".[web]"` in its folder'
        ) from None
    databases = chosen(config, database)
    logs.configure(as_json=log_format is LogFormat.json)
    serve(databases, where, os.environ.get("RELAY_WEB_TOKEN", "").strip() or None, read_only)
