"""Keeps the buffers filled. A trip to the database runs in the background; the caller's thread changes state."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from uuid import UUID

from relay.delivery.pacing import Pace
from relay.delivery.queues import MOST_QUEUES, Queues
from relay.delivery.room import Room
from relay.delivery.scanning import PAGE_BYTES, PAGE_ROWS, Review, Scan, Scanner
from relay.store import membership, reading
from relay.store.background import Background
from relay.store.membership import Claim, Destination
from relay.store.reading import Fetched, Reviewed, Wait
from relay.store.session import Session
from relay.telemetry import logs

_RETRIES_AT_ONCE = 2000
_DRAINING_FOR = 0.25  # after a fetch that was cut short by its budget


@dataclass
class _Search:
    known: list[str]
    idle: set[str]  # left out of `known`, to see whether they are found again
    routed: list[str]

    @property
    def room(self) -> int:
        return MOST_QUEUES - len(self.known)


@dataclass
class _Plan:
    mends_numbering: bool
    page_size: float
    search: _Search | None = None
    claims: list[Claim] = field(default_factory=list)
    destinations: list[Destination] = field(default_factory=list)
    review: Review | None = None
    scan: Scan | None = None
    scan_not_before: float = 0
    wait: Wait | None = None


@dataclass
class _Trip:
    plan: _Plan
    found: list[str] = field(default_factory=list)
    next_due_in: float | None = None
    searched_at: float = 0
    granted: dict[str, int] = field(default_factory=dict)
    reviewed: Reviewed | None = None
    cleared: set[int] = field(default_factory=set)
    parse_scan: Callable[[], Fetched | None] = lambda: None
    ended_at: float = 0


class Fetcher:
    """`room` is given if it reads one database among many."""

    def __init__(self, me: UUID, queues: Queues, session: Session, wake: Callable[[], None], room: Room | None) -> None:
        self._me = me
        self._room = room
        self._queues = queues
        self._background = Background[_Trip]("fetcher", session, wake)
        self._scanner = Scanner(queues)
        self._pace = Pace(time.monotonic(), may_rest=room is not None)
        self._has_started = False
        self._draining_until = 0.0
        self.has_searched = False  # has found the queues, and promoted all that was due in them
        self.reviews = 0
        self.is_lost = False  # the database is no longer the one that the cursors were made on

    @property
    def is_free(self) -> bool:
        return self._background.is_free

    @property
    def is_draining(self) -> bool:
        return time.monotonic() < self._draining_until

    @property
    def is_busy(self) -> bool:
        return self._pace.is_busy(time.monotonic()) or self.is_draining

    @property
    def page_size(self) -> float:
        """As a part of a full page."""
        return self._room.page_size(self, time.monotonic()) if self._room else 1

    def start(self) -> None:
        """Starts the next trip, if there is anything to go for."""
        plan = self._plan(time.monotonic())
        if plan.search or plan.claims or plan.destinations or plan.review or plan.scan:
            self._background.start(partial(self._travel, plan))

    def absorb(self) -> None:
        """Hands over what a finished trip has brought."""
        trip = self._background.finished()
        if trip is None:
            return
        plan, fetched = trip.plan, trip.parse_scan()
        if plan.scan and not (fetched and self._scanner.follows(fetched)):
            self.is_lost = True
            return
        if plan.search:
            self._absorb_search(plan.search, trip)
        if plan.scan and fetched:
            self._absorb_scan(plan.scan, fetched, trip.ended_at)
        if plan.review and trip.reviewed:
            self._scanner.absorb_review(plan.review, trip.reviewed, trip.cleared)
            self._pace.reviewed(
                trip.ended_at, len(plan.review.lanes), len(plan.review.holds) + len(trip.reviewed.in_doubt)
            )
            self.reviews += 1
        if plan.claims:
            self._absorb_grants(plan.claims, trip)

    def close(self) -> None:
        self._background.close()
        if self._room:
            self._room.note(self, is_flooded=False, now=time.monotonic())

    def _plan(self, now: float) -> _Plan:
        queues, pace = self._queues, self._pace
        plan, self._has_started = _Plan(mends_numbering=not self._has_started, page_size=self.page_size), True
        if pace.is_search_due(now):
            idle = queues.take_idle() if pace.begin_closing(now, len(queues)) else set()
            plan.search = _Search(queues.known(leaving_out=idle), idle, routed=list(queues.open))
        if pace.is_claim_due(now):
            plan.claims = queues.claims()
        plan.destinations = queues.take_new_modes()
        if pace.is_review_due(now):
            plan.review = self._scanner.plan_review()
        if pace.begin_sweep(now):
            for queue in queues.served():
                queue.buffer.sweep()
        plan.scan = scan = self._scanner.plan_scan(plan.page_size)
        if scan and scan.is_caught_up:
            pace.caught_up(now)
            if not scan.leaves_out_full:
                plan.scan_not_before = pace.gather_until(len(scan.horizon.open))
            if not (plan.search or plan.claims or plan.review):  # their answers must not wait
                is_wanted_soon = scan.leaves_out_full or queues.is_looking_up
                plan.wait = pace.wait(now, len(queues), not queues.is_balanced, is_wanted_soon)
                if self._room and self._room.is_crowded and pace.is_at_rest(now):
                    # A wait in the server looks 30 times a second, which for hundreds of databases takes a core.
                    plan.scan_not_before, plan.wait = now + plan.wait.timeout, None
        return plan

    def _travel(self, plan: _Plan, session: Session) -> _Trip:
        """On the background thread."""
        trip, rows, size = _Trip(plan), round(PAGE_ROWS * plan.page_size), round(PAGE_BYTES * plan.page_size)
        if plan.mends_numbering and (renumbered := reading.mend_numbering(session)) is not None:
            logs.event("sequence.mended", logging.WARNING, renumbered=renumbered)
        if plan.claims:
            trip.granted = membership.claim_lanes(session, self._me, plan.claims)
        if plan.destinations:
            membership.note_destinations(session, plan.destinations)
        if plan.search:
            trip.found = reading.discover(session, plan.search.known, most=plan.search.room + 1)
            trip.next_due_in = reading.promote(session, plan.search.routed)
            trip.searched_at = time.monotonic()
        if plan.review:
            trip.reviewed = reading.review(session, plan.review.lanes, min(rows, _RETRIES_AT_ONCE), size)
            trip.cleared = reading.cleared(session, plan.review.holds) if plan.review.holds else set()
        if scan := plan.scan:
            if (early := plan.scan_not_before - time.monotonic()) > 0:
                time.sleep(early)
            trip.parse_scan = reading.fetch(session, self._me, scan.positions, scan.horizon, rows, size, plan.wait)
        trip.ended_at = time.monotonic()
        return trip

    def _absorb_grants(self, claims: list[Claim], trip: _Trip) -> None:
        self._queues.absorb_grants(claims, trip.granted)
        if any(trip.granted.values()):  # new lanes may come with retries, or with a transaction in doubt
            self._pace.review_now(trip.ended_at)
        self._pace.claimed(trip.ended_at, unbalanced=0 if self._queues.is_balanced else len(claims))
        if self._queues.is_balanced:
            lanes = [queue.lanes.usable.bit_count() for queue in self._queues.open.values()]
            logs.event("lanes.changed", queues=len(lanes), lanes=sum(lanes))

    def _absorb_search(self, search: _Search, trip: _Trip) -> None:
        open_before = len(self._queues.open)
        self._queues.absorb_search(trip.found[: search.room], search.idle, is_overflowing=len(trip.found) > search.room)
        # A queue that has just opened may have scheduled messages that are due.
        next_due_in = 0 if len(self._queues.open) > open_before else trip.next_due_in
        self._pace.searched(trip.searched_at, len(self._queues), next_due_in)
        self.has_searched |= next_due_in != 0

    def _absorb_scan(self, scan: Scan, fetched: Fetched, ended_at: float) -> None:
        saw_sends = self._scanner.absorb_scan(scan, fetched)
        self._pace.scanned(ended_at, sum(len(page.rows) for page in fetched.pages), saw_sends)
        is_cut_short = any(page.rows and page.reached < fetched.snapshot.last_seq for page in fetched.pages)
        is_flooded = is_cut_short or fetched.visited < len(scan.positions)
        if is_flooded:
            self._draining_until = ended_at + _DRAINING_FOR
        if self._room and (is_flooded or not scan.leaves_out_full):
            self._room.note(self, is_flooded, ended_at)
