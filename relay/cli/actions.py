"""The commands that change messages, and pause and resume."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from relay.admin.actions import APPLIES_TO, Operation
from relay.admin.status import read_status
from relay.admin.words import count
from relay.cli import display
from relay.cli.options import AsJson, ConfigFile, Exit, database, print_json
from relay.cli.selection import ById, ByKey, ByQueue, ByState, Since, select
from relay.config.model import matches
from relay.store import operating
from relay.store.operating import Action
from relay.telemetry.logs import printable

Yes = Annotated[
    bool, typer.Option("--yes", "-y", help="Do it without asking. Otherwise it first shows what it would do.")
]
Queue = Annotated[str, typer.Argument(metavar="QUEUE", help="A name or a glob. The queue need not be in use yet.")]

_PAST = {"retry": "Retried", "discard": "Discarded", "move": "Moved", "replay": "Replayed", "purge": "Purged"}
_SAMPLE = 5


def _command(action: Action, description: str) -> Callable[..., None]:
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
        if state and state not in APPLIES_TO[action]:
            states = ", ".join(sorted(APPLIES_TO[action]))
            raise typer.BadParameter(f"{action} applies to messages that are {states}", param_hint="--state")
        with database(config) as caller:
            operation = Operation(caller, action, select(caller, id, queue, key, state, since), to)
            _act(operation, action, to, yes, as_json)

    command.__name__, command.__doc__ = action.value, description
    return command


retry = _command(Action.retry, "Try failing messages now, and put dead ones at the back of their queue.")
discard = _command(Action.discard, "Set messages aside as dead, so that their keys move on. retry brings them back.")
move = _command(Action.move, "Move undelivered messages, in order, to the back of another queue. Dead ones stay dead.")
replay = _command(
    Action.replay, "Send delivered messages again, in key order, with their ids and a relay-replay header."
)
purge = _command(Action.purge, "Erase messages for good, in every state and from history.")


def _act(operation: Operation, action: Action, to: str | None, yes: bool, as_json: bool) -> None:
    matched = None if yes else _run(operation, "counting", dry_run=True, total=None)
    if matched and not as_json:
        display.print_messages(operation.sample(_SAMPLE))
        what = f"{action} {count(matched)}{f' to {printable(to)}' if to else ''}"
        yes = sys.stdin.isatty() and typer.confirm(f"{what[0].upper()}{what[1:]}?")
        if not yes:
            print(f"Would {what}. Nothing was changed: add --yes to do it.")
            return
    done = _run(operation, action, dry_run=False, total=matched) if yes else matched or 0
    if as_json:
        print_json({"action": action.value, "count": done, "dry_run": not yes})
    elif done:
        print(f"{_PAST[action]} {count(done)}.")
        for problem in operation.problems_ahead():
            print(printable(f"Note: {problem['summary']}"))
    else:
        print(f"Nothing to {action}: no message matches.")


def _run(operation: Operation, title: str, dry_run: bool, total: int | None) -> int:
    done = 0
    with display.progress() as bar:
        task = bar.add_task(title, total=total)
        for messages in operation.steps(dry_run):
            done += messages
            bar.update(task, completed=done)
    return done


def pause(queue: Queue, config: ConfigFile = None) -> None:
    """Stop publishing and leasing a queue's messages. Sending to it goes on."""
    with database(config) as caller:
        operating.pause(caller, queue)
        in_use = any(matches(each["queue"], queue) for each in read_status(caller)["queues"])
    print(f"Paused {printable(queue)}.{'' if in_use else ' No queue in use matches it yet.'}")


def resume(queue: Queue, config: ConfigFile = None) -> None:
    """Lift the pauses that QUEUE covers. Exits 1 if a wider pause still applies."""
    with database(config) as caller:
        resumed, wider = operating.resume(caller, queue)
    if resumed or not wider:
        print(printable(f"Resumed {', '.join(resumed)}." if resumed else f"{queue} was not paused."))
    if wider:
        print(printable(f"{queue} is still paused by {', '.join(wider)}: resume that."))
        raise typer.Exit(Exit.TROUBLE)
