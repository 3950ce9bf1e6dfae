"""Plans what to read from the outbox, and hands the answers to the buffers. No I/O.

A scan reads on from each queue's cursor. A review reads the failed messages whose retries are due, and asks which
holds have cleared.
"""

from itertools import islice
from typing import NamedTuple

from relay.delivery.late_commits import LateCommits
from relay.delivery.queues import Queue, Queues
from relay.store.reading import Fetched, Horizon, Page, Position, Reviewed

PAGE_ROWS = 5000
PAGE_BYTES = 3 * 2**20
_FULL_AT = 1.1  # a queue with more pages than this waiting is not read
_MOST_PAGES_WAITING = 2  # in all queues together


class Scan(NamedTuple):
    positions: list[Position]
    generations: dict[str, int]  # in the same order
    horizon: Horizon
    is_caught_up: bool  # only a new commit can give it anything
    leaves_out_full: bool  # some queue will want reading as soon as its rows have left


class Review(NamedTuple):
    lanes: dict[str, int]
    holds: list[tuple[str, int]]
    restarts: dict[str, int]  # a retry that was read before a restart may no longer be this relay's to send


class Scanner:
    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._late_commits = LateCommits()

    def plan_scan(self, page_size: float = 1) -> Scan | None:
        """None while all that could be read would only wait in memory. `page_size` is a part of a full page."""
        pages_waiting = {queue.name: _pages_waiting(queue) / page_size for queue in self._queues.with_waiting_rows()}
        if sum(pages_waiting.values()) > _MOST_PAGES_WAITING:
            return None
        full = {name for name, pages in pages_waiting.items() if pages > _FULL_AT}
        served = self._queues.served()
        for queue in served:
            queue.buffer.lift_cleared_holds()
        hungry = [queue for queue in served if not (queue.name in full or queue.buffer.is_stopped)]
        if full and not hungry:
            return None
        return Scan(
            [
                Position(queue.name, queue.buffer.cursor, queue.lanes.usable, [*queue.buffer.holds.keys])
                for queue in hungry
            ],
            {queue.name: queue.buffer.generation for queue in hungry},
            self._late_commits.horizon,
            is_caught_up=all(queue.buffer.is_caught_up or queue.buffer.is_off_limits for queue in hungry),
            leaves_out_full=bool(full),
        )

    def follows(self, fetched: Fetched) -> bool:
        return self._late_commits.follows(fetched.snapshot)

    def absorb_scan(self, scan: Scan, fetched: Fetched) -> bool:
        """Returns whether anyone has sent anything since the scan before."""
        last_seq, late_bound = fetched.snapshot.last_seq, fetched.snapshot.late_bound
        saw_sends = last_seq != self._late_commits.last_seq or (late_bound is not None and late_bound < last_seq)
        self._late_commits.advance(fetched.snapshot)

        pages = {page.queue: page for page in fetched.pages}
        visited = dict(islice(scan.generations.items(), fetched.visited))
        for queue in list(self._queues.open.values()):
            if visited.get(queue.name) != queue.buffer.generation:
                queue.buffer.miss_scan(late_bound, last_seq)
            elif page := pages.get(queue.name):
                queue.buffer.admit(page, last_seq)
                self._note_page(queue, page)
            else:
                queue.buffer.admit_nothing(last_seq)
        return saw_sends

    def plan_review(self) -> Review:
        served = self._queues.served()
        holds = [(queue.name, seq) for queue in served if queue.buffer.holds for seq in queue.buffer.holds_to_review()]
        return Review(
            {queue.name: queue.lanes.usable for queue in served},
            holds,
            {queue.name: queue.buffer.restarts for queue in served},
        )

    def absorb_review(self, review: Review, reviewed: Reviewed, cleared: set[int]) -> None:
        for name in {name for name, seq in review.holds if seq in cleared}:
            if queue := self._queues.open.get(name):
                queue.buffer.note_cleared(cleared)
        self._queues.in_doubt = reviewed.in_doubt
        for page in reviewed.retries:
            queue = self._queues.open.get(page.queue)
            if queue and queue.buffer.restarts == review.restarts[page.queue]:
                queue.buffer.admit_retries(page.rows)
                self._note_page(queue, page)
        for name in reviewed.paused:
            if queue := self._queues.open.get(name):
                queue.buffer.drop_waiting()

    def _note_page(self, queue: Queue, page: Page) -> None:
        self._queues.end_turn(queue)
        if page.rows:
            queue.note_unreadable(page)
            self._queues.note_rows(queue)


def _pages_waiting(queue: Queue) -> float:
    batches = [batch for line in queue.buffer.waiting.values() for batch in line]
    rows, size = sum(len(batch.rows) for batch in batches), sum(batch.bytes for batch in batches)
    return max(rows / PAGE_ROWS, size / PAGE_BYTES)
