"""The messages of PostgreSQL's replication protocol, as its pgoutput plugin writes them in version 1. No I/O.

A row's message stays as it came until a capture asks for its values, so nothing is spent on one that none takes.
"""

import struct
from typing import Final, NamedTuple

from relay.errors import RelayError

KEEPALIVE, BEGIN, COMMIT, RELATION, INSERT, UPDATE, DELETE, TRUNCATE = b"kBCRIUDT"
KIND: Final = 25  # the place of a message's kind, behind its frame
TABLE: Final = slice(26, 30)  # of a row's message, or a relation's

_IMAGE: Final = 30  # where a row's first image begins
_TEXT, _NULL, _UNCHANGED, _NEW, _WHOLE_OLD = b"tnuNO"
_SECONDS_BEFORE_2000 = 946_684_800
_int32 = struct.Struct("!I").unpack_from
_int64 = struct.Struct("!Q").unpack_from
_begin = struct.Struct("!QqI").unpack_from

Values = list[bytes | None]  # as text, with None for null
# Stands for a large value that an update has not changed, and so leaves out. No text holds this byte.
UNCHANGED: Final = b"\0"


class MalformedError(RelayError):
    """A message of the log cannot be read."""


class Transaction(NamedTuple):
    commit_lsn: int
    committed_at: float
    xid: int


class Column(NamedTuple):
    name: str
    type: int


class Relation(NamedTuple):
    """A table as it was at one place in the log."""

    oid: int
    schema: str
    name: str
    columns: tuple[Column, ...]


def keepalive_lsn(message: bytes) -> int:
    """Everything that was committed before it has been sent."""
    return int(_int64(message, 1)[0])


def transaction(message: bytes) -> Transaction:
    commit_lsn, microseconds, xid = _begin(message, KIND + 1)
    return Transaction(commit_lsn, _SECONDS_BEFORE_2000 + microseconds / 1e6, xid)


def end_lsn(commit: bytes) -> int:
    return int(_int64(commit, KIND + 10)[0])


def relation(message: bytes) -> Relation:
    schema, name, rest = message[TABLE.stop :].split(b"\0", 2)
    columns, at = [], 3  # behind the replica identity and the count
    for _ in range(int.from_bytes(rest[1:3])):
        end = rest.index(0, at + 1)  # a flag comes first
        columns.append(Column(rest[at + 1 : end].decode(), _int32(rest, end + 1)[0]))
        at = end + 9  # behind the type and its modifier
    return Relation(int.from_bytes(message[TABLE]), schema.decode(), name.decode(), tuple(columns))


def truncated(message: bytes) -> list[int]:
    [count] = _int32(message, KIND + 1)
    return [_int32(message, KIND + 6 + 4 * n)[0] for n in range(count)]


def images(message: bytes, width: int) -> tuple[Values | None, Values | None]:
    """The row before and after. Without REPLICA IDENTITY FULL, the one before has at most the key."""
    values, end = _values(message, _IMAGE, width)
    if message[_IMAGE] == _NEW:
        return None, values
    if message[KIND] == DELETE:
        return values, None
    after, _ = _values(message, end, width)
    if UNCHANGED in after:  # such a value is never null, so a null here was not logged either
        after = [old or new if new is UNCHANGED else new for old, new in zip(values, after, strict=True)]
    return values, after


def has_whole_old_row(message: bytes) -> bool:
    return message[_IMAGE] == _WHOLE_OLD


def _values(message: bytes, at: int, width: int) -> tuple[Values, int]:
    values: Values = []
    at += 3  # behind the image's kind and its count
    for _ in range(width):
        form = message[at]
        if form == _TEXT:
            start = at + 5
            at = start + _int32(message, at + 1)[0]
            values.append(message[start:at])
        elif form in (_NULL, _UNCHANGED):
            at += 1
            values.append(None if form == _NULL else UNCHANGED)
        else:
            raise MalformedError(f"the log has a value of the unknown form {form}")
    if at > len(message):
        raise MalformedError("the log has a row that is cut short")
    return values, at
