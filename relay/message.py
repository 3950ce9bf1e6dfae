"""Messages as the application and the receivers hold them."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, Self
from uuid import UUID

from relay.errors import MessageError

_decode = json.JSONDecoder(parse_float=Decimal).decode

Key = str | int | UUID | bytes
BYTES = (bytes, bytearray, memoryview)


class _NoPayload:
    def __repr__(self) -> str:
        return "NO_PAYLOAD"


NO_PAYLOAD: Any = _NoPayload()  # None is a payload: JSON null


def stored_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    """As the outbox has them, where a binary value is {"base64": "..."}."""
    return {
        name: {"base64": b64encode(value).decode()} if isinstance(value, BYTES) else value
        for name, value in headers.items()
    }


def _read_headers(stored: str) -> dict[str, Any]:
    return {
        name: b64decode(value["base64"]) if isinstance(value, dict) else value
        for name, value in json.loads(stored).items()
    }


@dataclass(slots=True)
class Outgoing:
    """One message for `send_many`, with the arguments of `send`."""

    queue: str
    payload: Any = NO_PAYLOAD
    key: Key | None = None
    headers: dict[str, Any] | None = None
    deliver_at: datetime | None = None
    delay: timedelta | float | None = None
    id: UUID | str | None = None
    tombstone: bool = False


@dataclass
class Message:
    """What a handler is given. `queue` is the topic for a message that came from Kafka."""

    id: str | None
    queue: str
    key: str | None = field(repr=False)
    value: bytes | None = field(repr=False)
    headers: dict[str, Any] = field(repr=False)
    attempts: int

    @classmethod
    def from_row(cls, *columns: Any, key_bytes: bytes | None = None) -> Self:
        """From the columns of a query, in the order of the fields. Some drivers give bytes as a memoryview."""
        id, queue, key, value, headers, *rest = columns
        value = None if value is None else bytes(value)
        message = cls(id, queue, key, value, _read_headers(headers) if headers else {}, *rest)
        if key_bytes is not None:
            message.key_bytes = bytes(key_bytes)
        return message

    def fresh(self) -> Self:
        """A copy for one call of a handler, which may change it and then be called again."""
        copy = object.__new__(type(self))
        copy.__dict__ = self.__dict__ | {"headers": dict(self.headers)}
        copy.__dict__.pop("payload", None)
        return copy

    @cached_property
    def key_bytes(self) -> bytes | None:
        """The key as Kafka has it, whether it was sent as text or as bytes."""
        return None if self.key is None else self.key.encode()

    @property
    def tombstone(self) -> bool:
        return self.value is None

    @cached_property
    def payload(self) -> Any:
        """The value read as JSON, with fractions as Decimal so that money keeps its digits. None for a tombstone."""
        try:
            return None if self.value is None else _decode(self.value.decode("utf-8-sig"))
        except ValueError:
            raise MessageError("the payload is not JSON; read its bytes from message.value") from None
