"""Retrying, discarding, moving, replaying and purging messages, in short transactions beside running relays."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta

from relay.admin.status import read_status
from relay.store import operating
from relay.store.operating import Action, Problem, Progress, Selection, State, StoredMessage
from relay.store.queries import Caller

APPLIES_TO = {
    Action.retry: {State.retrying, State.dead},
    Action.discard: set(State) - {State.dead, State.delivered},
    Action.move: set(State) - {State.delivered},
    Action.replay: {State.delivered},
    Action.purge: set(State),
}


class Operation:
    """One action on the selected messages. Those sent after it was made are left alone, however long it waits."""

    def __init__(self, caller: Caller, action: Action, selection: Selection, target: str | None = None) -> None:
        self._caller = caller
        self._action = action
        self._selection = selection
        self._target = target
        self._started = operating.ago(caller, timedelta(0))

    def steps(self, dry_run: bool) -> Iterator[int]:
        """Yields how many messages each step has changed, or would change."""
        progress: Progress | None = {"started": self._started.isoformat()}
        while progress is not None:
            progress, count = operating.act(
                self._caller, self._action, self._selection, self._target, dry_run, progress
            )
            yield count

    def sample(self, most: int) -> list[StoredMessage]:
        """Some of the messages that it would change."""
        selections = [self._selection]
        if self._selection.state is None and self._action is not Action.purge:
            selections = [replace(self._selection, state=state) for state in sorted(APPLIES_TO[self._action])]
        found = {message.id: message for each in selections for message in operating.find(self._caller, each, most)}
        return list(found.values())[:most]

    def problems_ahead(self) -> list[Problem]:
        """What will stop the messages in the queue that they went to."""
        if self._target is None:
            return []
        return [problem for problem in read_status(self._caller)["problems"] if problem.get("queue") == self._target]
