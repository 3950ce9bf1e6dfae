"""One partition of an inbox: its records that are not done, which it hands to their handler in order."""

import time
from collections import deque
from itertools import islice
from random import uniform
from typing import Any

from relay.errors import MessageError, RelayError
from relay.receivers import instruments, records
from relay.receivers.errors import error_text, loggable, traceback_text
from relay.receivers.job import NOT_BEGUN, Job, Outcome
from relay.receivers.parts import Parts
from relay.receivers.records import InboxMessage
from relay.receivers.subscription import Subscription
from relay.store import receiving
from relay.store.receiving import Aside, Ending
from relay.store.retrying import log_error
from relay.telemetry import logs

_RETRY_FIRST, _RETRY_MAX = 0.25, 30
_LAPSES_TO_BE_GUILTY = 3  # by then it has run alone
_WAIT_FOR_A_TURN = 0.1
_FAILURES_TO_BE_STUCK = 2
_ASKED_FOR = RelayError("set aside by an operator")


class Partition:
    """The consumer's thread calls it. Jobs end on their own threads, with the slots' lock held, and start the next."""

    def __init__(self, parts: Parts, subscription: Subscription, number: int) -> None:
        self.number = number
        self.records: deque[InboxMessage] = deque()
        self.bytes = 0
        self.done: InboxMessage | None = None  # the last
        self.job: Job | None = None
        self._parts = parts
        self._subscription = subscription
        self._is_dropped = False
        self._retry_at = 0.0
        self._alone_for = 0  # records of a batch that has failed
        # Of the first record.
        self._failures = self._cut_offs = 0
        self._error: BaseException | None = None
        self._lapses: int | None = None  # None until the database has been asked
        self._is_proven = False  # a handler has come to an end here, so the last owner's crash was not this partition's

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._retry_at

    def add(self, record: InboxMessage) -> None:
        with self._parts.slots.lock:
            self.records.append(record)
            self.bytes += record._bytes

    def drop(self) -> None:
        """A job that has started goes on. Whoever has the partition next waits for it, and finds a duplicate."""
        with self._parts.slots.lock:
            self._is_dropped = True
            if self.job and not self.job.started_at:
                self._parts.slots.abandon(self.job, NOT_BEGUN)
        if self._lapses is not None and self._lapses < _LAPSES_TO_BE_GUILTY:  # this is no crash
            try:
                receiving.clear_start(self._parts.database, self._subscription.scope, self.number)
            except Exception as error:
                log_error(error)

    def step(self, offsets_to_skip: set[int]) -> None:
        """Does what needs the database, and starts a job if none is under way."""
        with self._parts.slots.lock:
            is_skipped = bool(self.records) and self.records[0].offset in offsets_to_skip
            if offsets_to_skip and self.job and any(each.offset in offsets_to_skip for each in self.job.messages):
                self._alone_for = len(self.job.messages)
                self._parts.slots.abandon(self.job, NOT_BEGUN)
            if self.job or not self.records:
                return
        try:
            if is_skipped:
                self._set_aside(self._error or _ASKED_FOR)
            elif self.is_due:
                self._take_up()
        except Exception as error:
            log_error(error)
            self._retry_at = time.monotonic() + _RETRY_FIRST

    def trouble(self) -> dict[str, Any] | None:
        with self._parts.slots.lock:
            if not (self._error and self._failures >= _FAILURES_TO_BE_STUCK):
                return None
            message, error = self.records[0], self._error
        where = {"topic": message.queue, "partition": self.number, "offset": message.offset, "id": message.id}
        why = {"attempts": self._failures, "error": error_text(error), "traceback": traceback_text(error)}
        return {"kind": "partition_stuck"} | where | why

    def lag(self) -> float:
        with self._parts.slots.lock:
            timestamp = self.records[0].timestamp if self.records else 0
        return max(0, time.time() - timestamp / 1000) if timestamp > 0 else 0

    def _take_up(self) -> None:
        rules = self._subscription
        if self._error and self._is_spent():
            self._set_aside(self._error)
        elif not self._is_proven and self._lapses is None:
            self._note_start()
        elif self._is_proven and self._lapses is not None:
            receiving.clear_start(self._parts.database, rules.scope, self.number)
            self._lapses = None
        if self.records and self.is_due and (self._is_proven or self._lapses is not None):
            with self._parts.slots.lock:
                self._start()

    def _note_start(self) -> None:
        """Until a handler has come to an end here, each record is noted first, in case it is what ends the process."""
        rules, message = self._subscription, self.records[0]
        try:
            _, id, *_ = rules.identify(message)
        except MessageError:
            id = None
        takes_suspect, place = self._parts.slots.pools.takes_suspect, records.place_of(message)
        self._lapses = receiving.note_start(self._parts.database, rules.scope, self.number, place, id, takes_suspect)
        if self._lapses is None:
            self._pass(1)
        elif self._lapses and not takes_suspect:
            self._lapses, self._retry_at = None, time.monotonic() + _WAIT_FOR_A_TURN
        elif self._lapses >= _LAPSES_TO_BE_GUILTY:
            self._failures = self._lapses
            self._error = RelayError(f"the process has ended {self._lapses} times while it handled this record")
            # Meanwhile the other partitions move, and an operator can set it aside.
            self._retry_at = 0 if self._is_spent() else time.monotonic() + _RETRY_MAX
            self._lapses = None if self._is_spent() else self._lapses

    def _is_spent(self) -> bool:
        return bool(self._subscription.retry_queue) and self._failures >= self._subscription.max_attempts

    def _set_aside(self, error: BaseException) -> None:
        rules, message = self._subscription, self.records[0]
        where = rules.scope, self.number, message.offset, records.place_of(message), rules.keep, rules.retry_queue
        what = message.key_bytes, message.value or b"", records.headers_to_keep(message, rules.scope)
        receiving.set_aside(self._parts.database, Aside(*where, *what, error_text(error), traceback_text(error)))
        logs.event("record.set_aside", topic=message.queue, partition=self.number, offset=message.offset)
        self._pass(1)
        self._lapses = self._lapses if self._is_proven else None

    def _start(self) -> None:
        rules, is_alone = self._subscription, self._failures or self._alone_for or not self._is_proven
        size = 1 if is_alone else rules.handler.batch_size
        messages = list(islice(self.records, size))
        messages[0].attempts = self._failures + 1
        lapses = 0 if self._is_proven else self._lapses or 0
        self.job = Job(rules.handler, messages, self._end, claim=rules.claim, lapses=lapses, consumer_group=rules.group)
        self._parts.slots.add([self.job])

    def _end(self, job: Job, outcome: Outcome) -> None:
        self.job = None
        if outcome.ending is Ending.done:
            instruments.done(job)
            self._pass(len(job.messages))
        elif len(job.messages) > 1 and outcome.ending is not Ending.not_begun:
            job.handler.note_failed_batch(len(job.messages), outcome.error)
            self._alone_for = len(job.messages)
        elif outcome.error and outcome.ending is not Ending.interrupted:
            self._fail(job, outcome.ending, outcome.error)
        was_proven, self._is_proven = self._is_proven, self._is_proven or job.called_at is not None or bool(self._error)
        if not self._is_proven and outcome.ending is Ending.done:  # it was dropped as stale
            self._lapses = None
        is_free = not (outcome is NOT_BEGUN or self._is_dropped or self._parts.slots.is_closed)
        if is_free and was_proven and self._lapses is None and self.records and not self._retry_at:
            self._start()

    def _fail(self, job: Job, ending: Ending, error: BaseException) -> None:
        message = job.messages[0]
        if ending is Ending.not_begun:
            self._parts.note_no_connection(error)
        else:
            where = {"topic": message.queue, "partition": self.number, "offset": message.offset}
            logs.trouble("handler.failed", (message.queue, self.number), **where, error=loggable(error))
            instruments.failed(job)
        self._cut_offs += ending is Ending.cut_off
        if ending is Ending.failed or (ending is Ending.cut_off and self._cut_offs >= _LAPSES_TO_BE_GUILTY):
            self._failures, self._error = self._failures + 1, error
        backoff = 0 if self._is_spent() else min(_RETRY_MAX, _RETRY_FIRST * 2 ** min(self._failures, 20))
        self._retry_at = time.monotonic() + backoff * uniform(0.75, 1)

    def _pass(self, count: int) -> None:
        with self._parts.slots.lock:
            for _ in range(count):
                self.done = self.records.popleft()
                self.bytes -= self.done._bytes
            self._failures, self._cut_offs, self._error, self._retry_at = 0, 0, None, 0
            self._alone_for = max(0, self._alone_for - count)
