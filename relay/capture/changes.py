"""Makes one capture's messages from the log's rows, the same as its trigger would make. No I/O."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from operator import itemgetter
from typing import Any, Final

from relay.capture import pgoutput
from relay.capture.decoder import Logged, Note
from relay.capture.layout import find_places
from relay.capture.pgoutput import UNCHANGED, Relation, Transaction, Values
from relay.capture.rendering import NULL, Renderer, in_key_order, renderer, strings, with_nulls
from relay.store.streaming import Capture

# A plain tuple, because a reader makes over a hundred thousand of them a second.
Change = tuple[int, bytes, bytes | None, str, Transaction, "Stamp", str | None]
NUMBER: Final = 0
KEY: Final = 1
VALUE: Final = 2
TRANSACTION: Final = 4
STAMP: Final = 5
PROBLEM: Final = 6  # why it cannot be a message

# A number, a transaction, an op, the image that has the key, and the images before and after.
_Row = tuple[int, Transaction, str, Values, Values | None, Values | None]

_ENVELOPE = b'{"op": "%b", "after": %b, "before": %b}'
_NOT_IN_THE_LOG = "the log lacks a part of it, since the table's replica identity was not FULL"
_UNKNOWN_KEY = b"?"
_LOW_BITS = 2**32 - 1


class UnclearError(Exception):
    """The capture's columns cannot be found for certain."""


class Stamp:
    """Gives a capture's changes their versions and ids. An id is a UUID of version 8 that ends on the change's number.
    It begins with the commit's position, so a failover that loses commits does not give their ids to others."""

    def __init__(self, capture: Capture) -> None:
        tag = capture.tag.encode()
        self.capture = capture.number
        self.first_version = capture.first_version
        self.id_pattern = b"%%08x-%b-8%b-8%b-%%012x" % (tag[:4], tag[4:7], tag[-3:])

    def id(self, transaction: Transaction, number: int) -> bytes:
        return self.id_pattern % (transaction[0] & _LOW_BITS, number)


def of_backfill(capture: Capture, note: Note) -> list[Change]:
    stamp, lines = Stamp(capture), [line.partition(b"\t") for line in note.lines]
    keys = json.loads(b"[%b]" % b",".join(map(itemgetter(0), lines)))
    return [
        (
            number,
            key.encode(),
            rest,
            "backfill",
            note.transaction,
            stamp,
            None if rest[:1] == b"{" else json.loads(rest),
        )
        for number, key, (_, _, rest) in zip(range(note.first_number, 2**63), keys, lines, strict=False)
    ]


class Shape:
    """Where one capture's columns are in the rows of a relation, and how each is written."""

    def __init__(self, capture: Capture, relation: Relation, types: Mapping[int, Any]) -> None:
        names = [column.name for column in relation.columns]
        places = find_places(capture.attnums, names, capture.layout, capture.layout_now)
        keys, columns = capture.attnums[: -len(capture.names)], capture.attnums[-len(capture.names) :]
        if any(number not in places and (number in keys or number in capture.layout_now) for number in capture.attnums):
            raise UnclearError
        by_name = {name.encode(): places[n] for name, n in zip(capture.names, columns, strict=True) if n in places}
        ordered = in_key_order(by_name)
        members = (name.replace(b"%", b"%%") + b": %b" for name in with_nulls(strings, ordered))
        self._template = b"{%b}" % b", ".join(members)
        self._payload_places = [by_name[name] for name in ordered]
        self._key_places = [places[number] for number in keys]
        self._renderers: dict[int, Renderer] = {p: renderer(types[relation.columns[p].type]) for p in places.values()}
        self._width = len(names)
        self._has_envelope = capture.has_envelope
        self._has_full_identity = capture.has_full_identity
        self._stamp = Stamp(capture)

    def changes(self, logged: Iterable[Logged]) -> list[Change]:
        rows = self._rows(logged)
        try:
            return self._render(rows)
        except ValueError:
            return [change for row in rows for change in self._render_alone(row)]

    def _rows(self, logged: Iterable[Logged]) -> list[_Row]:
        """A change of key becomes a delete and an insert."""
        rows: list[_Row] = []
        images, width, key_of = pgoutput.images, self._width, itemgetter(*self._key_places)
        for number, transaction, message in logged:
            before, after = images(message, width)
            if self._has_envelope and message[pgoutput.KIND] != pgoutput.INSERT:
                before = self._whole(before or after, pgoutput.has_whole_old_row(message))
            if after is None:
                rows.append((number, transaction, "delete", before, before, None))  # type: ignore[arg-type]
            elif before is None:
                op = "insert" if message[pgoutput.KIND] == pgoutput.INSERT else "update"
                rows.append((number, transaction, op, after, None, after))
            elif key_of(before) == key_of(after):
                rows.append((number, transaction, "update", after, before, after))
            else:
                rows.append((number - 1, transaction, "delete", before, before, None))
                rows.append((number, transaction, "insert", after, None, after))
        return rows

    def _whole(self, before: Values | None, is_called_whole: bool) -> Values | None:
        """Marks what the log has left out of an old row. It calls a partition's bare key whole if the root is FULL."""
        if before is None or (is_called_whole and self._has_full_identity):
            return before
        if is_called_whole and sum(value is not None for value in before) > len(self._key_places):
            return before
        return [value if place in self._key_places else UNCHANGED for place, value in enumerate(before)]

    def _render(self, rows: Sequence[_Row]) -> list[Change]:
        numbers, transactions, ops, keyed, befores, afters = zip(*rows, strict=True)
        values = self._payloads(afters)
        if self._has_envelope:
            parts = zip(ops, values, self._payloads(befores), strict=True)
            values = [_ENVELOPE % (op.encode(), after or NULL, before or NULL) for op, after, before in parts]
        return list(zip(numbers, self._keys(keyed), values, ops, transactions, repeat(self._stamp), repeat(None)))

    def _render_alone(self, row: _Row) -> list[Change]:
        try:
            return self._render([row])
        except ValueError as error:
            number, transaction, op, keyed, *_ = row
            problem = str(error) if str(error) == _NOT_IN_THE_LOG else f"a value has no JSON form: {error}"
            key = _UNKNOWN_KEY
            with suppress(ValueError):
                [key] = self._keys([keyed])
            return [(number, key, None, op, transaction, self._stamp, problem)]

    def _columns(self, rows: Sequence[Values], places: Sequence[int]) -> list[Sequence[bytes]]:
        columns = [list(map(itemgetter(place), rows)) for place in places]
        if any(UNCHANGED in column for column in columns):
            raise ValueError(_NOT_IN_THE_LOG)
        return [with_nulls(self._renderers[place], column) for place, column in zip(places, columns, strict=True)]

    def _payloads(self, rows: Sequence[Values | None]) -> list[bytes | None]:
        present = [row for row in rows if row is not None]
        columns = self._columns(present, self._payload_places)
        payloads = map(self._template.__mod__, zip(*columns, strict=True) if columns else repeat((), len(present)))
        return (
            list(payloads) if len(present) == len(rows) else [None if row is None else next(payloads) for row in rows]
        )

    def _keys(self, rows: Sequence[Values]) -> Sequence[bytes]:
        """One column is the key by itself, without the quotes of a string. Several are a JSON array."""
        if any(None in map(itemgetter(place), rows) for place in self._key_places):
            raise ValueError(_NOT_IN_THE_LOG)
        columns = self._columns(rows, self._key_places)
        if len(columns) > 1:
            return [b"[%b]" % b", ".join(parts) for parts in zip(*columns, strict=True)]
        if b'"' not in b"".join(columns[0]):
            return columns[0]
        return [_unquoted(key) if key[:1] == b'"' else key for key in columns[0]]


def _unquoted(string: bytes) -> bytes:
    return str(json.loads(string)).encode() if b"\\" in string else string[1:-1]
