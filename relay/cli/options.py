"""What the commands have in common: their options, their connection and their exit codes."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Annotated

import simplejson
import typer

from relay.config.loading import load
from relay.config.model import Config, DatabaseConfig
from relay.store import schema
from relay.store.connection import Direct, connect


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
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def full_config(path: Path | None) -> Config:
    from relay.kafka import settings  # only the commands that talk to Kafka load its driver

    return load(Config, path, kafka_problem=settings.problem)


@contextmanager
def database(path: Path | None) -> Iterator[Direct]:
    with connect(load(DatabaseConfig, path).database) as connection:
        caller = Direct(connection)
        schema.require_unlocked(caller)
        schema.require(caller)
        yield caller


def print_json(value: object) -> None:
    print(simplejson.dumps(value, indent=2, default=lambda other: getattr(other, "isoformat", other.__str__)()))
