"""The backfill command."""

import sys
import time
from typing import Annotated

import psycopg
import tenacity
import typer

from relay.admin.words import count
from relay.cli import display
from relay.cli.options import AsJson, ConfigFile, database, print_json
from relay.store import operating
from relay.telemetry.logs import printable


def backfill(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A captured table, named as in SQL.")],
    config: ConfigFile = None,
    rows: Annotated[int, typer.Option(min=1, max=100_000, help="Rows locked and sent in each transaction.")] = 1000,
    restart: Annotated[bool, typer.Option("--restart", help="Begin again from the first row.")] = False,
    as_json: AsJson = False,
) -> None:
    """Send the existing rows of a captured table while writes go on. It resumes where it last stopped.

    Run it as the role that called relay.capture().
    """
    giving_way = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((psycopg.errors.LockNotAvailable, psycopg.errors.SerializationFailure)),
        wait=tenacity.wait_random_exponential(multiplier=0.05, max=2),
    )
    with database(config) as caller, display.progress() as bar:
        estimate = operating.estimate_rows(caller, table)
        task = bar.add_task("backfill", total=estimate)
        done, told_at = False, time.monotonic()
        while not done:
            sent, done = giving_way(operating.backfill, caller, table, rows, restart)
            restart = False
            bar.update(task, completed=sent)
            if bar.disable and time.monotonic() > told_at + 5:
                told_at = time.monotonic()
                print(f"{sent:,} rows sent{f' of about {estimate:,}' if estimate else ''}", file=sys.stderr)
    if as_json:
        print_json({"table": table, "sent": sent})
    else:
        print(f"The backfill of {printable(table)} is complete: {count(sent, 'row')} sent.")
