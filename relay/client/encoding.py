"""Turns a message's Python values into the columns of relay.outbox."""

import dataclasses
import sys
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import simplejson

from relay.errors import MessageError
from relay.message import BYTES, NO_PAYLOAD, Key, Outgoing, stored_headers
lazy from relay.telemetry import traces


def _plain(value: Any) -> object:
    if isinstance(value, UUID):
        return str(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        if not value.is_finite():
            raise ValueError(f"Decimal {value} is not a JSON number")
        return simplejson.RawJSON(str(value))
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"a {type(value).__name__} has no JSON form")


_encode = simplejson.JSONEncoder(
    ensure_ascii=False,
    allow_nan=False,
    separators=(",", ":"),
    use_decimal=False,
    namedtuple_as_object=False,
    encoding=None,  # type: ignore[arg-type]
    default=_plain,
).encode


def to_json(value: object, what: str) -> str:
    try:
        return _encode(value)
    except (TypeError, ValueError) as error:
        cause = "NaN and Infinity are not JSON numbers" if "Out of range float" in str(error) else error
        raise MessageError(f"the {what} cannot be sent as JSON: {cause}") from None


def plain_key(key: Key) -> str | bytes:
    if isinstance(key, str):
        return key
    if isinstance(key, BYTES):
        return bytes(key)
    if isinstance(key, bool) or not isinstance(key, int | UUID):
        raise MessageError(f"a key must be text, bytes, an integer or a UUID, not a {type(key).__name__}")
    return str(key)


def as_uuid(value: UUID | str) -> UUID:
    try:
        return value if isinstance(value, UUID) else UUID(str(value))
    except ValueError:
        raise MessageError("a message's id must be a UUID") from None


def columns(message: Outgoing, message_id: UUID) -> dict[str, Any]:
    """Only the columns that are given, as text, so that no driver's own JSON or time handling comes into play."""
    row: dict[str, Any] = {"id": message_id.hex, "queue": message.queue}
    payload, headers = message.payload, message.headers
    if message.key is not None:
        key = plain_key(message.key)
        row["key" if isinstance(key, str) else "key_bytes"] = key
    if message.tombstone:
        if payload is not NO_PAYLOAD and payload is not None:
            raise MessageError("a tombstone has no payload")
        row["tombstone"] = True
    elif payload is NO_PAYLOAD:
        raise MessageError("give a payload, or tombstone=True")
    elif isinstance(payload, BYTES):
        row["payload_bytes"] = bytes(payload)
    else:
        row["payload"] = to_json(payload, "payload")

    # An application that has not imported OpenTelemetry has no trace, and should not pay for loading it.
    if "opentelemetry.trace" in sys.modules and "traceparent" not in (headers or ()) and traces.is_active():
        headers = {**(headers or {}), **traces.creation_headers(message.queue, str(message_id))}
    if headers:
        row["headers"] = to_json(stored_headers(headers) if isinstance(headers, Mapping) else headers, "headers")

    if message.deliver_at is not None:
        if message.delay is not None:
            raise MessageError("give deliver_at or delay, not both")
        if not isinstance(message.deliver_at, datetime) or message.deliver_at.utcoffset() is None:
            raise MessageError("deliver_at is naive: give a datetime with a time zone, such as datetime.now(UTC)")
        row["deliver_at"] = message.deliver_at.isoformat()
    elif message.delay is not None:
        row["delay"] = message.delay.total_seconds() if isinstance(message.delay, timedelta) else float(message.delay)
    return row
