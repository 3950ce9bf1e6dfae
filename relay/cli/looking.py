"""The commands that only look: status, list and show."""

import base64
import json
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Annotated, Any
from uuid import UUID

import simplejson
import typer
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column
from rich.text import Text

from relay.cli import display, problems
from relay.cli.display import plain
from relay.cli.options import AsJson, ConfigFile, Exit, call, database, print_json
from relay.cli.selection import ById, ByKey, ByQueue, ByState, Since, select
from relay.postgres.connection import Connection
from relay.postgres.queries import query

_STATES = ("ready", "leased", "retrying", "blocked", "scheduled", "dead")
_BARS = "▁▂▃▄▅▆▇█"


def status(
    config: ConfigFile = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it live, with graphs of rate and lag.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the queues, the relays, and each problem with its fix. Exits 1 if there is a problem."""
    with database(config) as connection:
        if watch:
            _watch(connection, as_json)
        report = read_status(connection)
    if as_json:
        print_json(report)
    else:
        out = display.console()
        for part in _render(report):
            out.print(part, soft_wrap=isinstance(part, Text))  # a fix that is copied must not hold a line break
    if report["problems"]:
        raise typer.Exit(Exit.TROUBLE)


def read_status(connection: Connection) -> dict[str, Any]:
    report: dict[str, Any] = call(connection, "status")[0][0]
    for problem in report["problems"]:
        problem["summary"], problem["fix"] = problems.explain(problem)
    return report


def _render(report: dict[str, Any]) -> Iterator[RenderableType]:
    queues, relays = report["queues"], report["relays"]
    states = [name for name in _STATES if name == "ready" or any(queue["counts"][name] for queue in queues)]
    headings = [*(name.upper() for name in states), "OLDEST", "RATE/S"]
    listing = display.table(Column("QUEUE", overflow="fold"), *(Column(name, justify="right") for name in headings))
    for queue in queues:
        notes = [note for note, on in (("pull", queue["kind"] == "pull"), ("paused", queue["paused"])) if on]
        counts = [
            display.state(name, f"{'~' if queue['approximate'] and n > 100 else ''}{n:,}") if n else plain(0, "dim")
            for name in states
            for n in [queue["counts"][name]]
        ]
        name = plain(queue["queue"]) + plain(f" ({', '.join(notes)})" if notes else "", "dim")
        listing.add_row(name, *counts, display.span(queue["oldest_due_seconds"]), f"{queue['delivered_per_second']:,}")
    yield listing if queues else "The outbox is empty."
    yield ""
    listing = display.table(Column("RELAY", overflow="fold"), "ROUTES", "LANES (OF 60)")
    for relay in relays:
        lanes = [f"{queue} {held}" for queue, held in sorted(relay["lanes"].items())]
        shown = ", ".join(lanes[:6]) + (f" and {len(lanes) - 6} more queues" if lanes[6:] else "")
        listing.add_row(plain(relay["name"]), plain(", ".join(relay["routes"])), plain(shown or "-"))
    yield listing if relays else "No relay is running."
    yield ""
    for problem in report["problems"]:
        yield plain("! ", "bold red") + plain(problem["summary"])
        yield plain(f"  Fix: {problem['fix']}", "cyan")
    if not report["problems"]:
        yield plain("No problems.", "green")


def _watch(connection: Connection, as_json: bool) -> None:
    rates: deque[float] = deque(maxlen=50)
    lags: deque[float] = deque(maxlen=50)
    with Live(console=display.console(), auto_refresh=False, redirect_stdout=False) as live:
        while True:
            report = read_status(connection)
            rates.append(sum(queue["delivered_per_second"] for queue in report["queues"]))
            lags.append(max((queue["oldest_due_seconds"] or 0 for queue in report["queues"]), default=0))
            graphs: list[RenderableType] = [
                _graph("rate", rates, f"{rates[-1]:,.0f}/s"),
                _graph("lag ", lags, display.span(lags[-1])),
                "",
            ]
            view = Group(*graphs, *_render(report))
            if as_json:
                print(json.dumps(report), flush=True)
            elif live.console.is_terminal:
                live.update(view, refresh=True)
            else:
                live.console.print(view)
            time.sleep(1)


def _graph(name: str, values: Iterable[float], now: str) -> Text:
    top = max(values) or 1
    bars = "".join(_BARS[round(value / top * (len(_BARS) - 1))] for value in values)
    return plain(f"{name} ", "bold") + plain(bars, "cyan") + plain(f" {now}")


def find(connection: Connection, selection: Jsonb, most: int) -> list[dict[str, Any]]:
    return (
        connection.cursor(row_factory=dict_row)
        .execute(query("find"), {"selection": selection, "most": most})
        .fetchall()
    )


def list_(
    config: ConfigFile = None,
    id: ById = None,
    queue: ByQueue = None,
    key: ByKey = None,
    state: ByState = None,
    since: Since = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="The most to list.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List messages: the undelivered in their order, then the delivered, newest first."""
    with database(config) as connection:
        rows = find(connection, select(connection, id, queue, key, state, since), limit + 1)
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
    with database(config) as connection:
        rows = find(connection, Jsonb({"id": str(id)}), 1)
    if not rows:
        typer.echo(f"relay: no message has the id {id}; it may have left history", err=True)
        raise typer.Exit(Exit.TROUBLE)
    if as_json:
        print_json(_for_json(rows[0]))
        return
    fields = display.table(Column(style="bold", no_wrap=True), Column(overflow="fold"))
    fields.show_header = False
    for name, value in rows[0].items():
        if value is not None and value is not False:
            fields.add_row(name, plain(json.dumps(value, ensure_ascii=False) if name == "headers" else value))
    display.console().print(fields)


def _for_json(row: dict[str, Any]) -> dict[str, Any]:
    """The payload stays as PostgreSQL printed it, so numbers keep their digits."""
    payload, data = row["payload"], row["payload_bytes"]
    return row | {
        "payload": payload and simplejson.loads(payload, use_decimal=True),
        "payload_bytes": None if data is None else base64.b64encode(data).decode(),
    }
