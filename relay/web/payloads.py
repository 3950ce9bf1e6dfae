"""Lays out the beginning of a payload."""

import re
from itertools import islice
from typing import NamedTuple

from markupsafe import Markup, escape

from relay.telemetry.logs import printable

MOST_BYTES = 64 * 1024
_MOST_TOKENS = 6000
_DEEPEST = 20
_MOST_HEX_BYTES = 4096
_BYTES_A_LINE = 16
# It is never parsed, so numbers keep their digits, repeated names stay, and a part reads as well as the whole.
_TOKEN = re.compile(
    r'(?P<name>"(?:[^"\\]|\\.)*+")\s*:|(?P<string>"(?:[^"\\]|\\.)*+"?)|(?P<empty>\{\s*\}|\[\s*\])'
    r'|(?P<open>[{\[])|(?P<close>[}\]])|(?P<comma>,)|(?P<literal>[^\s"{}\[\],]+)'
)


class Shown(NamedTuple):
    html: Markup
    is_cut: bool


def as_json(beginning: bytes, size: int) -> Shown:
    tokens = _TOKEN.finditer(beginning.decode(errors="ignore"))  # its last character may be cut in two
    parts, depth = [], 0
    for token in islice(tokens, _MOST_TOKENS):
        kind = str(token.lastgroup)
        text = token[kind]
        depth += {"open": 1, "close": -1}.get(kind, 0)
        new_line = "\n" + "  " * min(depth, _DEEPEST)
        if kind in ("open", "comma"):
            parts.append(text + new_line)
        elif kind == "close":
            parts.append(new_line + text)
        elif kind == "empty":
            parts.append(text[0] + text[-1])
        else:
            parts.append(f'<span class="{kind}">{escape(printable(text))}</span>{": " if kind == "name" else ""}')
    return Shown(Markup("".join(parts)), size > len(beginning) or any(tokens))


def as_hex(beginning: bytes, size: int) -> Shown:
    lines = []
    for offset in range(0, min(len(beginning), _MOST_HEX_BYTES), _BYTES_A_LINE):
        data = beginning[offset : offset + _BYTES_A_LINE]
        text = "".join(chr(byte) if chr(byte).isascii() and chr(byte).isprintable() else "." for byte in data)
        line = Markup('<span class="name">{:04x}</span>  {}  <span class="string">{}</span>')
        lines.append(line.format(offset, data.hex(" ").ljust(3 * _BYTES_A_LINE - 1), text))
    return Shown(Markup("\n").join(lines), size > _MOST_HEX_BYTES)
