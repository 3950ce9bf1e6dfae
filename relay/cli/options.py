"""What the commands have in common: their options, their connection and their exit codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Annotated

import psycopg
import simplejson
import typer

from relay.config.loading import load
from relay.config.model import Config, Database, DatabaseConfig
from relay.errors import RelayError, SchemaError
from relay.store import schema
from relay.store.connection import Direct, connect
lazy from relay.kafka import settings


class Exit(IntEnum):
    TROUBLE = 1  # the command ran, and found or left a problem
    USAGE = 2  # a mistake in the command line or the configuration
    DATABASE = 3  # the database cannot be reached, refused, or has the wrong schema


ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "-c", "--config", envvar="RELAY_CONFIG", help="The YAML file. Without one, RELAY_DATABASE_URL and so on."
    ),
]
DatabaseGlob = Annotated[
    str | None,
    typer.Option("--database", metavar="NAME", help="With `databases`: one of them, or a glob. The default is all."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class LogFormat(StrEnum):
    text = "text"
    json = "json"


LogsAs = Annotated[LogFormat, typer.Option(envvar="RELAY_LOG_FORMAT", help="How each line of the log is written.")]


def full_config(path: Path | None) -> Config:
    return load(Config, path, kafka_problem=settings.problem)


def exit_for(error: BaseException) -> Exit:
    is_mistake = isinstance(error, RelayError | psycopg.DataError | psycopg.errors.UndefinedTable)
    return Exit.USAGE if is_mistake and not isinstance(error, SchemaError) else Exit.DATABASE


def chosen(path: Path | None, glob: str | None) -> dict[str, Database]:
    """By name. That of a plain `database` is empty."""
    return {name: config.database for name, config in load(DatabaseConfig, path).each(glob).items()}


@contextmanager
def connected(address: Database, patience: str | None = None) -> Iterator[Direct]:
    with connect(address) as connection:
        caller = Direct(connection, patience)
        schema.require_unlocked(caller)
        schema.require(caller)
        yield caller


def print_json(value: object) -> None:
    print(simplejson.dumps(value, indent=2, default=lambda other: getattr(other, "isoformat", other.__str__)()))
