"""Records outcomes in the database, one write at a time and in the order in which they came.

So whatever happens, the recorded deliveries of a key are the first of those that were published. Whoever sends the rest
again sends all of the rest, and ends on the newest.
"""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from uuid import UUID

from relay.delivery.outcomes import Outcomes
from relay.delivery.scanning import PAGE_BYTES, PAGE_ROWS
from relay.store import recording
from relay.store.background import Background
from relay.store.session import Session
from relay.telemetry import logs
from relay.trouble import Kind, Trouble

_GATHER_FOR = 0.05  # under a trickle, waiting this long saves a receipt and a history row for nearly every message
_WORTH_A_WRITE = 0.25  # of a page
_MOST_UNRECORDED = 1.5  # pages; past that, publishing waits
_LOCK_SHOWN_FOR = 2


class _Written(NamedTuple):
    outcomes: Outcomes
    is_member: bool
    locked: list[Trouble]


class Recorder:
    def __init__(self, me: UUID, session: Session, wake: Callable[[], None], on_receipts: Callable[[], None]) -> None:
        self._me = me
        self._on_receipts = on_receipts
        self._background = Background[_Written]("recorder", session, wake)
        self._writing = Outcomes()
        self._recorded: list[Outcomes] = []
        self._started_at = 0.0
        self._locked: dict[str | None, tuple[Trouble, float]] = {}
        self.gathered = Outcomes()
        self.is_lost = False  # the relay is no longer a member

    @property
    def is_done(self) -> bool:
        return self._background.is_free and not self.gathered.rows

    @property
    def is_behind(self) -> bool:
        return self._pages_gathered() > _MOST_UNRECORDED

    @property
    def has_deliveries(self) -> bool:
        return bool(self.gathered.delivered or self._writing.delivered)

    def troubles(self) -> list[Trouble]:
        self._locked = {queue: each for queue, each in self._locked.items() if each[1] > time.monotonic()}
        return [trouble for trouble, _ in self._locked.values()]

    def seconds_until_due(self) -> float | None:
        if self.gathered.rows and self._background.is_free:
            return max(0, self._started_at + _GATHER_FOR - time.monotonic())
        return None

    def step(self) -> None:
        if written := self._background.finished():
            self._absorb(written)
        if self._background.is_free and (self.seconds_until_due() == 0 or self._pages_gathered() > _WORTH_A_WRITE):
            self._writing, self.gathered = self.gathered, Outcomes()
            self._started_at = time.monotonic()
            self._background.start(partial(self._write, self._writing))

    def forget_recorded(self) -> None:
        """Call it only between fetches: one that began before the write could bring those rows again."""
        for outcomes in self._recorded:
            outcomes.forget()
        self._recorded.clear()

    def close(self) -> None:
        self._background.close()

    def _pages_gathered(self) -> float:
        return max(self.gathered.rows / PAGE_ROWS, self.gathered.bytes / PAGE_BYTES)

    def _absorb(self, written: _Written) -> None:
        self._writing = Outcomes()
        if not written.is_member:
            self.is_lost = True
            return
        self._recorded.append(written.outcomes)
        self._locked |= {trouble.queue: (trouble, time.monotonic() + _LOCK_SHOWN_FOR) for trouble in written.locked}
        if written.outcomes.delivered:
            self._on_receipts()

    def _write(self, outcomes: Outcomes, session: Session) -> _Written:
        """On the background thread."""
        locked: list[Trouble] = []
        if outcomes.delivered and not recording.record_deliveries(
            session, self._me, outcomes.receipts(), outcomes.pending
        ):
            return _Written(outcomes, False, locked)
        for retry, failed in outcomes.failures().items():
            recorded = recording.record_failures(session, self._me, failed, retry)
            if recorded is None:
                return _Written(outcomes, False, locked)
            by_seq = {each.seq: each for each in failed}
            for queue, count in Counter(by_seq[seq].queue for seq in recorded.dead).items():
                logs.trouble("message.dead", queue, queue=queue, count=count)
            for queue, _, failure in map(by_seq.__getitem__, recorded.locked):
                summary = f"a message of {queue} is failing while a transaction has its row locked: {failure.error}"
                locked.append(Trouble(Kind.failing_while_locked, summary, queue))
        return _Written(outcomes, True, locked)
