"""The commands that capture a table, and send the rows that it already has."""

import csv
import sys
import time
from typing import Annotated

import psycopg
import tenacity
import typer

from relay.admin.words import count
from relay.cli import display
from relay.cli.databases import Link, Outcome, on_each, report
from relay.cli.options import AsJson, ConfigFile, DatabaseGlob
from relay.store import capturing
from relay.store.capturing import Via, Wanted
lazy from relay.admin import captures

Table = Annotated[str, typer.Argument(metavar="TABLE", help="Named as in SQL.")]
OneQueue = Annotated[str | None, typer.Option("--queue", help="Only its capture to this queue.")]

_TELL_EVERY = 5


def capture(
    table: Table,
    queue: Annotated[str, typer.Option(help="The queue for its changes.")],
    columns: Annotated[list[str], typer.Option(metavar="A,B", help="The columns that may leave the database.")],
    via: Annotated[Via, typer.Option(help="From a trigger, or from the log, which costs writers less.")] = Via.trigger,
    envelope: Annotated[
        bool, typer.Option("--envelope", help="Send the row before and after, for audit logs.")
    ] = False,
    config: ConfigFile = None,
    database: DatabaseGlob = None,
) -> None:
    """Turn a table's changes into messages. Run it as a role that owns the table and the relay schema."""
    names = [name.strip() for line in csv.reader(columns, skipinitialspace=True) for name in line if name.strip()]
    wanted, way = Wanted(table, queue, names, envelope, via.value), "from the log" if via is Via.log else "by trigger"

    def work(link: Link) -> Outcome:
        if captures.capture(link.caller, link.address, wanted):
            return Outcome([f"{table} is now captured {way}, to {queue}. `relay backfill` sends the rows that it has."])
        return Outcome([f"{table} is already captured {way}, to {queue}. Nothing was changed."])

    report(on_each(config, database, work))


def uncapture(table: Table, queue: OneQueue = None, config: ConfigFile = None, database: DatabaseGlob = None) -> None:
    """End a table's captures. Changes that were committed before are still sent."""

    def work(link: Link) -> Outcome:
        queues = captures.uncapture(link.caller, link.address, table, queue)
        return Outcome([f"{table} is no longer captured to {', '.join(queues)}."])

    report(on_each(config, database, work))


def backfill(
    table: Table,
    queue: OneQueue = None,
    config: ConfigFile = None,
    database: DatabaseGlob = None,
    rows: Annotated[int, typer.Option(min=1, max=100_000, help="Rows locked and sent in each transaction.")] = 1000,
    restart: Annotated[bool, typer.Option("--restart", help="Begin again from the first row.")] = False,
    as_json: AsJson = False,
) -> None:
    """Send the existing rows of a captured table while writes go on. It resumes where it last stopped.

    Run it as the role that captured the table.
    """
    report(on_each(config, database, lambda link: _backfill(link, table, queue, rows, restart)), as_json)


def _backfill(link: Link, table: str, queue: str | None, rows: int, restart: bool) -> Outcome:
    giving_way = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((psycopg.errors.LockNotAvailable, psycopg.errors.SerializationFailure)),
        wait=tenacity.wait_random_exponential(multiplier=0.05, max=2),
    )
    estimate = capturing.rows_to_backfill(link, table, queue)
    where, of_all = f"{link.name}: " if link.name else "", f" of about {estimate:,}" if estimate else ""
    with display.progress(is_hidden=bool(link.name)) as bar:
        task = bar.add_task("backfill", total=estimate)
        done, told_at = False, time.monotonic()
        while not done:
            sent, done = giving_way(capturing.backfill, link, table, queue, rows, restart)
            restart = False
            bar.update(task, completed=sent)
            if bar.disable and time.monotonic() > told_at + _TELL_EVERY:
                told_at = time.monotonic()
                print(f"{where}{sent:,} rows sent{of_all}", file=sys.stderr)
    return Outcome([f"The backfill of {table} is complete: {count(sent, 'row')} sent."], {"table": table, "sent": sent})
