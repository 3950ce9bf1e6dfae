"""The options that select messages."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated
from uuid import UUID

import typer
from psycopg.types.json import Jsonb

from relay.cli.options import call
from relay.config.model import duration
from relay.postgres.connection import Connection


class State(StrEnum):
    scheduled = "scheduled"
    ready = "ready"
    leased = "leased"
    retrying = "retrying"
    blocked = "blocked"
    dead = "dead"
    delivered = "delivered"


_PANEL = "Select messages"
ById = Annotated[UUID | None, typer.Option("--id", help="This message.", rich_help_panel=_PANEL)]
ByQueue = Annotated[str | None, typer.Option("--queue", help="A queue's name, or a glob.", rich_help_panel=_PANEL)]
ByKey = Annotated[str | None, typer.Option("--key", help="This key.", rich_help_panel=_PANEL)]
ByState = Annotated[State | None, typer.Option("--state", help="This state.", rich_help_panel=_PANEL)]
Since = Annotated[
    str | None,
    typer.Option(
        "--since",
        help="Sent, or if delivered then delivered, since: 90m, 2d or 2027-01-31T12:00Z. Local time without a zone.",
        rich_help_panel=_PANEL,
    ),
]


def select(
    connection: Connection, id: UUID | None, queue: str | None, key: str | None, state: State | None, since: str | None
) -> Jsonb:
    moment = None
    if since is not None:
        try:
            [(moment,)] = call(connection, "ago", span=duration(since))
        except ValueError:
            try:
                moment = datetime.fromisoformat(since).astimezone()
            except ValueError:
                problem = f"{since!r} is neither a duration such as 90m nor a time such as 2027-01-31T12:00Z"
                raise typer.BadParameter(problem, param_hint="--since") from None
    chosen = {"id": id, "queue": queue, "key": key, "state": state, "since": moment}
    return Jsonb({name: str(value) for name, value in chosen.items() if value is not None})
