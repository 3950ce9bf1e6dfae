"""Writes outcomes to the database. Queries run on a thread of their own; all state changes on the caller's."""

import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from uuid import UUID

from relay.daemon.channel import PAGE_BYTES, PAGE_ROWS, Channel
from relay.daemon.ordering import Outcomes
from relay.postgres.connection import Session
from relay.postgres.queries import array
from relay.telemetry import logs

_Work = list[tuple[Channel, Outcomes]]

# Under a trickle, waiting this long saves a statement and a history row for nearly every message.
_GATHER = 0.02
_LOCKED_RETRY = 0.25


class Settler:
    def __init__(self, session: Session, wake: Callable[[], None]) -> None:
        self._session = session
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "settler")
        self._writing: Future[list[list[int]]] | None = None
        self._work: _Work = []
        self._written: list[tuple[Channel, Iterable[int]]] = []
        self._started_at = self._locked_at = 0.0
        self._gathered_rows = self._gathered_bytes = 0

    @property
    def is_behind(self) -> bool:
        return self._gathered_rows > 2 * PAGE_ROWS or self._gathered_bytes > 2 * PAGE_BYTES

    @property
    def is_done(self) -> bool:
        return not (self._writing or self._gathered_rows)

    def reset(self) -> None:
        self._writing, self._written = None, []
        self._gathered_rows = self._gathered_bytes = 0

    def close(self) -> None:
        self._thread.submit(self._session.close)
        self._thread.shutdown(wait=False)

    def note(self, rows: int, size: int) -> None:
        """Some backlog has new outcomes."""
        self._gathered_rows += rows
        self._gathered_bytes += size

    def forget_written(self) -> None:
        """Call it only between fetches: one that began before the write could bring those rows again."""
        for channel, seqs in self._written:
            channel.backlog.forget(seqs)
        self._written.clear()

    def step(self, me: UUID, channels: Collection[Channel]) -> None:
        now = time.monotonic()
        if self._writing:
            if not self._writing.done():
                return
            for (channel, outcomes), locked in zip(self._work, self._writing.result(), strict=True):
                self._written.append((channel, set(outcomes.delivered) - set(locked) if locked else outcomes.delivered))
                self._written.append((channel, [seq for seq, _ in outcomes.failed]))
                if locked or channel.locked:
                    channel.locked = channel.locked.difference(outcomes.delivered).union(locked)
            self._writing = None

        self._work = []
        large = self._gathered_rows > PAGE_ROWS // 4 or self._gathered_bytes > PAGE_BYTES // 4
        if large or (self._gathered_rows and now > self._started_at + _GATHER):
            for channel in channels:
                outcomes = channel.backlog.outcomes
                if outcomes.delivered or outcomes.failed:
                    self._work.append((channel, outcomes))
                    channel.backlog.outcomes = Outcomes()
            self._gathered_rows = self._gathered_bytes = 0
        if now > self._locked_at + _LOCKED_RETRY:
            self._locked_at = now
            self._work += [(channel, Outcomes(list(channel.locked))) for channel in channels if channel.locked]
        if self._work:
            self._started_at = now
            self._writing = self._thread.submit(self._write, me, self._work)
            self._writing.add_done_callback(lambda _: self._wake())

    def _write(self, me: UUID, work: _Work) -> list[list[int]]:
        return [self._write_one(me, channel, outcomes) for channel, outcomes in work]

    def _write_one(self, me: UUID, channel: Channel, outcomes: Outcomes) -> list[int]:
        route, locked = channel.route, []
        if outcomes.delivered:
            seqs = array(sorted(outcomes.delivered))
            [(locked,)] = self._session.call("settle", me=me, queue=channel.queue, seqs=seqs, keep=route.keep_delivered)
        if outcomes.failed:
            [(dead,)] = self._session.call(
                "fail",
                me=me,
                queue=channel.queue,
                seqs=array(seq for seq, _ in outcomes.failed),
                faults=[failure.fault for _, failure in outcomes.failed],
                errors=[failure.error for _, failure in outcomes.failed],
                initial=route.retry.initial,
                maximum=route.retry.max,
                max_attempts=route.retry.max_attempts,
            )
            if dead:
                logs.trouble("message.dead", channel.queue, queue=channel.queue, count=dead)
        return locked
