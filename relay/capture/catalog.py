"""What a reader knows of the captures and their tables, and the changes that a batch has for each queue. No I/O."""

from collections.abc import Iterator
from operator import itemgetter

from relay.capture.changes import NUMBER, Change, Shape, UnclearError, of_backfill
from relay.capture.decoder import Batch, reading
from relay.capture.layout import Layout
from relay.capture.pgoutput import Relation
from relay.store.streaming import Capture, Captures

_TRUNCATED = "the table was truncated, which sent no deletes"
_UNCLEAR = "its columns were dropped or renamed so that some changes could not be read for certain, and were not sent"


class Catalog:
    def __init__(self) -> None:
        self._known = Captures(0, [], {})
        self._shapes: dict[tuple[int, Relation], Shape] = {}
        self._newer_layouts: dict[int, tuple[int, Layout]] = {}  # each with a position by which it was in force
        self.gaps: dict[int, str] = {}  # by capture, until the caller has recorded them

    @property
    def captures(self) -> list[Capture]:
        return self._known.captures

    def follow(self, known: Captures) -> None:
        if (known.captures, known.types) != (self._known.captures, self._known.types):
            self._shapes.clear()
        self._known = known
        self._newer_layouts = {
            each.number: self._newer_layouts.get(each.number, (known.lsn, each.layout_now))
            for each in known.captures
            if each.layout_now != each.layout
        }

    def take_passed_layouts(self, lsn: int) -> dict[int, Layout]:
        """No row from this position on is older than these."""
        passed = {number: layout for number, (since, layout) in self._newer_layouts.items() if since <= lsn}
        self._newer_layouts = {number: each for number, each in self._newer_layouts.items() if number not in passed}
        return passed

    def changes(self, batch: Batch) -> dict[str, list[Change]]:
        by_queue: dict[str, list[Change]] = {}
        for capture in self.captures:
            with reading():
                found = list(self._changes_of(capture, batch))
            for changes in found:
                if earlier := by_queue.get(capture.queue):
                    changes = sorted(earlier + changes, key=itemgetter(NUMBER))
                by_queue[capture.queue] = changes
        return by_queue

    def _changes_of(self, capture: Capture, batch: Batch) -> Iterator[list[Change]]:
        if any(table == capture.table and each.commit_lsn >= capture.since for table, each in batch.truncated):
            self.gaps[capture.number] = _TRUNCATED
        yield from (of_backfill(capture, note) for note in batch.notes if note.capture == capture.number)
        for relation, logged in batch.rows.items():
            if relation.oid != capture.table or logged[-1][1].commit_lsn < capture.since:
                continue
            if logged[0][1].commit_lsn < capture.since:
                logged = [row for row in logged if row[1].commit_lsn >= capture.since]
            try:
                yield self._shape(capture, relation).changes(logged)
            except UnclearError:
                self.gaps[capture.number] = _UNCLEAR

    def _shape(self, capture: Capture, relation: Relation) -> Shape:
        if (shape := self._shapes.get((capture.number, relation))) is None:
            shape = self._shapes[capture.number, relation] = Shape(capture, relation, self._known.types)
        return shape
