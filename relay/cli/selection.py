"""The options that select messages."""

from datetime import datetime
from typing import Annotated
from uuid import UUID

import typer

from relay.admin.moments import read_moment
from relay.errors import RelayError
from relay.store.operating import Selection, State
from relay.store.queries import Caller

_PANEL = "Select messages"
ById = Annotated[UUID | None, typer.Option("--id", help="This message.", rich_help_panel=_PANEL)]
ByQueue = Annotated[str | None, typer.Option("--queue", help="A queue's name, or a glob.", rich_help_panel=_PANEL)]
ByKey = Annotated[
    str | None,
    typer.Option("--key", help="This key: its text, or its bytes in hex, as in bytes:00ff.", rich_help_panel=_PANEL),
]
ByState = Annotated[State | None, typer.Option("--state", help="This state.", rich_help_panel=_PANEL)]
Since = Annotated[
    str | None,
    typer.Option(
        "--since",
        help="Sent, or if delivered then delivered, since: 90m, 2d or 2027-01-31T12:00Z. Local time without a zone.",
        rich_help_panel=_PANEL,
    ),
]
Until = Annotated[str | None, typer.Option("--until", help="Up to then, as for --since.", rich_help_panel=_PANEL)]


def select(
    caller: Caller,
    id: UUID | None,
    queue: str | None,
    key: str | None,
    state: State | None,
    since: str | None,
    until: str | None,
) -> Selection:
    return Selection(id, queue, key, state, moment(caller, since, "--since"), moment(caller, until, "--until"))


def moment(caller: Caller, text: str | None, option: str) -> datetime | None:
    try:
        return None if text is None else read_moment(caller, text)
    except RelayError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None
