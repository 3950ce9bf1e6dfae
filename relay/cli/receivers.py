"""The commands that run and mend workers and inboxes."""

import signal
import sys
from functools import partial
from typing import Annotated
from uuid import UUID

import psycopg
import typer

from relay.admin import receivers
from relay.admin.words import count
from relay.cli.actions import Yes
from relay.cli.options import AsJson, ConfigFile, Exit, database, print_json
from relay.cli.run import LogFormat
from relay.cli.selection import moment
from relay.config.model import address, duration
from relay.errors import RelayError
from relay.store import mending
from relay.store.mending import RecordPlace
from relay.telemetry import logs

Group = Annotated[str, typer.Option(help="The inbox's consumer group.")]
Topic = Annotated[str, typer.Option(help="The topic.")]

_STOP_TIMEOUT = 20  # with the few seconds that giving back may take, under Kubernetes' 30


def worker(
    names: Annotated[list[str], typer.Argument(metavar="MODULE:NAME...", help="Each a Worker or an Inbox.")],
    http: Annotated[
        str | None, typer.Option(envvar="RELAY_HTTP", metavar="HOST:PORT", help="Serve /healthz and /metrics.")
    ] = None,
    stop_timeout: Annotated[
        str | None,
        typer.Option(
            envvar="RELAY_STOP_TIMEOUT",
            metavar="DURATION",
            help=f"How long handlers get to finish after SIGTERM. Default: the receiver's own, or {_STOP_TIMEOUT}s.",
        ),
    ] = None,
    log_format: Annotated[LogFormat, typer.Option(envvar="RELAY_LOG_FORMAT")] = LogFormat.text,
) -> None:
    """Run your workers and inboxes. With DJANGO_SETTINGS_MODULE, it sets Django up first."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until they run
    from relay.daemon import hosting

    try:
        listen = address(http) if http else None
        seconds = None if stop_timeout is None else duration(stop_timeout).total_seconds()
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    loaded = hosting.load(names)
    for receiver in loaded:
        receiver.stop_timeout = (receiver.stop_timeout or _STOP_TIMEOUT) if seconds is None else seconds
    logs.configure(as_json=log_format is LogFormat.json)
    hosting.host(loaded, names, listen)


def take_back(id: Annotated[UUID, typer.Argument(metavar="ID")], config: ConfigFile = None) -> None:
    """Take a message from the handler that hangs on it. That is a failed attempt, and its writes roll back."""
    with database(config) as caller:
        try:
            taken = mending.take_back(caller, id)
        except psycopg.errors.LockNotAvailable:
            raise RelayError(
                "the message is locked, as by a handler at a strict isolation level: restart its worker"
            ) from None
    print(f"Took back {count(taken)}." if taken else f"No message with the id {id} is leased.")
    if not taken:
        raise typer.Exit(Exit.TROUBLE)


def skip(
    group: Group,
    topic: Topic,
    partition: Annotated[int, typer.Option(min=0, max=2**31 - 1)],
    offset: Annotated[int, typer.Option(min=0, max=2**63 - 1)],
    config: ConfigFile = None,
) -> None:
    """Have a running inbox set aside the record that it is stuck on, as a dead message. retry brings it back."""
    with database(config) as caller:
        is_done = receivers.skip(caller, RecordPlace(group, topic, partition, offset))
    if not is_done:
        print("No inbox was at that record, so nothing was changed. `relay status` shows where one is stuck.")
        raise typer.Exit(Exit.TROUBLE)
    print("The record is set aside: `relay list --state dead` shows it, and `relay retry` has it handled.")


def forget(
    group: Group,
    topic: Topic,
    id: Annotated[str | None, typer.Option(help="Only this id.")] = None,
    since: Annotated[str | None, typer.Option(help="Only those handled since: 90m or 2027-01-31T12:00Z.")] = None,
    until: Annotated[str | None, typer.Option(help="Only those handled up to then.")] = None,
    yes: Yes = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    """Make an inbox forget ids, so that it handles those messages again when they are replayed."""
    with database(config) as caller:
        span = moment(caller, since, "--since"), moment(caller, until, "--until")
        steps = partial(receivers.forget, caller, mending.scope_of(group, topic), id, *span)
        found = sum(steps(dry_run=not yes))
        if found and not (yes or as_json) and sys.stdin.isatty() and typer.confirm(f"Forget {count(found, 'id')}?"):
            found, yes = sum(steps(dry_run=False)), True
    if as_json:
        print_json({"action": "forget", "count": found, "dry_run": not yes})
    elif not found:
        print("Nothing to forget: no id matches.")
    else:
        what = count(found, "id")
        print(f"Forgot {what}." if yes else f"Would forget {what}. Nothing was changed: add --yes to do it.")
