"""What an operator can ask for, as the operations that the commands run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol
from uuid import UUID

from relay.admin import receivers
from relay.admin.actions import APPLIES_TO, Operation, Remark
from relay.admin.erasure import Purge
from relay.admin.words import count
from relay.store import mending, operating
from relay.store.browsing import Line
from relay.store.mending import RecordPlace
from relay.store.operating import Action, Selection, State, StoredMessage
from relay.store.queries import Caller
from relay.web.selecting import Filter, Reference, read_id

_SAMPLE = 5


class Verb(NamedTuple):
    name: str
    past: str
    effect: str
    is_final: bool = False


VERBS = {
    "retry": Verb("Retry", "Retried", "Failing messages are tried now, and dead ones go to the back of their queue."),
    "discard": Verb(
        "Discard", "Discarded", "They are set aside as dead, so that their keys move on. A retry brings them back."
    ),
    "move": Verb("Move", "Moved", "They go, in order, to the back of the other queue. Dead ones stay dead."),
    "replay": Verb(
        "Replay", "Replayed", "They are sent again, in key order, with their ids and a relay-replay header."
    ),
    "purge": Verb("Purge", "Purged", "They are erased for good. This cannot be undone.", is_final=True),
    "take-back": Verb(
        "Take back", "Took back", "It is taken from its handler. That is a failed attempt, and its writes roll back."
    ),
    "skip": Verb(
        "Set aside", "Set aside", "The inbox keeps the record as a dead message, and goes on. A retry has it handled."
    ),
}


class Options(NamedTuple):
    to: str = ""
    allow_older: bool = False
    tombstone: bool = False
    versions: str = ""


class Part(Protocol):
    """What a task needs of an Operation."""

    @property
    def has_more_than_messages(self) -> bool: ...
    def steps(self, dry_run: bool) -> Iterator[int]: ...
    def remarks(self, is_done: bool) -> Iterator[Remark]: ...


class Plan(NamedTuple):
    parts: list[Part]
    sample: list[Line] | list[StoredMessage]
    remarks: list[Remark]

    @property
    def shown_ids(self) -> set[str]:
        return {each["id"] if isinstance(each, dict) else str(each.id) for each in self.sample}


@dataclass(frozen=True)
class Change:
    """It is for the record, or else the picked messages, or else all that the filter selects."""

    verb: str
    filter: Filter
    picked: tuple[Reference, ...]
    record: RecordPlace | None
    options: Options

    @property
    def lacks_target(self) -> bool:
        return self.verb == Action.move and not self.options.to

    @property
    def is_erasure(self) -> bool:
        return self.verb == Action.purge and bool(self.filter.key) and not (self.filter.id or self.filter.state)

    @property
    def loggable(self) -> dict[str, object]:
        """Without the key, which would outlive its erasure in the log."""
        given = self.filter.given | ({"key": "(given)"} if self.filter.key else {})
        picked = {"ids": ",".join(each.id for each in self.picked)} if self.picked else {}
        options = {name: value for name, value in self.options._asdict().items() if value}
        return {"action": self.verb, **given, **picked, **(self.record._asdict() if self.record else {}), **options}

    def plan(self, caller: Caller) -> Plan:
        if self.record:
            return Plan([_Skip(caller, self.record)], [], [])
        if self.verb == "take-back":
            return Plan([_TakeBack(caller, read_id(self.filter.id))], [], [])
        if self.picked:
            return self._plan_picked(caller)
        operation = self._operation(caller, self.filter.selection(caller))
        sample = operation.sample(1 if self.filter.id else _SAMPLE)
        return Plan([operation], [each._replace(payload=None, payload_bytes=None, headers=None) for each in sample], [])

    def _plan_picked(self, caller: Caller) -> Plan:
        """One step takes all of a queue's, so none is freed to go by the removal of the one before it."""
        found = [opened.details for each in self.picked if (opened := each.open_in_place(caller, most_bytes=0))]
        fitting = [each for each in found if State(each["state"]) in APPLIES_TO[Action(self.verb)]]
        taken = [each for each in fitting if not (self.verb == Action.replay and each["is_replay"])]
        taken.sort(key=lambda each: each["seq"])
        states = ", ".join(sorted(APPLIES_TO[Action(self.verb)]))
        left_out = {
            "that moved or went since the list was shown": len(self.picked) - len(found),
            f"in another state: {self.verb} applies to those that are {states}": len(found) - len(fitting),
            "that a replay has sent: only originals are replayed": len(fitting) - len(taken),
        }
        remarks = [Remark(f"Left out: {count(number)} {why}.", True) for why, number in left_out.items() if number]
        numbers: dict[str, tuple[int, ...]] = {}
        for each in taken:
            numbers[each["queue"]] = (*numbers.get(each["queue"], ()), each["seq"])
        selections = [Selection(queue=queue, is_exact=True, numbers=seqs) for queue, seqs in numbers.items()]
        return Plan([self._operation(caller, selection) for selection in selections], list[Line](taken), remarks)

    def _operation(self, caller: Caller, selection: Selection) -> Operation:
        to, allow_older, tombstone, versions = self.options
        if self.verb == Action.purge:
            return Purge(caller, selection, tombstone, versions or None)
        target = to if to and self.verb in (Action.move, Action.replay) else None
        return Operation(caller, Action(self.verb), replace(selection, allow_older=allow_older), target)


@dataclass
class _TakeBack:
    caller: Caller
    id: UUID
    has_more_than_messages = False

    def steps(self, dry_run: bool) -> Iterator[int]:
        if dry_run:
            yield len(operating.find(self.caller, Selection(self.id, state=State.leased), 1))
        else:
            yield mending.take_back(self.caller, self.id)

    def remarks(self, is_done: bool) -> Iterator[Remark]:
        yield from ()


@dataclass
class _Skip:
    caller: Caller
    record: RecordPlace
    was_missed: bool = False
    has_more_than_messages = False

    def steps(self, dry_run: bool) -> Iterator[int]:
        self.was_missed = not (dry_run or receivers.skip(self.caller, self.record))
        yield 0 if self.was_missed else 1

    def remarks(self, is_done: bool) -> Iterator[Remark]:
        if self.was_missed:
            yield Remark("No inbox was at that record, so nothing was changed.", is_shortfall=True)
