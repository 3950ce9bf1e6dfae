"""Retrying, discarding, moving, replaying and purging messages, in short transactions beside running relays."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple

from relay.admin.status import read_status
from relay.admin.words import count, moment
from relay.store import operating
from relay.store.operating import Action, Progress, Selection, State, StoredMessage
from relay.store.queries import Caller

APPLIES_TO = {
    Action.retry: {State.retrying, State.dead},
    Action.discard: set(State) - {State.dead, State.delivered},
    Action.move: set(State) - {State.delivered},
    Action.replay: {State.delivered},
    Action.purge: set(State),
}
_MOST_ENDS = 10


class Remark(NamedTuple):
    text: str
    is_shortfall: bool  # something that was asked for has not been done


class Operation:
    """One action on the selected messages. Those sent after it was made are left alone, however long it waits."""

    def __init__(
        self,
        caller: Caller,
        action: Action,
        selection: Selection,
        target: str | None = None,
        started: datetime | None = None,
    ) -> None:
        self._caller = caller
        self._selection = selection
        self._started = started or operating.ago(caller, timedelta(0))
        self._left_alone = 0
        self._is_unsure = False
        self.action = action
        self.target = target

    @property
    def has_more_than_messages(self) -> bool:
        """Whether it has something to do even if no message matches."""
        return False

    def steps(self, dry_run: bool) -> Iterator[int]:
        """Yields how many messages each step has changed, or would change."""
        progress: Progress | None = {"started": self._started.isoformat()}
        while progress is not None:
            self._left_alone, self._is_unsure = progress.get("left_alone", 0), progress.get("is_unsure", False)
            progress, done = operating.act(self._caller, self.action, self._selection, self.target, dry_run, progress)
            yield done

    def sample(self, most: int) -> list[StoredMessage]:
        """Some of the messages that it selects."""
        selections = [self._selection]
        if self._selection.state is None and (states := self._states()) != set(State):
            selections = [replace(self._selection, state=state) for state in sorted(states)]
        found = {message.id: message for each in selections for message in operating.find(self._caller, each, most)}
        return list(found.values())[:most]

    def remarks(self, is_done: bool) -> Iterator[Remark]:
        """What the operator should know, after a dry run or once it is done."""
        if self._left_alone:
            yield Remark(
                f"Left alone: {count(self._left_alone)} that would leave a key of a compacted topic on an older value, "
                "or might, since history does not reach back to it. --allow-older sends such messages too.",
                is_shortfall=True,
            )
        if self._is_unsure:
            yield Remark(
                "Senders were still writing to the outbox. Where one wrote a newer message for these keys, its key may "
                "end on the older value: once they have finished, replay the queue from the same time on.",
                is_shortfall=True,
            )
        if self.action is Action.replay and not (self._selection.id or self._selection.numbers):
            yield from self._where_history_ends()
        if is_done and self.target is not None:
            for problem in read_status(self._caller)["problems"]:
                if problem.get("queue") == self.target:
                    yield Remark(f"Note: {problem['summary']}", is_shortfall=False)

    def _states(self) -> set[State]:
        return APPLIES_TO[self.action]

    def _where_history_ends(self) -> Iterator[Remark]:
        since = self._selection.since
        for queue, delivered_at in operating.history_ends(self._caller, self._selection)[:_MOST_ENDS]:
            if since is None or since <= delivered_at:
                whose = "History" if queue is None else f"The history of {queue}"
                text = f"{whose} ends at {moment(delivered_at)}: what was delivered until then cannot be replayed."
                yield Remark(text, is_shortfall=since is not None)
