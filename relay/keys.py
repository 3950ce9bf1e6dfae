"""Keys that are bytes, and the texts that stand for them. sql/functions/09_keys.sql has the database's side."""

import re
from hashlib import sha256

_HEX_FORM = re.compile(r"bytes:((?:[0-9a-fA-F]{2})+)")
_ESCAPE = re.compile(r"\\x[0-9a-f]{2}")
_LONGEST_IN_HEX = 512  # bytes; relay.is_newer() limits the length of a key


def from_hex_form(text: str) -> bytes | None:
    """The bytes that a text such as bytes:00ff stands for. None for any other text."""
    return bytes.fromhex(form[1]) if (form := _HEX_FORM.fullmatch(text)) else None


def escaped(raw: bytes) -> str:
    """Any bytes as text that PostgreSQL can store."""
    return raw.decode(errors="backslashreplace").replace("\0", "\\x00")


def version_keys(key: bytes) -> tuple[str, str | None]:
    """What an inbox keeps the key's version under, and what release 0.1.0 did, if that was another text.

    The escaped text will not do where it has an escape, since a text key can hold those very characters.
    """
    text = escaped(key)
    is_hex_form = from_hex_form(text) is not None
    if not (is_hex_form or _ESCAPE.search(text)):
        return text, None
    digits = key.hex() if len(key) <= _LONGEST_IN_HEX else sha256(key).hexdigest()
    return f"bytes:{digits}", None if is_hex_form else text
