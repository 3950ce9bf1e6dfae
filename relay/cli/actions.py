"""The commands that change messages, and pause and resume."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import typer

from relay.admin.actions import APPLIES_TO, Operation
from relay.admin.erasure import Purge
from relay.admin.status import read_status
from relay.admin.words import count
from relay.cli import display
from relay.cli.options import AsJson, ConfigFile, Exit, database, print_json
from relay.cli.selection import ById, ByKey, ByQueue, ByState, Since, Until, select
from relay.config.model import matches
from relay.store import operating
from relay.store.operating import Action
from relay.telemetry.logs import printable

Yes = Annotated[
    bool, typer.Option("--yes", "-y", help="Do it without asking. Otherwise it first shows what it would do.")
]
Queue = Annotated[str, typer.Argument(metavar="QUEUE", help="A name or a glob. The queue need not be in use yet.")]

_PAST = {"retry": "Retried", "discard": "Discarded", "move": "Moved", "replay": "Replayed", "purge": "Purged"}
_TAKEN_BY = {
    "--to": (Action.move, Action.replay),
    "--allow-older": (Action.retry, Action.move, Action.replay),
    "--tombstone": (Action.purge,),
    "--versions": (Action.purge,),
}
_SAMPLE = 5


def _option(action: Action, name: str, help: str) -> Any:
    return typer.Option(name, help=help, hidden=action not in _TAKEN_BY[name])


def _command(action: Action, description: str) -> Callable[..., None]:
    def command(
        config: ConfigFile = None,
        id: ById = None,
        queue: ByQueue = None,
        key: ByKey = None,
        state: ByState = None,
        since: Since = None,
        until: Until = None,
        to: Annotated[str | None, _option(action, "--to", "The queue to put them in.")] = None,
        allow_older: Annotated[
            bool, _option(action, "--allow-older", "Even if a key of a compacted topic then ends on an older value.")
        ] = False,
        tombstone: Annotated[
            bool, _option(action, "--tombstone", "Send the key's tombstone, and wait for it.")
        ] = False,
        versions: Annotated[
            str | None,
            _option(action, "--versions", "Forget the key's version in the inbox scopes that match this glob."),
        ] = None,
        yes: Yes = False,
        as_json: AsJson = False,
    ) -> None:
        for name, value in (
            ("--to", to),
            ("--allow-older", allow_older),
            ("--tombstone", tombstone),
            ("--versions", versions),
        ):
            if value not in (None, False) and action not in _TAKEN_BY[name]:
                raise typer.BadParameter(f"it is for {' and '.join(_TAKEN_BY[name])}", param_hint=name)
        if action is Action.move and to is None:
            raise typer.BadParameter("move needs it", param_hint="--to")
        if state and state not in APPLIES_TO[action]:
            states = ", ".join(sorted(APPLIES_TO[action]))
            raise typer.BadParameter(f"{action} applies to messages that are {states}", param_hint="--state")
        with database(config) as caller:
            selection = replace(select(caller, id, queue, key, state, since, until), allow_older=allow_older)
            if action is Action.purge:
                _act(Purge(caller, selection, tombstone, versions), yes, as_json)
            else:
                _act(Operation(caller, action, selection, to), yes, as_json)

    command.__name__, command.__doc__ = action.value, description
    return command


retry = _command(Action.retry, "Try failing messages now, and put dead ones at the back of their queue.")
discard = _command(Action.discard, "Set messages aside as dead, so that their keys move on. retry brings them back.")
move = _command(Action.move, "Move undelivered messages, in order, to the back of another queue. Dead ones stay dead.")
replay = _command(
    Action.replay, "Send delivered messages again, in key order, with their ids and a relay-replay header."
)
purge = _command(Action.purge, "Erase messages for good. Undelivered ones only with --queue, --id or --state.")


def _act(operation: Operation, yes: bool, as_json: bool) -> None:
    action = operation.action
    matched = None if yes else _run(operation, "counting", dry_run=True, total=None)
    is_asked = matched is not None and (matched or operation.has_more_than_messages) and not as_json
    what = f"{action} {count(matched or 0)}{f' to {printable(operation.target)}' if operation.target else ''}"
    if is_asked:
        display.print_messages(operation.sample(_SAMPLE))
        yes = sys.stdin.isatty() and typer.confirm(f"{what[0].upper()}{what[1:]}?")
    done = _run(operation, action, dry_run=False, total=matched) if yes else matched or 0
    remarks = list(operation.remarks(is_done=yes))
    if as_json:
        left = [remark.text for remark in remarks if remark.is_shortfall]
        print_json({"action": action.value, "count": done, "dry_run": not yes} | ({"left": left} if left else {}))
    else:
        if is_asked and not yes:
            print(f"Would {what}. Nothing was changed: add --yes to do it.")
        elif done or any(remark.is_shortfall for remark in remarks):
            print(f"{_PAST[action]} {count(done)}.")
        else:
            print(f"Nothing to {action}: no message matches.")
        for remark in remarks:
            print(printable(remark.text))
    if any(remark.is_shortfall for remark in remarks):
        raise typer.Exit(Exit.TROUBLE)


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
