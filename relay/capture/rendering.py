"""Writes values of the log as JSON, byte for byte as PostgreSQL's to_jsonb() would. No I/O.

A renderer takes a whole column at a time. No text holds a zero byte, so a column can be joined by that byte, changed
in one call and split again.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from relay.capture import literals

Renderer = Callable[[Sequence[bytes]], Sequence[bytes]]

NULL = b"null"
_JOINT = b"\0"
_COMMON_ESCAPES = ((b"\\", b"\\\\"), (b'"', b'\\"'), (b"\n", b"\\n"), (b"\r", b"\\r"), (b"\t", b"\\t"))
_CONTROL = bytes(range(1, 32))
_NOT_ESCAPED = bytes(set(range(256)) - {*_CONTROL, *b'\\"'})
_escape_control = partial(
    re.compile(b"[%b]" % _CONTROL).sub, lambda found: json.dumps(found[0].decode())[1:-1].encode()
)
_NOT_FINITE = (b"NaN", b"Infinity", b"-Infinity")
_MOST_DIGITS_BEFORE, _MOST_DIGITS_AFTER = 131_072, 16_383  # the point, in a numeric


def renderer(type: Mapping[str, Any]) -> Renderer:
    """For a type as relay.describe_type() gives it. It raises ValueError for a value that has no JSON form."""
    if type["kind"] == "array":
        return partial(_each, partial(_array, renderer(type["of"]), type["delimiter"].encode()))
    if type["kind"] == "record":
        return partial(_each, partial(_record, [(name.encode(), renderer(of)) for name, of in type["fields"]]))
    return _RENDERERS.get(type["kind"], strings)


def with_nulls(render: Renderer, column: Sequence[bytes | None]) -> Sequence[bytes]:
    if None not in column:
        return render(column) if column else ()  # type: ignore[arg-type]
    rendered = iter(with_nulls(render, [value for value in column if value is not None]))
    return [NULL if value is None else next(rendered) for value in column]


def in_key_order(names: Iterable[bytes]) -> list[bytes]:
    return sorted(names, key=lambda name: (len(name), name))


def strings(column: Sequence[bytes]) -> Sequence[bytes]:
    text = _JOINT.join(column)
    if special := text.translate(None, _NOT_ESCAPED):
        for character, escape in _COMMON_ESCAPES:
            if character in special:
                text = text.replace(character, escape)
        if special.translate(None, b'\\"\n\r\t'):
            text = _escape_control(text)
    return _quoted(text)


def _quoted(joined: bytes) -> list[bytes]:
    return (b'"%b"' % joined.replace(_JOINT, b'"\0"')).split(_JOINT)


def _as_is(column: Sequence[bytes]) -> Sequence[bytes]:
    return column


def _each(render: Callable[[bytes], bytes], column: Sequence[bytes]) -> Sequence[bytes]:
    return list(map(render, column))


def _booleans(column: Sequence[bytes]) -> Sequence[bytes]:
    return [b"true" if value == b"t" else b"false" for value in column]


def _numbers(column: Sequence[bytes]) -> Sequence[bytes]:
    is_plain = not b"".join(column).translate(None, b"0123456789.-") and b"-0" not in column
    return (
        column if is_plain else [b'"%b"' % text if text in _NOT_FINITE else _number(text.decode()) for text in column]
    )


def _number(text: str) -> bytes:
    """A numeric has no exponent and no negative zero."""
    try:
        number = Decimal(text)
        is_held = number.adjusted() < _MOST_DIGITS_BEFORE and int(number.as_tuple().exponent) >= -_MOST_DIGITS_AFTER
    except ArithmeticError:
        is_held = False
    if not is_held:
        raise ValueError("a number overflows numeric")
    return format(number or number.copy_abs(), "f").encode()


def _timestamps(column: Sequence[bytes]) -> Sequence[bytes]:
    return _quoted(_JOINT.join(column).replace(b" ", b"T").replace(b"TBC", b" BC").replace(b"+00", b"+00:00"))


_parse = json.JSONDecoder(parse_int=_number, parse_float=_number).decode


def _json(text: bytes) -> bytes:
    try:
        return _normal(_parse(text.decode()))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except UnicodeError:
        raise ValueError("it has half of a surrogate pair") from None


def _normal(value: object) -> bytes:
    """As jsonb has it: the last of each key, and the keys in its order."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return strings([_text(value)])[0]
    if isinstance(value, list):
        return b"[%b]" % b", ".join(map(_normal, value))
    if isinstance(value, dict):
        return _object({_text(name): _normal(member) for name, member in value.items()})
    return json.dumps(value).encode()


def _text(string: str) -> bytes:
    if "\0" in string:
        raise ValueError("\\u0000 cannot be converted to text")
    return string.encode()


def _object(members: Mapping[bytes, bytes]) -> bytes:
    names = in_key_order(members)
    pairs = zip(with_nulls(strings, names), map(members.__getitem__, names), strict=True)
    return b"{%b}" % b", ".join(map(b": ".join, pairs))


def _array(render: Renderer, delimiter: bytes, text: bytes) -> bytes:
    def level(items: list[Any]) -> bytes:
        is_nested = bool(items) and isinstance(items[0], list)
        return b"[%b]" % b", ".join(map(level, items) if is_nested else with_nulls(render, items))

    return level(literals.array(text, delimiter))


def _record(fields: Sequence[tuple[bytes, Renderer]], text: bytes) -> bytes:
    values = literals.record(text) if fields else []
    if len(values) != len(fields):
        raise ValueError("its composite type has been altered since it was written")
    return _object({name: with_nulls(render, [value])[0] for (name, render), value in zip(fields, values, strict=True)})


def _hstore(text: bytes) -> bytes:
    return _object({name: with_nulls(strings, [value])[0] for name, value in literals.hstore(text).items()})


_RENDERERS: dict[str, Renderer] = {
    **dict.fromkeys(("int2", "int4", "int8", "jsonb"), _as_is),
    **dict.fromkeys(("float4", "float8", "numeric"), _numbers),
    **dict.fromkeys(("timestamp", "timestamptz"), _timestamps),
    "bool": _booleans,
    "json": partial(_each, _json),
    "hstore": partial(_each, _hstore),
    "int2vector": partial(_each, lambda text: b"[%b]" % b", ".join(text.split())),
    "oidvector": partial(_each, lambda text: b"[%b]" % b", ".join(with_nulls(strings, text.split()))),
}
