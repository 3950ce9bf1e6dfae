"""The commands that change messages, and pause and resume."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer

from relay.admin.actions import APPLIES_TO, Operation
from relay.admin.erasure import Purge
from relay.admin.problems import aimed_at
from relay.admin.status import read_status
from relay.admin.words import count
from relay.cli import display
from relay.cli.databases import Failed, Link, Outcome, among, for_each, on_each, report, show
from relay.cli.options import AsJson, ConfigFile, DatabaseGlob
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
        database: DatabaseGlob = None,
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

        def prepare(link: Link) -> _Task:
            selection = replace(select(link, id, queue, key, state, since, until), allow_older=allow_older)
            if action is Action.purge:
                task = _Task(link, Purge(link, selection, tombstone, versions), yes, as_json)
            else:
                task = _Task(link, Operation(link, action, selection, to), yes, as_json)
            task.preview()
            return task

        _act(on_each(config, database, prepare), partial(_what, action, to), yes, as_json)

    command.__name__, command.__doc__ = action.value, description
    return command


retry = _command(Action.retry, "Try failing messages now, and put dead ones at the back of their queue.")
discard = _command(Action.discard, "Set messages aside as dead, so that their keys move on. retry brings them back.")
move = _command(Action.move, "Move undelivered messages, in order, to the back of another queue. Dead ones stay dead.")
replay = _command(
    Action.replay, "Send delivered messages again, in key order, with their ids and a relay-replay header."
)
purge = _command(Action.purge, "Erase messages for good. Undelivered ones only with --queue, --id or --state.")


class _Task:
    """An operation in one database."""

    def __init__(self, link: Link, operation: Operation, yes: bool, as_json: bool) -> None:
        self._link = link
        self._operation = operation
        self._previews = not yes
        self._as_json = as_json
        self.matched: int | None = None
        self.sample: Outcome | None = None  # if there is something to ask about

    def preview(self) -> None:
        if self._previews:
            self.matched = self._run("counting", dry_run=True)
            if (self.matched or self._operation.has_more_than_messages) and not self._as_json:
                self.sample = Outcome(list(display.messages(self._operation.sample(_SAMPLE))))

    def finish(self, yes: bool) -> Outcome:
        # Where nothing matched, nothing was agreed to.
        return self._link.use(lambda _: self._finish(yes and (self.sample is not None or not self._previews)))

    def _finish(self, yes: bool) -> Outcome:
        operation, action = self._operation, self._operation.action
        done = self._run(action, dry_run=False) if yes else self.matched or 0
        remarks = [each._replace(text=aimed_at(self._link.name, each.text)) for each in operation.remarks(is_done=yes)]
        left = [remark.text for remark in remarks if remark.is_shortfall]
        if self.sample and not yes:
            line = f"Would {_what(action, operation.target, done)}. Nothing was changed: add --yes to do it."
        elif done or left:
            line = f"{_PAST[action]} {count(done)}."
        else:
            line = f"Nothing to {action}: no message matches."
        data = {"action": action.value, "count": done, "dry_run": not yes} | ({"left": left} if left else {})
        return Outcome([line, *(remark.text for remark in remarks)], data, is_trouble=bool(left))

    def _run(self, title: str, dry_run: bool) -> int:
        done = 0
        with display.progress(is_hidden=bool(self._link.name)) as bar:  # several databases' bars would collide
            task = bar.add_task(title, total=self.matched)
            for messages in self._operation.steps(dry_run):
                done += messages
                bar.update(task, completed=done)
        return done


def _what(action: Action, target: str | None, messages: int) -> str:
    return f"{action} {count(messages)}{f' to {printable(target)}' if target else ''}"


def _act(prepared: Mapping[str, _Task | Failed], what: Callable[[int], str], yes: bool, as_json: bool) -> None:
    """It asks once, for all the databases."""
    tasks = {name: each for name, each in prepared.items() if isinstance(each, _Task)}
    failures = {name: each for name, each in prepared.items() if isinstance(each, Failed)}
    if samples := {name: task.sample for name, task in tasks.items() if task.sample}:
        show(samples)
        question = what(sum(task.matched or 0 for task in tasks.values())) + among(samples, failures)
        yes = sys.stdin.isatty() and typer.confirm(f"{question[0].upper()}{question[1:]}?")
    outcomes = for_each(tasks, lambda task: task.finish(yes)) | failures
    report({name: outcomes[name] for name in prepared}, as_json)


def pause(queue: Queue, config: ConfigFile = None, database: DatabaseGlob = None) -> None:
    """Stop publishing and leasing a queue's messages. Sending to it goes on."""

    def pause_one(link: Link) -> Outcome:
        operating.pause(link, queue)
        in_use = any(matches(each["queue"], queue) for each in read_status(link)["queues"])
        return Outcome([f"Paused {queue}.{'' if in_use else ' No queue in use matches it yet.'}"])

    report(on_each(config, database, pause_one))


def resume(queue: Queue, config: ConfigFile = None, database: DatabaseGlob = None) -> None:
    """Lift the pauses that QUEUE covers. Exits 1 if a wider pause still applies."""

    def resume_one(link: Link) -> Outcome:
        resumed, wider = operating.resume(link, queue)
        lines = [f"Resumed {', '.join(resumed)}."] if resumed else []
        if wider:
            lines.append(f"{queue} is still paused by {', '.join(wider)}: resume that.")
        return Outcome(lines or [f"{queue} was not paused."], is_trouble=bool(wider))

    report(on_each(config, database, resume_one))
