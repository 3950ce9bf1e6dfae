"""Follows the log's transactions, numbers their changes and gathers them into batches. No I/O.

The numbers depend only on the log, so reading it again from a position gives each change the number that it had.
"""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from relay.capture import pgoutput
from relay.capture.pgoutput import (
    BEGIN,
    COMMIT,
    DELETE,
    INSERT,
    KEEPALIVE,
    KIND,
    RELATION,
    TABLE,
    TRUNCATE,
    UPDATE,
    MalformedError,
    Relation,
    Transaction,
)
from relay.store.streaming import Position

NUMBERS_FOR_A_ROW = 2  # the lower is for the old key's delete, if the key has changed
_OWN_SCHEMA, _NOTES = "relay", "log_notes"
_NOTE_WIDTH = 3

Logged = tuple[int, Transaction, bytes]  # a row's higher number, its transaction and its message


class Note(NamedTuple):
    """Rows of a backfill, each a line: the key, a tab, and the payload or else the problem, all as JSON."""

    capture: int
    first_number: int
    transaction: Transaction
    lines: list[bytes]


class Batch(NamedTuple):
    rows: dict[Relation, list[Logged]]
    notes: list[Note]
    truncated: list[tuple[int, Transaction]]
    position: Position  # once it is handled


class Look(NamedTuple):
    """What follows may be read only with the catalog as it is after this transaction."""

    xid: int
    have_captures_changed: bool


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (IndexError, KeyError, ValueError, struct.error) as error:
        raise MalformedError(f"the log has a message that cannot be read ({type(error).__name__})") from None


class Decoder:
    def __init__(self, position: Position) -> None:
        self._lsn, self._counted, self._handled = position
        self._number = position.counted
        self._transaction: Transaction | None = None
        self._relations: dict[bytes, Relation] = {}
        self._rows: dict[bytes, list[Logged]] = {}  # has an entry for each table but the relay's own
        self._notes: list[Note] = []
        self._truncated: list[tuple[int, Transaction]] = []
        self.types: set[int] = set()  # of every column that it has met

    def decode(self, messages: Iterable[bytes]) -> list[Batch | Look]:
        events: list[Batch | Look] = []
        rows = self._rows
        with reading():
            for message in messages:
                if message[0] == KEEPALIVE:
                    if self._transaction is None:
                        self._lsn = max(self._lsn, pgoutput.keepalive_lsn(message))
                    continue
                kind, transaction = message[KIND], self._transaction
                if kind == BEGIN:
                    self._transaction = pgoutput.transaction(message)
                elif transaction is None:
                    raise MalformedError("the log has a message outside any transaction")
                elif kind == COMMIT:
                    self._lsn, self._counted, self._transaction = pgoutput.end_lsn(message), self._number, None
                elif kind in (INSERT, UPDATE, DELETE) and (table := message[TABLE]) in rows:
                    self._number = number = self._number + NUMBERS_FOR_A_ROW
                    if number > self._handled:
                        rows[table].append((number, transaction, message))
                else:
                    events += self._decode_other(message, transaction)
        return [*events, self._take_batch()]

    def _decode_other(self, message: bytes, transaction: Transaction) -> Iterator[Batch | Look]:
        kind, table = message[KIND], message[TABLE]
        if kind == RELATION:
            yield self._take_batch()
            relation = self._relations[table] = pgoutput.relation(message)
            if relation.schema != _OWN_SCHEMA:
                self._rows[table] = []
                self.types.update(column.type for column in relation.columns)
                yield Look(transaction.xid, have_captures_changed=False)
        elif kind == TRUNCATE:
            self._truncated += [(oid, transaction) for oid in pgoutput.truncated(message)]
        elif kind in (INSERT, UPDATE, DELETE):  # of one of the relay's own tables
            is_note = self._relations[table].name == _NOTES
            if is_note and kind != INSERT:
                return
            _, capture, text = (pgoutput.images(message, _NOTE_WIDTH)[1] or []) if is_note else (None, None, None)
            if capture and text:
                self._add_note(Note(int(capture), self._number + 1, transaction, text.split(b"\n")))
            else:
                yield from (self._take_batch(), Look(transaction.xid, have_captures_changed=True))

    def _add_note(self, note: Note) -> None:
        self._number += len(note.lines)
        if self._number > self._handled:  # a position never falls within a note
            self._notes.append(note)

    def _take_batch(self) -> Batch:
        rows = {self._relations[table]: logged for table, logged in self._rows.items() if logged}
        self._rows.update((table, []) for table, logged in list(self._rows.items()) if logged)
        self._handled = max(self._handled, self._number)
        batch = Batch(rows, self._notes, self._truncated, Position(self._lsn, self._counted, self._handled))
        self._notes, self._truncated = [], []
        return batch
