"""Keeps the backlogs filled. Queries run on a thread of their own; all state changes on the caller's."""

import json
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID

from relay.daemon.channel import PAGE_BYTES, PAGE_ROWS, Channel
from relay.daemon.floor import Floors
from relay.message import Header, Row
from relay.postgres.connection import Session
from relay.postgres.queries import array

_SWEEP_EVERY = 300  # a scan from zero finds rows that were put in by hand, with numbers of their own
_RETRIES_AT_ONCE = 500
# A round costs about as much as 200 messages. So the busier the database, the longer a fetch lets messages gather:
# not at all under a trickle, and at 3,000 messages a second 1.5 ms, and as much again for each open transaction.
_GATHER_PER_RATE, _LONGEST_GATHER = 0.5e-6, 0.03
_headers_decoder = json.JSONDecoder(object_pairs_hook=list, parse_int=str, parse_float=str)


class Page(NamedTuple):
    """The SQL type relay.page."""

    queue: str
    reached: int
    failed: list[int] | None
    size: int | None
    seqs: list[int] | None
    keys: list[bytes | None]
    values: list[bytes | None]
    ids: str
    headers: str | None
    sizes: list[int]
    created: list[float]

    def rows(self) -> list[Row]:
        if not self.seqs:
            return []
        headers = _parse_headers(self.headers) if self.headers else [[]] * len(self.seqs)
        ids = self.ids.encode().split()
        return list(zip(self.seqs, self.keys, self.values, ids, headers, self.sizes, self.created, strict=True))


def _parse_headers(text: str) -> list[list[Header]]:
    """Numbers and booleans become their JSON text, and null a null header."""
    parsed: list[list[Any]] = _headers_decoder.decode(f"[{text}]")
    if ": true" in text or ": false" in text:
        return [[(name, json.dumps(v) if isinstance(v, bool) else v) for name, v in pairs] for pairs in parsed]
    return parsed


@dataclass
class _Read:
    """One trip to the database: what was asked, for whom, and what came back."""

    generations: dict[str, int]
    not_before: float
    wait: dict[str, float]
    fetch: dict[str, object]
    review: tuple[dict[str, object], dict[str, object]] | None
    fetched_at: float = 0
    pages: list[Page] = field(default_factory=list)
    retries: list[Page] = field(default_factory=list)
    cleared: set[int] = field(default_factory=set)


class Reader:
    def __init__(self, session: Session, wake: Callable[[], None]) -> None:
        self._session = session
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "reader")
        self._reading: Future[_Read] | None = None
        self._floors = Floors()
        self._review_at = self._fetched_at = 0.0
        self._rate = 0.0  # messages a second, over about the last tenth of a second
        self._sweep_at = time.monotonic() + _SWEEP_EVERY
        self.active_at = time.monotonic()  # when anyone last sent anything
        self.reviews = 0  # how often it has looked for due retries
        self.is_lost = False  # the database is no longer the one that the cursors were made on

    @property
    def is_free(self) -> bool:
        return self._reading is None

    def reset(self) -> None:
        self._reading, self._floors, self.is_lost = None, Floors(), False

    def close(self) -> None:
        self._thread.submit(self._session.close)
        self._thread.shutdown(wait=False)

    def start(self, me: UUID, channels: list[Channel]) -> None:
        """Starts the next read for channels that have lanes, unless it is their own backlog that they wait for."""
        now = time.monotonic()
        if now > self._sweep_at:
            self._sweep_at = now + _SWEEP_EVERY
            for channel in channels:
                if channel.backlog.caught_up:
                    channel.backlog.look_back(0)
        hungry, full, waiting_rows, waiting_bytes = [], False, 0, 0
        for channel in channels:
            backlog = channel.backlog
            backlog.release()
            rows, size = backlog.waiting_size() if backlog.waiting else (0, 0)
            waiting_rows, waiting_bytes = waiting_rows + rows, waiting_bytes + size
            if rows > PAGE_ROWS // 2 or size > PAGE_BYTES:
                full = True
            elif not backlog.is_stopped:
                hungry.append(channel)
        if waiting_rows > 3 * PAGE_ROWS or waiting_bytes > 3 * PAGE_BYTES:
            return
        review = self._review(channels, now) if now > self._review_at else None
        if full and not hungry and not review:
            return

        floors = self._floors
        caught_up = all(channel.backlog.caught_up or channel.is_closed for channel in hungry)
        busyness = self._rate * (1 + len(floors.open)) if caught_up and not full else 0
        gather = min(busyness * _GATHER_PER_RATE, _LONGEST_GATHER)
        held = [(channel.queue, key.decode()) for channel in hungry for key in channel.backlog.held_keys]
        wait = {}
        if caught_up and not review:
            quiet = now - self.active_at
            soon = 0.02 if held else 0.002  # every fetch carries the held keys
            timeout = soon if full else min(max(quiet / 4, 0.02), max(self._review_at - now, soon))
            wait = {"quiet": quiet, "timeout": timeout}
        fetch = {
            "me": me,
            "queues": [channel.queue for channel in hungry],
            "cursors": array(channel.backlog.cursor for channel in hungry),
            "lanes": array(channel.lanes for channel in hungry),
            "limits": array(channel.page_rows for channel in hungry),
            "held_queues": [queue for queue, _ in held],
            "held_keys": [key for _, key in held],
            "most": PAGE_ROWS,
            "budget": PAGE_BYTES,
            "seen": floors.snapshot,
            "xids": array(floors.open),
            "floors": array(floors.open.values()),
            "beyond": floors.beyond,
        }
        generations = {channel.queue: channel.backlog.generation for channel in hungry}
        read = _Read(generations, self._fetched_at + gather, wait, fetch, review)
        self._reading = self._thread.submit(self._run, read)
        self._reading.add_done_callback(lambda _: self._wake())

    def _review(self, channels: list[Channel], now: float) -> tuple[dict[str, object], dict[str, object]]:
        holds = [(channel.queue, seq) for channel in channels for seq in channel.backlog.holds]
        self._review_at = now + (0.1 + len(holds) / 10_000 if holds else 0.5 if now < self.active_at + 5 else 1)
        retries = {"queues": [channel.queue for channel in channels], "lanes": array(c.lanes for c in channels)}
        return (
            retries | {"most": _RETRIES_AT_ONCE, "budget": PAGE_BYTES},
            {"queues": [queue for queue, _ in holds], "seqs": array(seq for _, seq in holds)} if holds else {},
        )

    def _run(self, read: _Read) -> _Read:
        call = self._session.call
        if read.review:
            retries, holds = read.review
            read.retries = [Page(*row) for row in call("fetch_retries", **retries)]
            read.cleared = {seq for (seq,) in call("cleared", **holds)} if holds else set()
        if (early := read.not_before - time.monotonic()) > 0:
            time.sleep(early)
        read.pages = [Page(*row) for row in call("wait_and_fetch" if read.wait else "fetch", **read.wait, **read.fetch)]
        read.fetched_at = time.monotonic()
        return read

    def absorb(self, channels: dict[str, Channel]) -> None:
        """Hands a finished read to the backlogs. Queues that got rows move to the back of `channels`."""
        if not (self._reading and self._reading.done()):
            return
        read, self._reading = self._reading.result(), None
        self.reviews += read.review is not None
        if not read.pages or not self._floors.follows(read.pages[0].reached, (read.pages[0].seqs or [0])[0]):
            self.is_lost = True
            return
        head, *rest = read.pages
        next_xid, late = head.seqs or (0, None)
        if head.reached != self._floors.last_seq or (late is not None and late < head.reached):
            self.active_at = time.monotonic()
        self._floors.advance(str(head.headers), head.reached, next_xid)

        elapsed, self._fetched_at = read.fetched_at - self._fetched_at, read.fetched_at
        self._rate = (0.1 * self._rate + sum(len(page.seqs or ()) for page in rest)) / (0.1 + elapsed)

        pages = {page.queue: page for page in rest}
        for queue, channel in list(channels.items()):
            backlog, page = channel.backlog, pages.get(queue)
            if read.cleared:
                backlog.clear(read.cleared & backlog.holds)
            if read.generations.get(queue) != backlog.generation:
                backlog.caught_up = False
                backlog.look_back(head.reached if late is None else late)
            elif page is None:
                backlog.cursor, backlog.caught_up, channel.is_closed = head.reached, True, False
            else:
                channel.is_closed = page.size is None
                backlog.admit(page.rows(), set(page.failed or ()), page.reached, head.reached)
                if page.seqs and page.size:
                    channel.page_rows = min(PAGE_ROWS, 1 + PAGE_BYTES * len(page.seqs) // page.size)
                if page.size or page.reached >= head.reached:
                    channels[queue] = channels.pop(queue)
        for page in read.retries:
            if page.queue in channels and channels[page.queue].lanes:
                channels[page.queue].backlog.admit_retries(page.rows())
