"""Remembers how far back a late commit can reach. No I/O.

Messages are numbered at insert and appear at commit, so one can appear behind a cursor. But a transaction
has its id before it takes a number. If the sequence stood at S when the next id was X, every transaction
from X on holds only numbers above S: S is its floor. When it ends, the scan looks again from there.
"""

from bisect import bisect_right


class Floors:
    def __init__(self) -> None:
        self.snapshot = "1:1:"  # of the last fetch. In this one, nothing is visible.
        self.last_seq = 0
        self.open: dict[int, int] = {}  # the floor of each transaction that the snapshot lists as open
        self.beyond = 0  # the floor of those too young for it to list
        self._marks = [(0, 0)]  # (X, S), rising

    def follows(self, last_seq: int, next_xid: int) -> bool:
        """False if the database has gone back in time, which makes every floor and cursor meaningless."""
        return last_seq >= self.last_seq and next_xid >= self._marks[-1][0]

    def advance(self, snapshot: str, last_seq: int, next_xid: int) -> None:
        _, xmax, listed = snapshot.split(":")
        if self._marks[-1][0] == next_xid:
            self._marks.pop()
        self._marks.append((next_xid, last_seq))
        xids = [int(xid) for xid in listed.split(",") if xid]
        self.open = {xid: self.open[xid] if xid in self.open else self._marks[self._mark(xid)][1] for xid in xids}
        del self._marks[: self._mark(int(xmax))]
        self.snapshot, self.last_seq, self.beyond = snapshot, last_seq, self._marks[0][1]

    def _mark(self, xid: int) -> int:
        return bisect_right(self._marks, xid, key=lambda mark: mark[0]) - 1
