"""The commands that install the schema and run the daemon."""

from enum import StrEnum
from typing import Annotated

import typer

from relay.cli.options import ConfigFile, Exit, full_config
from relay.config.loading import load
from relay.config.model import DatabaseConfig
from relay.postgres import migrations
from relay.postgres.connection import connect
from relay.telemetry import logs


class LogFormat(StrEnum):
    text = "text"
    json = "json"


def migrate(
    config: ConfigFile = None,
    sql: Annotated[bool, typer.Option("--sql", help="Print the SQL for your own migration tool instead.")] = False,
    installed: Annotated[
        int, typer.Option("--from", min=0, max=migrations.VERSION, help="With --sql: the version already installed.")
    ] = 0,
) -> None:
    """Install or upgrade the relay schema. Safe to repeat, and to run twice at once."""
    if sql:
        print(migrations.script(installed))
        return
    with connect(load(DatabaseConfig, config).database) as connection:
        found = migrations.migrate(connection)
    done = "is up to date at" if found == migrations.VERSION else "is now at"
    print(f"The relay schema {done} version {migrations.VERSION}.")


def run(
    config: ConfigFile = None,
    once: Annotated[
        bool, typer.Option("--once", help="Publish what is due, then exit: 1 if some could not go.")
    ] = False,
    log_format: Annotated[LogFormat, typer.Option(envvar="RELAY_LOG_FORMAT")] = LogFormat.text,
) -> None:
    """Publish the outbox to Kafka. SIGTERM stops it cleanly, and SIGHUP reloads the routes."""
    from relay.daemon.service import Service

    logs.configure(as_json=log_format is LogFormat.json)
    if not Service(lambda: full_config(config)).run(once):
        raise typer.Exit(Exit.TROUBLE)
