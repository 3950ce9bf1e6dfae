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
from relay.cli.options import AsJson, ConfigFile, database, print_json
from relay.config.loading import load
from relay.config.model import DatabaseConfig
from relay.store import capturing
from relay.store.capturing import Via, Wanted
from relay.telemetry.logs import printable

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
) -> None:
    """Turn a table's changes into messages. Run it as a role that owns the table and the relay schema."""
    from relay.admin import captures  # only the commands that need it load Kafka's driver

    names = [name.strip() for line in csv.reader(columns, skipinitialspace=True) for name in line if name.strip()]
    with database(config) as caller:
        settings = load(DatabaseConfig, config).database
        is_new = captures.capture(caller, settings, Wanted(table, queue, names, envelope, via.value))
    way = "from the log" if via is Via.log else "by trigger"
    advice = "`relay backfill` sends the rows that it has now." if is_new else "Nothing was changed."
    print(printable(f"{table} is {'now' if is_new else 'already'} captured {way}, to the queue {queue}. {advice}"))


def uncapture(table: Table, queue: OneQueue = None, config: ConfigFile = None) -> None:
    """End a table's captures. Changes that were committed before are still sent."""
    from relay.admin import captures

    with database(config) as caller:
        queues = captures.uncapture(caller, load(DatabaseConfig, config).database, table, queue)
    print(printable(f"{table} is no longer captured to {', '.join(queues)}."))


def backfill(
    table: Table,
    queue: OneQueue = None,
    config: ConfigFile = None,
    rows: Annotated[int, typer.Option(min=1, max=100_000, help="Rows locked and sent in each transaction.")] = 1000,
    restart: Annotated[bool, typer.Option("--restart", help="Begin again from the first row.")] = False,
    as_json: AsJson = False,
) -> None:
    """Send the existing rows of a captured table while writes go on. It resumes where it last stopped.

    Run it as the role that captured the table.
    """
    giving_way = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((psycopg.errors.LockNotAvailable, psycopg.errors.SerializationFailure)),
        wait=tenacity.wait_random_exponential(multiplier=0.05, max=2),
    )
    with database(config) as caller, display.progress() as bar:
        estimate = capturing.rows_to_backfill(caller, table, queue)
        task = bar.add_task("backfill", total=estimate)
        done, told_at = False, time.monotonic()
        while not done:
            sent, done = giving_way(capturing.backfill, caller, table, queue, rows, restart)
            restart = False
            bar.update(task, completed=sent)
            if bar.disable and time.monotonic() > told_at + _TELL_EVERY:
                told_at = time.monotonic()
                print(f"{sent:,} rows sent{f' of about {estimate:,}' if estimate else ''}", file=sys.stderr)
    if as_json:
        print_json({"table": table, "sent": sent})
    else:
        print(f"The backfill of {printable(table)} is complete: {count(sent, 'row')} sent.")
