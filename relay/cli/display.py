"""Shows messages and figures in a terminal. Whatever users wrote goes through `plain`."""

import sys
import time
from collections.abc import Iterator, Sequence
from datetime import datetime

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from relay.admin.words import moment, span
from relay.store.operating import StoredMessage
from relay.telemetry.logs import printable

_COLOURS = {"retrying": "yellow", "blocked": "yellow", "dead": "red", "delivered": "green"}


def console() -> Console:
    """In a pipe nothing is wrapped or cut, so the output can be searched."""
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 10_000)


def plain(value: object, style: str = "") -> Text:
    if isinstance(value, datetime):
        value = moment(value)
    return Text("" if value is None else printable(str(value)), style)


def state(name: str, value: object = None) -> Text:
    return plain(name if value is None else value, _COLOURS.get(name, ""))


def table(*columns: str | Column) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="bold")


def messages(rows: Sequence[StoredMessage]) -> Iterator[RenderableType]:
    """The id is never cut, since it is what the next command needs. Each distinct error follows once."""
    listing = table(
        Column("ID", no_wrap=True, min_width=36),
        Column("QUEUE", overflow="fold"),
        Column("KEY", overflow="fold"),
        Column("STATE", no_wrap=True),
        Column("TRIES", justify="right", no_wrap=True),
        Column("AGE", justify="right", no_wrap=True),
    )
    errors: dict[str, list[str]] = {}
    for row in rows:
        cells = (plain(row.id), plain(row.queue), plain(row.key), state(row.state), plain(row.attempts))
        listing.add_row(*cells, span(max(0, time.time() - row.created_at.timestamp())))
        if row.last_error:
            errors.setdefault(row.last_error, []).append(str(row.id))
    yield listing
    for error, (first, *others) in errors.items():
        more = f" and {len(others)} more" if others else ""
        yield plain(f"{first}{more}: ", "yellow") + plain(error)


def progress(is_hidden: bool = False) -> Progress:
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(
        *columns, console=Console(stderr=True), transient=True, disable=is_hidden or not sys.stderr.isatty()
    )
