"""A Kafka record as a handler gets it, and as it is kept in a pull queue. No I/O."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import methodcaller

from confluent_kafka import Message as Record

from relay.errors import MessageError
from relay.keys import escaped
from relay.message import Message, stored_headers
from relay.store.queries import as_json

_ORIGIN = "relay-origin"  # the header in which a message in a pull queue keeps the rest of its record
_UNREADABLE = "relay-unreadable"  # stands for all the headers of a record whose own cannot be read
# For a name that is not UTF-8, confluent-kafka sets an error and still returns a broken list. Called like this, Python
# always raises. After a plain call it stops checking once the code is warm, and that list crashes the process.
_headers_of = methodcaller("headers")


@dataclass
class InboxMessage(Message):
    partition: int
    offset: int
    timestamp: int  # in milliseconds since the epoch
    key_bytes: bytes | None = field(repr=False)
    _leader_epoch: int | None = field(default=None, repr=False)
    _bytes: int = field(default=0, repr=False)
    _binary_headers: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # those that `headers` has escaped

    @property
    def header_bytes(self) -> dict[str, bytes | None]:
        """The headers' values as Kafka has them."""
        texts = {name: None if value is None else str(value).encode() for name, value in self.headers.items()}
        return {**texts, **self._binary_headers}


def read(record: Record) -> InboxMessage:
    """Call it once for a record: asked again for headers that it could not read, confluent-kafka crashes."""
    try:
        headers, binary = _split(dict(_headers_of(record) or ()))
    except SystemError, UnicodeDecodeError:
        headers, binary = {_UNREADABLE: "the name of one of the record's headers is not UTF-8"}, {}
    key, value = record.key(), record.value()
    place = record.partition() or 0, record.offset() or 0, record.timestamp()[1]
    size = sum(len(part or "") for part in (key, value, *headers, *headers.values()))
    topic, epoch = str(record.topic()), record.leader_epoch()
    return InboxMessage(headers.get("id"), topic, _text(key), value, headers, 1, *place, key, epoch, size, binary)


def require_readable(message: Message) -> None:
    if why := message.headers.get(_UNREADABLE):
        raise MessageError(why)


def place_of(message: InboxMessage) -> str:
    """With the time, since a topic that is made again has the same offsets."""
    return f"{message.partition}@{message.offset}@{message.timestamp}"


def headers_to_keep(message: InboxMessage, scope: str) -> str:
    key = None if message.key_bytes is None else message.key_bytes.hex()
    origin = [scope, message.queue, message.partition, message.offset, message.timestamp, key, message.tombstone]
    return as_json(stored_headers({**message.headers, **message._binary_headers, _ORIGIN: json.dumps(origin)}))


def restore(scope: str, kept: Message) -> InboxMessage:
    """A message of a pull queue, as it came from Kafka."""
    headers, binary = _split(kept.headers)
    origin = json.loads(headers.pop(_ORIGIN, None) or "[null]")
    if origin[0] != scope:
        raise MessageError(f"the message is not from {scope}: give each handler a retry queue of its own")
    _, topic, partition, offset, timestamp, key, is_null = origin
    value, key_bytes = None if is_null else kept.value, None if key is None else bytes.fromhex(key)
    place = (partition, offset, timestamp, key_bytes)
    return InboxMessage(
        headers.get("id"), topic, _text(key_bytes), value, headers, kept.attempts, *place, _binary_headers=binary
    )


def _split(raw: Mapping[str, str | bytes | None]) -> tuple[dict[str, str | None], dict[str, bytes]]:
    """All the headers as text, and the bytes of those that may have been escaped for it."""
    texts = {name: _text(value) for name, value in raw.items()}
    return texts, {
        name: value for name, value in raw.items() if isinstance(value, bytes) and "\\x" in (texts[name] or "")
    }


def _text(raw: str | bytes | None) -> str | None:
    return escaped(raw) if isinstance(raw, bytes) else raw
