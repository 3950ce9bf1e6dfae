"""The entry point: lists the commands, and turns errors into one line and an exit code."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
import typer
from typer.core import TyperCommand, TyperGroup

from relay.cli import actions, adopt, capture, check, messages, receivers, run, status, web
from relay.cli.options import Exit, exit_for
from relay.errors import RelayError
from relay.store.errors import describe
from relay.telemetry.logs import printable


class _PlainFlags:
    """Typer would show a flag as if it took a value, <bool>."""

    def get_params(self, context: Any) -> Any:
        parameters = super().get_params(context)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = " "
        return parameters


class _Command(_PlainFlags, TyperCommand): ...


class _Group(_PlainFlags, TyperGroup): ...


app = typer.Typer(
    cls=_Group,
    help="A transactional outbox for PostgreSQL and Kafka: at least once, in order per key.",
    epilog="Exit codes: 0 done; 1 a problem was found or left; 2 a mistake in the command or the configuration; "
    "3 the database cannot be used.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Run": (run.migrate, check.check, run.run, receivers.worker),
    "Send from your own tables": (capture.capture, capture.uncapture, capture.backfill, adopt.adopt),
    "See": (status.status, messages.list_, messages.show, web.web),
    "Fix": (actions.retry, actions.discard, actions.move, actions.replay, actions.purge, actions.pause, actions.resume),
    "Fix a worker or an inbox": (receivers.take_back, receivers.skip, receivers.forget),
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_").replace("_", "-"), cls=_Command, rich_help_panel=panel)(command)


def main() -> None:
    code: object = 0
    try:
        app(prog_name="relay")
    except SystemExit as done:
        code = done.code
    except (RelayError, psycopg.Error) as error:
        print(f"relay: {printable(describe(error))}", file=sys.stderr)
        code = exit_for(error)
    except Exception:
        traceback.print_exc()
        code = Exit.TROUBLE
    with suppress(BrokenPipeError):
        sys.stdout.flush()
    # A normal exit would wait for any thread that is stuck on a dead server.
    os._exit(code if isinstance(code, int) else 0)
