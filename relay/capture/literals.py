"""Takes apart the text that PostgreSQL prints for an array, a record or an hstore. No I/O."""

import re
from functools import cache

Nested = list["bytes | Nested | None"]

_QUOTED = rb'"((?:[^"\\]+|\\.)*+)"'
_FIELD = re.compile(rb'[(,](?:"((?:[^"\\]+|\\.|"")*+)"|([^,)]*))', re.DOTALL)
_PAIR = re.compile(_QUOTED + rb"=>(?:" + _QUOTED + rb"|NULL)", re.DOTALL)
_ESCAPED = re.compile(rb'[\\"](.)', re.DOTALL)


@cache
def _array_tokens(delimiter: bytes) -> re.Pattern[bytes]:
    return re.compile(rb"([{}])|" + _QUOTED + rb"|([^{}" + re.escape(delimiter) + rb"]+)", re.DOTALL)


def _unescape(text: bytes) -> bytes:
    return _ESCAPED.sub(rb"\1", text) if b"\\" in text or b'"' in text else text


def array(text: bytes, delimiter: bytes) -> Nested:
    """Bounds such as [0:1]= are left out, as to_jsonb() leaves them out."""
    open_lists: list[Nested] = [[]]
    for brace, quoted, bare in _array_tokens(delimiter).findall(text, text.index(b"{")):
        if brace == b"{":
            open_lists.append([])
        elif brace:
            closed = open_lists.pop()
            open_lists[-1].append(closed)
        else:
            open_lists[-1].append(None if bare == b"NULL" else bare or _unescape(quoted))
    [[whole]] = open_lists
    if not isinstance(whole, list):
        raise ValueError("not an array")
    return whole


def record(text: bytes) -> list[bytes | None]:
    return [field[2] or None if field[1] is None else _unescape(field[1]) for field in _FIELD.finditer(text)]


def hstore(text: bytes) -> dict[bytes, bytes | None]:
    return {_unescape(pair[1]): pair[2] and _unescape(pair[2]) for pair in _PAIR.finditer(text)}
