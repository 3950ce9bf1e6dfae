"""Leases the messages of pull queues, and makes jobs of them: for a Worker, and for an Inbox's retry queues."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from relay.errors import ConfigError, LeaseLostError
from relay.message import Message
from relay.receivers import instruments
from relay.receivers.errors import error_text, loggable, traceback_text
from relay.receivers.handler import Handler
from relay.receivers.job import NOT_BEGUN, Claim, Job, Outcome
from relay.receivers.leases import Acking, LeasedMessage
from relay.receivers.parts import Parts
from relay.store import receiving
from relay.store.errors import describe, sqlstate
from relay.store.receiving import NOT_A_PULL_QUEUE, Ending, Leased, LeaseEnding
from relay.telemetry import logs

_SHORTEST_WAIT, _WAIT_WHILE_RUNNING = 0.005, 0.05
_LONGEST_WAIT = 0.5  # how late a scheduled message or a retry can be on an idle worker
_GAP_WHILE_OTHERS_SEND = 0.002
_PAUSE_WITHOUT_A_CONNECTION = 0.25
_MOST_MESSAGES = 1000  # at a time
_MOST_BYTES, _MOST_BYTES_HELD = 4 * 2**20, 24 * 2**20
_SMALL_BATCH = 20  # below that, messages are spread over the free slots instead


@dataclass(eq=False)
class Source:
    """A pull queue with its handler."""

    queue: str
    handler: Handler
    is_optional: bool = False  # it is served only once somebody has declared it
    claim: Callable[[Sequence[Any]], Claim] | None = None
    view: Callable[[Any], Message] = Message.fresh
    bytes_held: int = 0


class Puller:
    def __init__(self, parts: Parts, sources: Sequence[Source]) -> None:
        self._parts = parts
        self._sources = list(sources)
        self._has_room = threading.Event()
        self._paused_until = 0.0
        parts.keeper.on_ended = self._has_room.set

    def run(self) -> None:
        last_seq, active_at = -1, time.monotonic()
        while not self._parts.is_stopping():
            self._has_room.clear()
            time.sleep(max(0, self._paused_until - time.monotonic()))
            self._sources.append(self._sources.pop(0))  # no queue is always served last
            declared = self._parts.keeper.news.declared
            served = [source for source in self._sources if not source.is_optional or source.queue in declared]
            if not served:
                time.sleep(2 * _WAIT_WHILE_RUNNING)
                continue
            for source in served:
                self._fill(source)
            if self._has_room.is_set() or any(job.tokens for job in self._parts.slots.running()):
                self._has_room.wait(_WAIT_WHILE_RUNNING)
                active_at = time.monotonic()
                continue
            # A send shows in the sequence before it commits, so after one the worker looks again, ever less often.
            quiet = time.monotonic() - active_at
            timeout = min(max(quiet / 2, _SHORTEST_WAIT), _LONGEST_WAIT)
            time.sleep(_GAP_WHILE_OTHERS_SEND)
            seq = self._parts.patiently(receiving.wait_for_sends, last_seq, quiet, timeout)
            if seq is not None and seq != last_seq:
                last_seq, active_at = seq, time.monotonic()

    def lags(self) -> Mapping[str, float]:
        lags, now = {source.handler.source: 0.0 for source in self._sources}, time.monotonic()
        for job in self._parts.slots.held():
            if job.tokens:
                lags[job.handler.source] = max(lags[job.handler.source], now - job.messages[0]._due_at)
        return lags

    def receive(self, source: Source, jobs: int, takes_suspect: bool = True) -> list[Job]:
        size, asked_at = source.handler.batch_size, time.monotonic()
        try:
            rows = self._parts.patiently(
                receiving.receive, source.queue, min(jobs * size, _MOST_MESSAGES), _MOST_BYTES, takes_suspect
            )
        except Exception as error:
            if sqlstate(error) != NOT_A_PULL_QUEUE:
                raise
            if not source.is_optional:
                raise ConfigError(describe(error)) from None
            return []
        messages = [(_message(source.queue, row, asked_at), row.lapses) for row in rows or ()]
        with self._parts.slots.lock:
            source.bytes_held += sum(message._bytes for message, _ in messages)
        # One that has failed before runs by itself.
        alone = [self._job(source, [message], lapses) for message, lapses in messages if message.attempts > 1]
        new = [message for message, _ in messages if message.attempts == 1]
        if size < _SMALL_BATCH:
            size = max(1, min(size, -(-len(new) // jobs)))
        return alone + [self._job(source, new[start : start + size]) for start in range(0, len(new), size)]

    def _fill(self, source: Source) -> None:
        slots = self._parts.slots
        with slots.lock:
            pool = slots.pools.of(source.handler)
            room, takes_suspect = pool.room(source.handler), slots.pools.takes_suspect
            is_worth_asking = room > pool.ahead(source.handler) // 2 and not slots.pools.is_holding_back(
                time.monotonic()
            )
            is_too_heavy = source.bytes_held and sum(each.bytes_held for each in self._sources) >= _MOST_BYTES_HELD
        if is_worth_asking and not is_too_heavy and (jobs := self.receive(source, room, takes_suspect)):
            slots.add(jobs)
            if len(jobs) < room and sum(message._bytes for job in jobs for message in job.messages) >= _MOST_BYTES:
                self._has_room.set()

    def _job(self, source: Source, messages: list[LeasedMessage], lapses: int = 0) -> Job:
        tokens = [message.lease_token for message in messages]
        job = Job(source.handler, messages, partial(self._end, source), tokens, source.claim, source.view, lapses)
        if not source.handler.is_transactional:
            messages[0]._acking = partial(Acking, self._parts.attempts, job)
        return job

    def _end(self, source: Source, job: Job, outcome: Outcome) -> None:
        """With the slots' lock held."""
        handler, pools = job.handler, self._parts.slots.pools
        if outcome.ending is Ending.done:
            instruments.done(job)
            if not (handler.is_transactional or job.messages[0].is_acked):
                self._parts.keeper.end_lease(LeaseEnding(job.tokens[0], Ending.done))
        elif len(job.messages) == 1:
            self._give_back(job, job.messages[0], outcome)
        elif outcome.ending in (Ending.failed, Ending.conflicted) and not job.is_abandoned:
            handler.note_failed_batch(len(job.messages), outcome.error)
            self._parts.slots.add([self._job(source, [message]) for message in job.messages])
            return
        else:
            handler.batch_size = 1
            for place, message in enumerate(job.messages):
                self._give_back(job, message, outcome if place == job.current else NOT_BEGUN)
        if outcome.ending is Ending.not_begun and outcome.error:
            self._parts.note_no_connection(outcome.error)
            self._paused_until = time.monotonic() + _PAUSE_WITHOUT_A_CONNECTION
        source.bytes_held -= sum(message._bytes for message in job.messages)
        if not handler.is_transactional and not job.is_abandoned:
            job.messages[0]._acking = None  # a cycle, which would keep its bytes until the next collection
        pool = pools.of(handler)
        if job.lapses or len(pool.waiting) <= pool.ahead(handler) // 2:
            self._has_room.set()

    def _give_back(self, job: Job, message: LeasedMessage, outcome: Outcome) -> None:
        (ending, error), where = outcome, {"queue": message.queue, "id": message.id}
        if isinstance(error, LeaseLostError):
            logs.trouble("lease.lost", message.queue, **where)
            ending = Ending.not_begun if len(job.messages) > 1 else ending  # the lost one may be its neighbour
        elif error and ending is not Ending.not_begun:
            logs.trouble("handler.failed", message.queue, **where, error=loggable(error))
            instruments.failed(job)
        words = (error_text(error), traceback_text(error)) if error and ending is not Ending.not_begun else (None, None)
        self._parts.keeper.end_lease(LeaseEnding(message.lease_token, ending, *words))


def _message(queue: str, row: Leased, asked_at: float) -> LeasedMessage:
    lease = row.lease_token, row.lease_seconds, asked_at - row.age, asked_at
    columns = row.id, queue, row.key, row.value, row.headers, row.attempts
    message = LeasedMessage.from_row(*columns, *lease, key_bytes=row.key_bytes)
    message._bytes = len(message.value or b"") + len(row.headers or "")
    return message
