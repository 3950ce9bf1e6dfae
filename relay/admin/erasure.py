"""A purge, which says what it has left. Given a key, and no id or state, it erases that key."""

import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from shlex import quote

from relay.admin.actions import Operation, Remark
from relay.admin.words import count
from relay.errors import RelayError
from relay.store import operating
from relay.store.operating import Action, Selection, State
from relay.store.queries import Caller

_WAIT_FOR_TOMBSTONES = 30
_LOOK_GAP = 0.2


class Purge(Operation):
    """`sends_tombstone` deletes the key downstream too. `scopes` is a glob of those that are to forget its version."""

    def __init__(self, caller: Caller, selection: Selection, sends_tombstone: bool, scopes: str | None) -> None:
        super().__init__(caller, Action.purge, selection)
        is_erasure = selection.id is None and selection.state is None
        self._key = selection.key if is_erasure else None
        self._sends_tombstone = sends_tombstone
        self._scopes = scopes
        self._lacking: list[str] = []
        self._traces_left: tuple[list[str], list[str]] = ([], [])
        if (sends_tombstone or scopes is not None) and self._key is None:
            raise RelayError("--tombstone and --versions are for erasing a key: select by --key, not --id or --state")
        if sends_tombstone and (
            selection.queue is None or ({"*", "?"} & set(selection.queue) and not selection.is_exact)
        ):
            raise RelayError("--tombstone deletes the key for every consumer, so name one queue with --queue")

    @property
    def has_more_than_messages(self) -> bool:
        return self._sends_tombstone or self._scopes is not None

    def steps(self, dry_run: bool) -> Iterator[int]:
        if self._key is None or dry_run:
            yield from super().steps(dry_run)
            return
        self._lacking = [] if self._sends_tombstone else operating.lacks_tombstone(self._caller, self._selection)
        yield from super().steps(dry_run)
        if self._sends_tombstone and self._selection.queue:
            operating.send_tombstone(self._caller, self._selection.queue, self._key)
            self._started = operating.ago(self._caller, timedelta(0))
        self._wait_for_tombstones()
        # They are in history now, and so may be a message that a relay had in hand.
        history = replace(self._selection, state=State.delivered)
        yield from Operation(self._caller, Action.purge, history, started=self._started).steps(dry_run)
        self._traces_left = operating.erase_traces(self._caller, self._key, self._scopes)

    def remarks(self, is_done: bool) -> Iterator[Remark]:
        if not is_done:
            if self._states() != set(State):
                yield from (remark._replace(is_shortfall=False) for remark in self._undelivered())
            return
        if self._key is not None or self._states() != set(State):
            yield from self._undelivered()
        if self._key is None:
            return
        for queue in self._lacking:
            fix = f"`relay purge --queue {quote(queue)} --key {quote(self._key)} --tombstone` sends one"
            yield Remark(
                f"Left: the compacted topic of {queue} may hold the key, as no tombstone is known. {fix}.", True
            )
        for queue in operating.copies_elsewhere(self._caller, self._selection):
            text = f"Left: the key's messages in {queue}, which shares the topic or has replayed ones. Purge that too."
            yield Remark(text, is_shortfall=True)
        versions, backfills = self._traces_left
        if versions:
            yield Remark(
                f"Left: the key's version in the scopes {', '.join(versions)}, which keeps an old event from "
                "bringing it back. --versions SCOPE removes it.",
                is_shortfall=True,
            )
        for table in backfills:
            yield Remark(f"Left: the backfill of {table} stands at this key. Let it finish.", is_shortfall=True)
        yield Remark("A purge does not reach Kafka's own copies, consumers, backups or WAL.", is_shortfall=False)

    def _states(self) -> set[State]:
        is_named = self._selection.id or self._selection.queue is not None or self._selection.state
        return set(State) if is_named else {State.delivered}

    def _wait_for_tombstones(self) -> None:
        deadline = time.monotonic() + _WAIT_FOR_TOMBSTONES
        while time.monotonic() < deadline and any(
            left.tombstones and left.is_moving
            for left in operating.undelivered(self._caller, self._selection, self._started)
        ):
            time.sleep(_LOOK_GAP)

    def _undelivered(self) -> Iterator[Remark]:
        for queue, tombstones, others, _ in operating.undelivered(self._caller, self._selection, self._started):
            if tombstones and self._key is not None:
                text = f"Left: the key's tombstone in {queue}, not delivered yet. Purge again once it has gone."
                yield Remark(text, is_shortfall=True)
            if lost := others + (tombstones if self._key is None else 0):
                text = (
                    f"Left: {count(lost, 'undelivered message')} in {queue}. To lose them, add --queue {quote(queue)}."
                )
                yield Remark(text, is_shortfall=True)
