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
_GATHER = 0.05
_LOCKED_RETRY = 0.25


class Settler:
    """It writes on as many connections as it has sessions: moving rows into history is the slowest step."""

    def __init__(self, sessions: list[Session], wake: Callable[[], None]) -> None:
        self._sessions = sessions
        self._wake = wake
        self._threads = ThreadPoolExecutor(len(sessions), "settler")
        self._writing: dict[Session, tuple[_Work, Future[list[list[int]]]]] = {}
        self._written: list[tuple[Channel, Iterable[int]]] = []
        self._started_at = self._locked_at = 0.0
        self._gathered_rows = self._gathered_bytes = 0

    @property
    def is_behind(self) -> bool:
        return self._gathered_rows > PAGE_ROWS or self._gathered_bytes > PAGE_BYTES

    @property
    def is_done(self) -> bool:
        return not (self._writing or self._gathered_rows)

    @property
    def is_delivering(self) -> bool:
        return any(outcomes.delivered for work, _ in self._writing.values() for _, outcomes in work)

    def reset(self) -> None:
        self._writing, self._written = {}, []
        self._gathered_rows = self._gathered_bytes = 0

    def close(self) -> None:
        for session in self._sessions:
            if session not in self._writing:
                session.close()
        self._threads.shutdown(wait=False)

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
        for session, (work, writing) in list(self._writing.items()):
            if writing.done():
                del self._writing[session]
                self._absorb(work, writing.result())
        free = next((session for session in self._sessions if session not in self._writing), None)
        if free and (work := self._gather(channels)):
            writing = self._threads.submit(lambda: [self._write(free, me, *each) for each in work])
            writing.add_done_callback(lambda _: self._wake())
            self._writing[free] = work, writing

    def _absorb(self, work: _Work, results: list[list[int]]) -> None:
        for (channel, outcomes), locked in zip(work, results, strict=True):
            self._written.append((channel, set(outcomes.delivered) - set(locked) if locked else outcomes.delivered))
            self._written.append((channel, [seq for seq, _ in outcomes.failed]))
            if locked or channel.locked:
                channel.locked = channel.locked.difference(outcomes.delivered).union(locked)

    def _gather(self, channels: Collection[Channel]) -> _Work:
        now, work = time.monotonic(), []
        large = self._gathered_rows > PAGE_ROWS // 4 or self._gathered_bytes > PAGE_BYTES // 4
        if large or (self._gathered_rows and not self._writing and now > self._started_at + _GATHER):
            for channel in channels:
                outcomes = channel.backlog.outcomes
                if outcomes.delivered or outcomes.failed:
                    work.append((channel, outcomes))
                    channel.backlog.outcomes = Outcomes()
            self._started_at, self._gathered_rows, self._gathered_bytes = now, 0, 0
        if not self._writing and now > self._locked_at + _LOCKED_RETRY:
            self._locked_at = now
            work += [(channel, Outcomes(list(channel.locked))) for channel in channels if channel.locked]
        return work

    def _write(self, session: Session, me: UUID, channel: Channel, outcomes: Outcomes) -> list[int]:
        route, locked = channel.route, []
        if outcomes.delivered:
            seqs = array(sorted(outcomes.delivered))
            [(locked,)] = session.call("settle", me=me, queue=channel.queue, seqs=seqs, keep=route.keep_delivered)
        if outcomes.failed:
            [(dead,)] = session.call(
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
