"""When a relay next turns to the database, and for what. No I/O: the caller gives the time."""

from relay.store.reading import Wait

# Each look costs the database a few microseconds for each queue and each hold. So the pause after it grows by this
# much for each, which keeps their share of a core level however many there are.
_PAUSE_FOR_EACH = 100e-6

_SEARCH_GAP_AFTER_SENDS = 0.05
_SEARCH_GAP = 1
_REVIEW_GAP_WITH_HOLDS = 0.1
_REVIEW_GAP_AFTER_SENDS = 0.5
_REVIEW_GAP = 1
_RECENT = 5  # seconds for which a send counts as recent
_CLAIM_GAP = 0.1

# A send is seen by the scan, which then brings the next search forward. So among many databases, one that has had no
# recent send can go longer without a search or a review.
_GAP_AT_REST = 3
_BUSY_FROM = 50  # messages a second

# A sweep is quick unless it has to pass held or dead rows, so its own length says how often it can be afforded.
_SWEEP_GAP_FOR_EACH_SECOND = 500
_SHORTEST_SWEEP_GAP, _LONGEST_SWEEP_GAP = 5, 300

# A queue that closes costs its next message a search, so queues close soon only where there are many.
_MANY_QUEUES = 1000
_CLOSE_GAP_AMONG_MANY, _CLOSE_GAP = 10, 3600

# A round costs about as much as 200 messages. So the busier the database, the longer a fetch lets messages gather:
# not at all under a trickle, and at 3,000 messages a second 1.5 ms, and as much again for each transaction that is
# usually open. A moment in which commits stall must not count, or its messages would wait twice.
_GATHER_FOR_EACH_MESSAGE_A_SECOND = 0.5e-6
_LONGEST_GATHER = 0.03
_RATE_MEMORY = 0.1
_OPEN_FOLLOWS_BY = 0.05  # of the difference, at each scan

_LONGEST_WAIT = 0.5  # a wait cannot be interrupted, and the relay may have lanes to take over meanwhile
_LONGEST_WAIT_AT_REST = 0.9
_SHORT_WAIT = 0.02
_SHORTEST_WAIT = 0.002  # while a queue that the scan leaves out is about to want one


class Pace:
    def __init__(self, now: float, may_rest: bool = False) -> None:
        self._may_rest = may_rest
        self._busy_until = now
        self._sends_seen_at = self._scanned_at = self._closed_at = now
        self._search_at = self._earliest_search_at = self._review_at = self._claim_at = now
        self._sweep_at = now + _SHORTEST_SWEEP_GAP
        self._sweeping_since: float | None = None
        self._rate = 0.0  # messages a second, lately
        self._usually_open = 0.0

    def is_busy(self, now: float) -> bool:
        return now < self._busy_until

    def is_at_rest(self, now: float) -> bool:
        return self._may_rest and now > self._sends_seen_at + _RECENT

    # A search finds new queues, and promotes scheduled messages.

    def is_search_due(self, now: float) -> bool:
        return now >= self._search_at

    def searched(self, now: float, queues: int, next_due_in: float | None) -> None:
        pause = queues * _PAUSE_FOR_EACH
        self._earliest_search_at = now + _SEARCH_GAP_AFTER_SENDS + pause
        self._search_at = now + (_GAP_AT_REST if self.is_at_rest(now) else _SEARCH_GAP) + pause
        if next_due_in is not None:
            self._search_at = min(self._search_at, now + next_due_in)

    def begin_closing(self, now: float, queues: int) -> bool:
        """Whether this search should also close the idle queues."""
        is_due = now >= self._closed_at + (_CLOSE_GAP_AMONG_MANY if queues > _MANY_QUEUES else _CLOSE_GAP)
        if is_due:
            self._closed_at = now
        return is_due

    # A claim asks for lanes.

    def is_claim_due(self, now: float) -> bool:
        return now >= self._claim_at

    def claimed(self, now: float, unbalanced: int) -> None:
        self._claim_at = now + _CLAIM_GAP + unbalanced * _PAUSE_FOR_EACH if unbalanced else now

    # A review reads due retries, and asks about holds.

    def is_review_due(self, now: float) -> bool:
        return now >= self._review_at

    def review_now(self, now: float) -> None:
        self._review_at = now

    def reviewed(self, now: float, queues: int, holds: int) -> None:
        if holds:
            gap = _REVIEW_GAP_WITH_HOLDS
        elif self.is_at_rest(now):
            gap = _GAP_AT_REST
        else:
            gap = _REVIEW_GAP_AFTER_SENDS if now < self._sends_seen_at + _RECENT else _REVIEW_GAP
        self._review_at = now + gap + (queues + holds) * _PAUSE_FOR_EACH

    # A scan reads on from the cursors, and a sweep sets them back to zero.

    def begin_sweep(self, now: float) -> bool:
        is_due = self._sweeping_since is None and now >= self._sweep_at
        if is_due:
            self._sweeping_since = now
        return is_due

    def caught_up(self, now: float) -> None:
        if self._sweeping_since is not None:
            gap = (now - self._sweeping_since) * _SWEEP_GAP_FOR_EACH_SECOND
            self._sweep_at = now + min(max(gap, _SHORTEST_SWEEP_GAP), _LONGEST_SWEEP_GAP)
            self._sweeping_since = None

    def scanned(self, now: float, messages: int, saw_sends: bool) -> None:
        self._rate = (_RATE_MEMORY * self._rate + messages) / (_RATE_MEMORY + now - self._scanned_at)
        self._scanned_at = now
        if self._rate > _BUSY_FROM:
            self._busy_until = now + _RECENT
        if saw_sends or (messages and self._may_rest):  # perhaps to a new queue, or scheduled for soon
            if self.is_at_rest(now):
                self._review_at = min(self._review_at, now + _REVIEW_GAP_AFTER_SENDS)
            self._sends_seen_at = now
            self._search_at = min(self._search_at, self._earliest_search_at)

    def gather_until(self, open_transactions: int) -> float:
        self._usually_open += (open_transactions - self._usually_open) * _OPEN_FOLLOWS_BY
        gather = self._rate * (1 + min(open_transactions, self._usually_open)) * _GATHER_FOR_EACH_MESSAGE_A_SECOND
        return self._scanned_at + min(gather, _LONGEST_GATHER)

    def wait(self, now: float, queues: int, is_claiming: bool, is_wanted_soon: bool) -> Wait:
        """How long a scan that has caught up waits for a commit."""
        quiet = now - self._sends_seen_at
        if is_wanted_soon:
            return Wait(quiet, _SHORTEST_WAIT)
        next_look = min(self._search_at, self._review_at, self._claim_at if is_claiming else self._search_at)
        limit = _LONGEST_WAIT_AT_REST if self.is_at_rest(now) else _LONGEST_WAIT
        longest = min(max(quiet / 4, _SHORT_WAIT), limit) + queues * _PAUSE_FOR_EACH
        return Wait(quiet, max(0, min(next_look - now, longest)))
