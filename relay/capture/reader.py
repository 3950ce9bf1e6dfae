"""One turn at reading a database's log, from its recorded position until something goes wrong or it is told to stop.

A queue's changes go straight to Kafka while that works. Otherwise they go into the outbox, in the same transaction as
the position, and do so until the queue is empty again. The position never passes a change that is in neither place, and
a new turn remembers nothing, so any error can simply end the turn.
"""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from uuid import UUID

from relay.capture.catalog import Catalog
from relay.capture.changes import Change
from relay.capture.decoder import Batch, Decoder, Look
from relay.capture.straight import Outlet, Straight
from relay.config.model import Database
from relay.store import streaming
from relay.store.replication import Replication
from relay.store.retrying import DATABASE_ERRORS
from relay.store.session import Session
from relay.store.streaming import Claimed, Spilled

_TEND_GAP = 1
_READ_WAIT = 0.25
_LOOK_GAP = 0.005
_OPEN_GAP = 1  # between two tries at going straight to Kafka again
_WAIT_FOR_THE_OUTBOX = 0.25  # under steady writes it is empty only if the reader stands back
# Recording a position writes WAL, which moves the position. So a small move with no change waits a while.
_WORTH_RECORDING_BYTES, _LONGEST_UNRECORDED = 64 * 1024, 10


class TurnOverError(Exception):
    """Another has the stream now, or this one may no longer send."""


class Reader:
    """With no outlet, every change goes into the outbox."""

    def __init__(self, me: UUID, database: Database, claimed: Claimed, lease: timedelta, outlet: Outlet | None) -> None:
        self._me = me
        self._outlet = outlet
        self._session = Session(database)
        self._stream = Replication(database, claimed.slot, claimed.position.lsn, lease)
        self._decoder = Decoder(claimed.position)
        self._catalog = Catalog()
        self._straight = Straight(me, outlet, self._keep_alive) if outlet else None
        self._open: set[str] = set()  # the queues that go straight to Kafka
        self._for_the_outbox: dict[str, list[Change]] = {}
        self._position = self._recorded = claimed.position  # the former counts what is still being sent
        self._recorded_at = self._tend_at = self._open_at = 0.0
        self._is_awaited = False  # someone may be waiting for the position to pass a mark

    @property
    def unanswered_for(self) -> float:
        return self._straight.unanswered_for if self._straight else 0

    @property
    def transactional_ids(self) -> list[str]:
        return self._straight.ledger.ids if self._straight else []

    def run(self, is_done: Callable[[], bool], on_started: Callable[[], None] = lambda: None) -> None:
        with ExitStack() as stack:
            stack.callback(self._release)
            stack.enter_context(closing(self._stream)).start()
            self._look(None)
            on_started()
            while not is_done():
                self._step()
            self._record()

    def _step(self) -> None:
        is_sending = self._straight is not None and self._straight.is_busy
        messages = self._stream.read(wait=0 if is_sending else _READ_WAIT)
        for event in self._decoder.decode(messages):
            if isinstance(event, Look):
                self._look(event)
            else:
                self._deliver(event)
        if not messages:
            self._settle()
        if time.monotonic() > self._tend_at or (self._is_awaited and not messages):
            self._tend()
        self._keep_alive()

    def _deliver(self, batch: Batch) -> None:
        """It is rendered while the batch before is on its way."""
        changes = self._catalog.changes(batch)
        if changes:
            self._settle()
            self._try_opening([queue for queue in changes if queue not in self._open])
        self._position = batch.position
        for queue, own in changes.items():
            if not (self._straight and queue in self._open and self._straight.take(queue, own)):
                self._for_the_outbox[queue] = own
        if changes and self._straight:
            self._straight.send()

    def _settle(self) -> None:
        """Afterwards every change up to the position is in Kafka or in the outbox."""
        left, self._for_the_outbox = self._for_the_outbox | (self._straight.finish() if self._straight else {}), {}
        if left:
            self._open.difference_update(left)
            self._advance(left)

    def _record(self) -> None:
        self._settle()
        if self._position != self._recorded:
            self._advance({})

    def _advance(self, left: Mapping[str, list[Change]]) -> None:
        session, straight = self._session, self._straight
        while self._catalog.gaps:
            streaming.note_gap(session, *self._catalog.gaps.popitem())
        spilled = [_spilled(change) for changes in left.values() for change in changes]
        published, pending = (straight.published, straight.pending) if straight else ({}, set())
        if not streaming.advance(session, self._me, self._position, spilled, published, pending):
            raise TurnOverError
        published.clear()
        pending.clear()
        self._recorded, self._recorded_at = self._position, time.monotonic()
        self._stream.confirm(self._position.lsn)

    def _try_opening(self, queues: Collection[str]) -> None:
        if not (queues and self._straight and time.monotonic() >= self._open_at):
            return
        self._record()
        give_up_at = time.monotonic() + _WAIT_FOR_THE_OUTBOX
        for queue in filter(self._straight.can_take, queues):
            while (is_open := streaming.open_for_changes(self._session, self._me, queue)) is None:
                if time.monotonic() > give_up_at:
                    break
                time.sleep(_LOOK_GAP)
            if is_open:
                self._open.add(queue)
        self._open_at = 0 if self._open.issuperset(queues) else time.monotonic() + _OPEN_GAP

    def _look(self, look: Look | None) -> None:
        while True:
            known = streaming.captures(self._session, self._me, look and look.xid, self._decoder.types)
            if known is None:
                raise TurnOverError
            if known.is_current:
                break
            self._keep_alive()
            time.sleep(_LOOK_GAP)
        self._catalog.follow(known.captures)
        self._open -= {each.queue for each in self._catalog.captures if each.is_off_limits}
        if look and look.have_captures_changed:  # a trigger may have left messages that must go first
            self._open.clear()
            self._open_at, self._is_awaited = 0, True

    def _tend(self) -> None:
        now, moved = time.monotonic(), self._position.lsn - self._recorded.lsn
        is_due = moved > _WORTH_RECORDING_BYTES or now > self._recorded_at + _LONGEST_UNRECORDED
        if is_due or self._is_awaited or self._position.handled != self._recorded.handled or self._catalog.gaps:
            self._record()
        for capture, layout in self._catalog.take_passed_layouts(self._recorded.lsn).items():
            streaming.note_layout(self._session, capture, layout)
        self._look(None)
        if self._straight and not self._straight.is_busy:
            self._straight.stay_ready(each.queue for each in self._catalog.captures)
        self._tend_at, self._is_awaited = time.monotonic() + _TEND_GAP, False

    def _keep_alive(self) -> None:
        if self._outlet and not self._outlet.may_send():
            raise TurnOverError
        self._stream.keep_alive()

    def _release(self) -> None:
        if self._straight:
            self._straight.close()
            time.sleep(self.unanswered_for)  # or the next reader's records could reach a broker that throttles first
        with suppress(*DATABASE_ERRORS), closing(self._session):
            streaming.release(self._session, self._me, self.transactional_ids)


def _spilled(change: Change) -> Spilled:
    number, key, value, op, commit, stamp, problem = change
    id, version = stamp.id(commit, number).decode(), stamp.first_version + number
    return Spilled(stamp.capture, op, key.decode(), version, problem, id, commit.committed_at, value)
