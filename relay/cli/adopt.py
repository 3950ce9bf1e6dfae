"""The adopt command."""

from typing import Annotated, Any

import typer

from relay.admin.words import count
from relay.cli.databases import Link, Outcome, on_each, report
from relay.cli.options import AsJson, ConfigFile, DatabaseGlob
from relay.errors import RelayError
from relay.store import adopting
from relay.store.retrying import giving_way

_LAYOUT, _CONNECT, _PENDING = "How a row becomes a message", "As your connector has it", "Rows that are there already"


def _option(name: str, metavar: str | None, panel: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, rich_help_panel=panel, help=help)


def adopt(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="Your outbox table, named as in SQL.")],
    config: ConfigFile = None,
    database: DatabaseGlob = None,
    preset: Annotated[
        str | None, _option("--preset", "debezium", _LAYOUT, "The layout of Debezium's outbox event router.")
    ] = None,
    queue: Annotated[
        str | None, _option("--queue", "NAME", _LAYOUT, "The queue, with {column} where a column's value goes.")
    ] = None,
    payload: Annotated[str | None, _option("--payload", "COLUMN", _LAYOUT, "text, json, jsonb or bytea.")] = None,
    key: Annotated[str | None, _option("--key", "COLUMN", _LAYOUT, "text, an integer, uuid or bytea.")] = None,
    id: Annotated[str | None, _option("--id", "COLUMN", _LAYOUT, "A uuid. Without it, a new one.")] = None,
    headers: Annotated[str | None, _option("--headers", "COLUMN", _LAYOUT, "A json or jsonb object.")] = None,
    header: Annotated[
        list[str] | None, _option("--header", "NAME=COLUMN", _LAYOUT, "One more header. It may be repeated.")
    ] = None,
    key_converter: Annotated[str | None, _option("--key-converter", "CLASS", _CONNECT, "key.converter")] = None,
    value_converter: Annotated[str | None, _option("--value-converter", "CLASS", _CONNECT, "value.converter")] = None,
    no_schemas: Annotated[bool, _option("--no-schemas", None, _CONNECT, "schemas.enable=false")] = False,
    pending: Annotated[
        str | None, _option("--pending", "CONDITION", _PENDING, "Send those that meet this SQL condition first.")
    ] = None,
    order_by: Annotated[str, _option("--order-by", "A,B", _PENDING, "The columns that give their order.")] = "",
    undo: Annotated[bool, typer.Option("--undo", help="Stop sending the table's rows.")] = False,
    as_json: AsJson = False,
) -> None:
    """Send each row that is inserted into an existing outbox table, in the inserting transaction.

    Run it as a role that owns the table and the relay schema.
    """
    columns = queue, payload, key, id, headers, _header_columns(header or [])
    layout = adopting.Layout(preset, *columns, key_converter, value_converter, False if no_schemas else None)
    order = [name.strip() for name in order_by.split(",") if name.strip()]

    def work(link: Link) -> Outcome:
        if undo:
            sent, was_adopted = 0, giving_way()(adopting.unadopt, link, table)
            said = f"The rows of {table} are no longer sent." if was_adopted else f"{table} was not adopted."
        else:
            sent = giving_way()(adopting.adopt, link, table, layout, pending, order)
            said = f"Each row inserted into {table} is now sent. Brought in: {count(sent, 'pending row')}."
        return Outcome([said], {"table": table, "adopted": not undo, "sent": sent})

    report(on_each(config, database, work), as_json)


def _header_columns(pairs: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for pair in pairs:
        name, _, column = pair.partition("=")
        if not (name and column) or name in columns:
            raise RelayError(f"--header {pair}: write NAME=COLUMN, once for each name")
        columns[name] = column
    return columns
