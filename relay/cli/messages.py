"""The list and show commands."""

import base64
import json
from typing import Annotated, Any
from uuid import UUID

import simplejson
import typer
from rich.table import Column

from relay.cli import display
from relay.cli.display import plain
from relay.cli.options import AsJson, ConfigFile, Exit, database, print_json
from relay.cli.selection import ById, ByKey, ByQueue, ByState, Since, Until, select
from relay.store import operating
from relay.store.operating import Selection, StoredMessage
from relay.telemetry.logs import printable


def list_(
    config: ConfigFile = None,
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
    with database(config) as caller:
        rows = operating.find(caller, select(caller, id, queue, key, state, since, until), limit + 1)
    if as_json:
        print_json([_for_json(row) for row in rows[:limit]])
        return
    if rows:
        display.print_messages(rows[:limit])
    else:
        print("No message matches.")
    if rows[limit:]:
        print(f"There are more than {limit}: narrow the selection, or raise --limit.")


def show(id: Annotated[UUID, typer.Argument(metavar="ID")], config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Show one message whole, with its payload. Exits 1 if there is none."""
    with database(config) as caller:
        rows = operating.find(caller, Selection(id), 1)
    if not rows:
        typer.echo(f"relay: no message has the id {id}; it may have left history", err=True)
        raise typer.Exit(Exit.TROUBLE)
    if as_json:
        print_json(_for_json(rows[0]))
        return
    fields = display.table(Column(style="bold", no_wrap=True), Column(overflow="fold"))
    fields.show_header = False
    for name, value in rows[0]._asdict().items():
        if value is not None and value is not False and name != "traceback":
            fields.add_row(name, plain(json.dumps(value, ensure_ascii=False) if name == "headers" else value))
    display.console().print(fields)
    if rows[0].traceback:
        print("", *map(printable, rows[0].traceback.split("\n")), sep="\n")


def _for_json(message: StoredMessage) -> dict[str, Any]:
    payload, data = message.payload, message.payload_bytes
    return message._asdict() | {
        "payload": payload and simplejson.loads(payload, use_decimal=True),
        "payload_bytes": None if data is None else base64.b64encode(data).decode(),
    }
