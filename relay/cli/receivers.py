"""The commands that run and mend workers and inboxes."""

import signal
import sys
from datetime import datetime
from functools import partial
from typing import Annotated
from uuid import UUID

import psycopg
import typer

from relay.admin import receivers
from relay.admin.problems import aimed_at
from relay.admin.words import count
from relay.cli.actions import Yes
from relay.cli.databases import Failed, Link, Outcome, among, for_each, links, on_each, report, where_found
from relay.cli.options import AsJson, ConfigFile, DatabaseGlob, LogFormat, LogsAs
from relay.cli.selection import moment
from relay.config.model import address, duration
from relay.errors import RelayError
from relay.store import mending
from relay.store.mending import RecordPlace
from relay.telemetry import logs
lazy from relay.daemon import hosting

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
    log_format: LogsAs = LogFormat.text,
) -> None:
    """Run your workers and inboxes. With DJANGO_SETTINGS_MODULE, it sets Django up first."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until they run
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


def take_back(
    id: Annotated[UUID, typer.Argument(metavar="ID")], config: ConfigFile = None, database: DatabaseGlob = None
) -> None:
    """Take a message from the handler that hangs on it. That is a failed attempt, and its writes roll back."""

    def take(link: Link) -> Outcome:
        try:
            taken = mending.take_back(link, id)
        except psycopg.errors.LockNotAvailable:
            raise RelayError(
                "the message is locked, as by a handler at a strict isolation level: restart its worker"
            ) from None
        line = f"Took back {count(taken)}." if taken else f"No message with the id {id} is leased."
        return Outcome([line], is_trouble=not taken)

    report(where_found(on_each(config, database, take)))


def skip(
    group: Group,
    topic: Topic,
    partition: Annotated[int, typer.Option(min=0, max=2**31 - 1)],
    offset: Annotated[int, typer.Option(min=0, max=2**63 - 1)],
    config: ConfigFile = None,
    database: DatabaseGlob = None,
) -> None:
    """Have a running inbox set aside the record that it is stuck on, as a dead message. retry brings it back."""

    def skip_one(link: Link) -> Outcome:
        if receivers.skip(link, RecordPlace(group, topic, partition, offset)):
            line = "The record is set aside: `relay list --state dead` shows it, and `relay retry` has it handled."
            return Outcome([aimed_at(link.name, line)])
        line = "No inbox was at that record, so nothing was changed. `relay status` shows where one is stuck."
        return Outcome([line], is_trouble=True)

    report(where_found(on_each(config, database, skip_one)))


def forget(
    group: Group,
    topic: Topic,
    id: Annotated[str | None, typer.Option(help="Only this id.")] = None,
    since: Annotated[str | None, typer.Option(help="Only those handled since: 90m or 2027-01-31T12:00Z.")] = None,
    until: Annotated[str | None, typer.Option(help="Only those handled up to then.")] = None,
    yes: Yes = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
    database: DatabaseGlob = None,
) -> None:
    """Make an inbox forget ids, so that it handles those messages again when they are replayed."""
    spans: dict[str, tuple[datetime | None, datetime | None]] = {}  # as they were when it counted

    def forget_in(link: Link, dry_run: bool) -> int:
        span = spans.setdefault(link.name, (moment(link, since, "--since"), moment(link, until, "--until")))
        return sum(receivers.forget(link, mending.scope_of(group, topic), id, *span, dry_run=dry_run))

    all_links = links(config, database)
    found = for_each(all_links, lambda link: link.use(partial(forget_in, dry_run=not yes)))
    counts = {name: each for name, each in found.items() if isinstance(each, int) and each}
    if counts and not (yes or as_json) and sys.stdin.isatty():
        failed = [name for name, each in found.items() if isinstance(each, Failed)]
        if yes := typer.confirm(f"Forget {count(sum(counts.values()), 'id')}{among(counts, failed)}?"):
            agreed = {name: all_links[name] for name in counts}
            found |= for_each(agreed, lambda link: link.use(partial(forget_in, dry_run=False)))
    report({name: each if isinstance(each, Failed) else _forgot(each, yes) for name, each in found.items()}, as_json)


def _forgot(ids: int, is_done: bool) -> Outcome:
    what = count(ids, "id")
    line = f"Forgot {what}." if is_done else f"Would forget {what}. Nothing was changed: add --yes to do it."
    data = {"action": "forget", "count": ids, "dry_run": not is_done}
    return Outcome([line if ids else "Nothing to forget: no id matches."], data)
