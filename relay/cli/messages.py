"""The list and show commands."""

import base64
import json
from typing import Annotated, Any
from uuid import UUID

import simplejson
import typer
from rich.table import Column

from relay.cli import display
from relay.cli.databases import Link, Outcome, on_each, report
from relay.cli.display import plain
from relay.cli.options import AsJson, ConfigFile, DatabaseGlob, Exit
from relay.cli.selection import ById, ByKey, ByQueue, ByState, Since, Until, select
from relay.store import operating
from relay.store.operating import Selection, StoredMessage


def list_(
    config: ConfigFile = None,
    database: DatabaseGlob = None,
    id: ById = None,
    queue: ByQueue = None,
    key: ByKey = None,
    state: ByState = None,
    since: Since = None,
    until: Until = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="The most to list.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List messages: the undelivered in their order, then the delivered, newest first."""

    def find(link: Link) -> Outcome:
        rows = operating.find(link, select(link, id, queue, key, state, since, until), limit + 1)
        if as_json:
            return Outcome([], [_for_json(row) for row in rows[:limit]])
        more = [f"There are more than {limit}: narrow the selection, or raise --limit."] if rows[limit:] else []
        return Outcome([*display.messages(rows[:limit]), *more] if rows else ["No message matches."])

    report(on_each(config, database, find), as_json)


def show(
    id: Annotated[UUID, typer.Argument(metavar="ID")],
    config: ConfigFile = None,
    database: DatabaseGlob = None,
    as_json: AsJson = False,
) -> None:
    """Show one message whole, with its payload. Exits 1 if there is none."""

    def find(link: Link) -> Outcome | None:
        rows = operating.find(link, Selection(id), 1)
        return _whole(rows, as_json) if rows else None

    outcomes = {name: each for name, each in on_each(config, database, find).items() if each}
    if not outcomes:
        typer.echo(f"relay: no message has the id {id}; it may have left history", err=True)
        raise typer.Exit(Exit.TROUBLE)
    report(outcomes, as_json)


def _whole(rows: list[StoredMessage], as_json: bool) -> Outcome:
    if as_json:
        return Outcome([], _for_json(rows[0]))
    fields = display.table(Column(style="bold", no_wrap=True), Column(overflow="fold"))
    fields.show_header = False
    for name, value in rows[0]._asdict().items():
        if value is not None and value is not False and name != "traceback":
            fields.add_row(name, plain(json.dumps(value, ensure_ascii=False) if name == "headers" else value))
    return Outcome([fields, "", *rows[0].traceback.split("\n")] if rows[0].traceback else [fields])


def _for_json(message: StoredMessage) -> dict[str, Any]:
    payload, data = message.payload, message.payload_bytes
    return message._asdict() | {
        "payload": payload and simplejson.loads(payload, use_decimal=True),
        "payload_bytes": None if data is None else base64.b64encode(data).decode(),
    }
