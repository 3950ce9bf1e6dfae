"""The commands that change messages, and pause and resume."""

import sys
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, Any

import typer
from psycopg.types.json import Jsonb

from relay.cli import display
from relay.cli.looking import find, read_status
from relay.cli.options import AsJson, ConfigFile, Exit, call, database, print_json
from relay.cli.selection import ById, ByKey, ByQueue, ByState, Since, State, select
from relay.config.model import Route
from relay.postgres.connection import Connection
from relay.telemetry.logs import printable

Yes = Annotated[
    bool, typer.Option("--yes", "-y", help="Do it without asking. Otherwise it first shows what it would do.")
]
Queue = Annotated[str, typer.Argument(metavar="QUEUE", help="A name or a glob. The queue need not be in use yet.")]

_PAST = {"retry": "Retried", "discard": "Discarded", "move": "Moved", "replay": "Replayed", "purge": "Purged"}
_APPLIES_TO = {
    "retry": {State.retrying, State.dead},
    "discard": set(State) - {State.dead, State.delivered},
    "move": set(State) - {State.delivered},
    "replay": {State.delivered},
    "purge": set(State),
}


def _command(action: str, description: str) -> Callable[..., None]:
    def command(
        config: ConfigFile = None,
        id: ById = None,
        queue: ByQueue = None,
        key: ByKey = None,
        state: ByState = None,
        since: Since = None,
        to: Annotated[
            str | None, typer.Option(help="The queue to put them in.", hidden=action not in ("move", "replay"))
        ] = None,
        yes: Yes = False,
        as_json: AsJson = False,
    ) -> None:
        if action != "replay" and (to is None) == (action == "move"):
            raise typer.BadParameter("move needs it, and only move and replay take it", param_hint="--to")
        if state and state not in _APPLIES_TO[action]:
            states = ", ".join(sorted(_APPLIES_TO[action]))
            raise typer.BadParameter(f"{action} applies to messages that are {states}", param_hint="--state")
        _act(config, action, lambda connection: select(connection, id, queue, key, state, since), to, yes, as_json)

    command.__name__, command.__doc__ = action, description
    return command


retry = _command("retry", "Try failing messages now, and put dead ones at the back of their queue.")
discard = _command("discard", "Set messages aside as dead, so that their keys move on. retry brings them back.")
move = _command("move", "Move undelivered messages, in order, to the back of another queue. Dead ones stay dead.")
replay = _command("replay", "Send delivered messages again, in key order, with their ids and a relay-replay header.")
purge = _command("purge", "Erase messages for good, in every state and from history.")


def _act(
    config: Path | None, action: str, choose: Callable[[Connection], Jsonb], to: str | None, yes: bool, as_json: bool
) -> None:
    with database(config) as connection:
        selection = choose(connection)
        [(started,)] = call(connection, "ago", span=timedelta(0))  # what is sent while it asks is not included

        def run(dry_run: bool, total: int | None) -> int:
            done = 0
            with display.progress() as bar:
                task = bar.add_task("counting" if dry_run else action, total=total)
                for count in _steps(
                    connection, started, action=action, selection=selection, target=to, dry_run=dry_run
                ):
                    done += count
                    bar.update(task, completed=done)
            return done

        matched = None if yes else run(True, None)
        if matched and not as_json:
            states = _APPLIES_TO[action] if "state" not in selection.obj and action != "purge" else {None}
            narrowed = [Jsonb({"state": state} | selection.obj) for state in sorted(states, key=str)]
            sample = {row["id"]: row for each in narrowed for row in find(connection, each, 5)}
            display.print_messages(list(sample.values())[:5])
            what = f"{action} {display.count(matched)}{f' to {printable(to)}' if to else ''}"
            yes = sys.stdin.isatty() and typer.confirm(f"{what[0].upper()}{what[1:]}?")
            if not yes:
                print(f"Would {what}. Nothing was changed: add --yes to do it.")
                return
        count = run(False, matched) if yes else matched or 0
        ahead = [p for p in read_status(connection)["problems"] if p.get("queue") == to] if to and count else []
    if as_json:
        print_json({"action": action, "count": count, "dry_run": not yes})
    else:
        print(f"{_PAST[action]} {display.count(count)}." if count else f"Nothing to {action}: no message matches.")
        for problem in ahead:
            print(printable(f"Note: {problem['summary']}"))


def _steps(connection: Connection, started: datetime, **arguments: Any) -> Iterator[int]:
    progress = {"started": started.isoformat()}
    while True:
        [(progress, count)] = call(connection, "act", **arguments, progress=Jsonb(progress))
        yield count
        if progress is None:
            return


def pause(queue: Queue, config: ConfigFile = None) -> None:
    """Stop publishing and leasing a queue's messages. Sending to it goes on."""
    with database(config) as connection:
        call(connection, "pause", queue=queue)
        in_use = any(Route(queue=queue).matches(each["queue"]) for each in read_status(connection)["queues"])
    print(f"Paused {printable(queue)}.{'' if in_use else ' No queue in use matches it yet.'}")


def resume(queue: Queue, config: ConfigFile = None) -> None:
    """Lift the pauses that QUEUE covers. Exits 1 if a wider pause still applies."""
    with database(config) as connection:
        [(resumed, wider)] = call(connection, "resume", queue=queue)
    if resumed or not wider:
        print(printable(f"Resumed {', '.join(resumed)}." if resumed else f"{queue} was not paused."))
    if wider:
        print(printable(f"{queue} is still paused by {', '.join(wider)}: resume that."))
        raise typer.Exit(Exit.TROUBLE)
