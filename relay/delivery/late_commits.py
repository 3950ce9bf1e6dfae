"""Remembers how far back a late commit can reach. No I/O.

Messages are numbered at insert and appear at commit, so one can appear behind a cursor. But a transaction
has its id before it takes a number. If the sequence stood at S when the next id was X, every transaction
from X on holds only numbers above S: S is its bound. When it ends, the scan looks again from there.
"""

from bisect import bisect_right
from typing import NamedTuple

from relay.store.reading import Horizon, Snapshot


class _Mark(NamedTuple):
    next_xid: int  # X
    last_seq: int  # S


class LateCommits:
    def __init__(self) -> None:
        self.horizon = Horizon(snapshot="1:1:", open={}, young_bound=0)  # in this snapshot, nothing is visible
        self._marks = [_Mark(0, 0)]  # rising

    @property
    def last_seq(self) -> int:
        return self._marks[-1].last_seq

    def follows(self, snapshot: Snapshot) -> bool:
        """False if the database has gone back in time, which makes every bound and cursor meaningless."""
        return snapshot.last_seq >= self.last_seq and snapshot.next_xid >= self._marks[-1].next_xid

    def advance(self, snapshot: Snapshot) -> None:
        _, xmax, listed = snapshot.text.split(":")
        if self._marks[-1].next_xid == snapshot.next_xid:
            self._marks.pop()
        self._marks.append(_Mark(snapshot.next_xid, snapshot.last_seq))
        known = self.horizon.open
        xids = [int(xid) for xid in listed.split(",") if xid]
        still_open = {xid: known[xid] if xid in known else self._marks[self._mark(xid)].last_seq for xid in xids}
        del self._marks[: self._mark(int(xmax))]
        self.horizon = Horizon(snapshot.text, still_open, young_bound=self._marks[0].last_seq)

    def _mark(self, xid: int) -> int:
        """The place of the last mark that was made before this transaction had its id."""
        return bisect_right(self._marks, xid, key=lambda mark: mark.next_xid) - 1
