"""The commands that install the schema and run the daemon."""

import signal
import sys
from typing import Annotated

import typer

from relay.cli.databases import Outcome, for_each, report
from relay.cli.options import ConfigFile, DatabaseGlob, Exit, LogFormat, LogsAs, chosen, full_config
from relay.config.model import Database
from relay.store import schema
from relay.store.connection import Direct, connect
from relay.telemetry import logs
lazy from relay.admin import captures
lazy from relay.daemon.supervisor import Supervisor


def migrate(
    config: ConfigFile = None,
    database: DatabaseGlob = None,
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL for your own migration tool instead.")] = False,
    installed: Annotated[
        int, typer.Option("--from", min=0, max=schema.VERSION, help="With --sql: the version already installed.")
    ] = 0,
) -> None:
    """Install or upgrade the relay schema. Safe to repeat, and to run twice at once."""
    if sql:
        print(schema.script(installed))
        return
    report(for_each(chosen(config, database), _migrate))


def _migrate(database: Database) -> Outcome:
    with connect(database) as connection:
        found = schema.migrate(connection)
        left = _renew_captures(Direct(connection))
    done = "is now at" if found.version < schema.VERSION else "is up to date at"
    return Outcome([f"The relay schema {done} version {max(found.version, schema.VERSION)}.", *left])


def _renew_captures(caller: Direct) -> list[str]:
    return list(captures.renew_old(caller))


def run(
    config: ConfigFile = None,
    database: DatabaseGlob = None,
    once: Annotated[
        bool, typer.Option("--once", help="Publish what is due, then exit: 1 if some could not go.")
    ] = False,
    log_format: LogsAs = LogFormat.text,
) -> None:
    """Publish the outbox to Kafka. SIGTERM stops it cleanly, and SIGHUP reloads the routes and databases."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(Exit.TROUBLE if once else 0))  # until the supervisor takes over
    logs.configure(as_json=log_format is LogFormat.json)
    if not Supervisor(lambda: full_config(config), database, once).run():
        raise typer.Exit(Exit.TROUBLE)
