"""The status command."""

import json
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from datetime import datetime
from typing import Annotated

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column
from rich.text import Text

from relay.admin.problems import aimed_at
from relay.admin.status import read_status
from relay.admin.words import moment, size, span
from relay.cli import databases, display
from relay.cli.databases import Failed, Outcome
from relay.cli.display import plain
from relay.cli.options import AsJson, ConfigFile, DatabaseGlob, chosen, connected
from relay.config.model import UNNAMED, Database
from relay.store import schema
from relay.store.membership import LANES
from relay.store.operating import CaptureStatus, QueueStatus, ReceiverStatus, RelayStatus, ScheduleStatus, Status
from relay.store.session import Session

_STATES = ("ready", "leased", "retrying", "blocked", "scheduled", "dead")
_MOST_QUEUES = 500
_MOST_SHARES = 6
_EXACT_UP_TO = 100
_BARS = "▁▂▃▄▅▆▇█"


def status(
    config: ConfigFile = None,
    database: DatabaseGlob = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it live, with graphs of rate and lag.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show queues, relays, receivers and schedules, and each problem with its fix. Exits 1 if there is a problem."""
    addresses = chosen(config, database)
    if watch:
        _watch(addresses, as_json)
    databases.report(_outcomes(_read_each(addresses)), as_json)


def _read_each(addresses: Mapping[str, Database]) -> dict[str, Status | Failed]:
    return databases.for_each(addresses, _read if UNNAMED in addresses else _read_unless_silent)


def _read(address: Database) -> Status:
    with connected(address) as caller:
        return read_status(caller)


def _read_unless_silent(address: Database) -> Status:
    """The report on the others must not wait for ever."""
    with closing(Session(address)) as session:
        schema.require_unlocked(session)
        schema.require(session)
        return read_status(session)


def _outcomes(reports: Mapping[str, Status | Failed]) -> dict[str, Outcome | Failed]:
    return {name: each if isinstance(each, Failed) else _outcome(name, each) for name, each in reports.items()}


def _outcome(name: str, report: Status) -> Outcome:
    for problem in report["problems"]:
        problem["fix"] = aimed_at(name, problem["fix"])
    return Outcome(list(_render(report)), report, is_trouble=bool(report["problems"]))


def _render(report: Status) -> Iterator[RenderableType]:
    if report["complete"]:
        yield _queues(report["queues"]) if report["queues"] else "The outbox is empty."
        yield ""
        yield _relays(report["relays"]) if report["relays"] else "No relay is running."
        if report["receivers"]:
            yield from ("", _receivers(report["receivers"]))
        if report["schedules"]:
            yield from ("", _schedules(report["schedules"]))
        if report["captures"]:
            yield from ("", _captures(report["captures"]))
        if slot := report["slot"]:
            reader = f"read by {slot['relay']}" if slot["relay"] else "read by no relay"
            lag, held = size(slot["lag_bytes"]), size(slot["held_bytes"])
            yield plain(f"The slot {slot['name']} is {reader}: {lag} behind, holding {held} of WAL.")
    else:
        yield "The queues cannot be counted while a table is locked."
    yield ""
    for problem in report["problems"]:
        yield plain("! ", "bold red") + plain(problem["summary"])
        yield plain(f"  Fix: {problem['fix']}", "cyan")
    if not report["problems"]:
        yield plain("No problems.", "green")


def _queues(queues: list[QueueStatus]) -> RenderableType:
    states = [name for name in _STATES if name == "ready" or any(queue["counts"][name] for queue in queues)]
    headings = [*(name.upper() for name in states), "OLDEST", "RATE/S"]
    listing = display.table(
        Column("QUEUE", overflow="fold"), *(Column(name, justify="right") for name in headings), "DELIVERY"
    )
    behind = sorted(queues, key=lambda queue: queue["oldest_due_seconds"] or 0, reverse=True)[:_MOST_QUEUES]
    for queue in sorted(behind, key=lambda queue: queue["queue"]):
        notes = [note for note, on in (("pull", queue["kind"] == "pull"), ("paused", queue["paused"])) if on]
        name = plain(queue["queue"]) + plain(f" ({', '.join(notes)})" if notes else "", "dim")
        counts = [_count(state, queue["counts"][state], queue["approximate"]) for state in states]
        listing.add_row(
            name, *counts, span(queue["oldest_due_seconds"]), f"{queue['delivered_per_second']:,}", _delivery(queue)
        )
    if len(queues) > _MOST_QUEUES:
        return Group(listing, f"These are the {_MOST_QUEUES} furthest behind, of {len(queues):,}. --json has them all.")
    return listing


def _delivery(queue: QueueStatus) -> Text:
    if queue["kind"] == "pull" or not queue["delivery"]:
        return plain("-", "dim")
    return plain(queue["delivery"]) + plain(f": {queue['delivery_reason']}", "dim")


def _count(state: str, count: int, is_approximate: bool) -> Text:
    if not count:
        return plain(0, "dim")
    return display.state(state, f"{'~' if is_approximate and count > _EXACT_UP_TO else ''}{count:,}")


def _relays(relays: list[RelayStatus]) -> RenderableType:
    listing = display.table(Column("RELAY", overflow="fold"), "ROUTES", "SHARE OF THE KEYS")
    for relay in relays:
        shares = [f"{queue} {held / LANES:.0%}" for queue, held in sorted(relay["lanes"].items())]
        more = f" and {len(shares) - _MOST_SHARES:,} more queues" if shares[_MOST_SHARES:] else ""
        shown = ", ".join(shares[:_MOST_SHARES]) + more
        listing.add_row(plain(relay["name"]), plain(", ".join(relay["routes"])), plain(shown or "-"))
    return listing


def _receivers(receivers: list[ReceiverStatus]) -> RenderableType:
    listing = display.table(Column("RECEIVER", overflow="fold"), "KIND", "SERVES", Column("RUNNING", justify="right"))
    for each in receivers:
        kind = "worker" if each["group"] is None else f"inbox {each['group']}"
        listing.add_row(
            plain(each["name"]), plain(kind), plain(", ".join(each["topics"] + each["queues"])), plain(each["running"])
        )
    return listing


def _schedules(schedules: list[ScheduleStatus]) -> RenderableType:
    listing = display.table(Column("SCHEDULE", overflow="fold"), "CRON", "ZONE", "QUEUE", "NEXT TICK")
    for each in schedules:
        tick = moment(datetime.fromisoformat(each["next_at"])) if each["next_at"] else "-"
        listing.add_row(*map(plain, (each["name"], each["cron"], each["timezone"], each["queue"], tick)))
    return listing


def _captures(captures: list[CaptureStatus]) -> RenderableType:
    listing = display.table(Column("CAPTURED", overflow="fold"), "QUEUE", "VIA", "BACKFILL")
    for each in captures:
        of = f" of about {each['estimated_rows']:,}" if each["estimated_rows"] else ""
        backfill = f"{each['backfilled']:,}{of} rows" if each["backfill"] == "running" else each["backfill"]
        listing.add_row(*map(plain, (each["table"], each["queue"], each["via"], backfill)))
    return listing


def _watch(addresses: Mapping[str, Database], as_json: bool) -> None:
    rates: deque[float] = deque(maxlen=50)
    lags: deque[float] = deque(maxlen=50)
    with Live(console=display.console(), auto_refresh=False, redirect_stdout=False) as live:
        while True:
            reports = _read_each(addresses)
            queues = [queue for each in reports.values() if not isinstance(each, Failed) for queue in each["queues"]]
            outcomes = _outcomes(reports)
            rates.append(sum(queue["delivered_per_second"] for queue in queues))
            lags.append(max((queue["oldest_due_seconds"] or 0 for queue in queues), default=0))
            graphs: list[RenderableType] = [
                _graph("rate", rates, f"{rates[-1]:,.0f}/s"),
                _graph("lag ", lags, span(lags[-1])),
                "",
            ]
            view = Group(*graphs, *(part for each in outcomes.items() for part in databases.rendered(*each)))
            if as_json:
                print(json.dumps(databases.as_data(outcomes)), flush=True)
            elif live.console.is_terminal:
                live.update(view, refresh=True)
            else:
                live.console.print(view)
            time.sleep(1)


def _graph(name: str, values: Iterable[float], now: str) -> Text:
    top = max(values) or 1
    bars = "".join(_BARS[round(value / top * (len(_BARS) - 1))] for value in values)
    return plain(f"{name} ", "bold") + plain(bars, "cyan") + plain(f" {now}")
