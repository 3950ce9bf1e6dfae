"""The backfill command."""

import sys
import time
from typing import Annotated

import psycopg
import tenacity
import typer

from relay.cli import display
from relay.cli.options import AsJson, ConfigFile, call, database, print_json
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
    with database(config) as connection, display.progress() as bar:
        [(estimate,)] = call(connection, "estimate_rows", table=table)
        task = bar.add_task("backfill", total=estimate)
        done, told_at = False, time.monotonic()
        while not done:
            [(sent, done)] = giving_way(call, connection, "backfill", table=table, rows=rows, restart=restart)
            restart = False
            bar.update(task, completed=sent)
            if bar.disable and time.monotonic() > told_at + 5:
                told_at = time.monotonic()
                print(f"{sent:,} rows sent{f' of about {estimate:,}' if estimate else ''}", file=sys.stderr)
    if as_json:
        print_json({"table": table, "sent": sent})
    else:
        print(f"The backfill of {printable(table)} is complete: {display.count(sent, 'row')} sent.")
