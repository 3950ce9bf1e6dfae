"""A Kafka record as a handler gets it, and as it is kept in a pull queue. No I/O."""

import json
from dataclasses import dataclass, field

from confluent_kafka import Message as Record

from relay.errors import MessageError
from relay.message import Message
from relay.store.queries import as_json

_ORIGIN = "relay-origin"  # the header in which a message in a pull queue keeps the rest of its record
_UNREADABLE = "relay-unreadable"  # stands for all the headers of a record whose own cannot be read


@dataclass
class InboxMessage(Message):
    partition: int
    offset: int
    timestamp: int  # in milliseconds since the epoch
    key_bytes: bytes | None = field(repr=False)
    _leader_epoch: int | None = field(default=None, repr=False)
    _bytes: int = field(default=0, repr=False)


def read(record: Record) -> InboxMessage:
    """Call it once for a record: asked again for headers that it could not read, confluent-kafka crashes."""
    try:
        headers = {name: _text(value) for name, value in dict(record.headers() or ()).items()}
    except (SystemError, UnicodeDecodeError):
        headers = {_UNREADABLE: "the name of one of the record's headers is not UTF-8"}
    key, value = record.key(), record.value()
    place = record.partition() or 0, record.offset() or 0, record.timestamp()[1]
    size = sum(len(part or "") for part in (key, value, *headers, *headers.values()))
    topic, epoch = str(record.topic()), record.leader_epoch()
    return InboxMessage(headers.get("id"), topic, _text(key), value, headers, 1, *place, key, epoch, size)


def require_readable(message: Message) -> None:
    if why := message.headers.get(_UNREADABLE):
        raise MessageError(why)


def place_of(message: InboxMessage) -> str:
    """With the time, since a topic that is made again has the same offsets."""
    return f"{message.partition}@{message.offset}@{message.timestamp}"


def headers_to_keep(message: InboxMessage, scope: str) -> str:
    key = None if message.key_bytes is None else message.key_bytes.hex()
    origin = [scope, message.queue, message.partition, message.offset, message.timestamp, key, message.tombstone]
    return as_json(message.headers | {_ORIGIN: json.dumps(origin)})


def restore(scope: str, kept: Message) -> InboxMessage:
    """A message of a pull queue, as it came from Kafka."""
    headers = dict(kept.headers)
    origin = json.loads(headers.pop(_ORIGIN, "[null]"))
    if origin[0] != scope:
        raise MessageError(f"the message is not from {scope}: give each handler a retry queue of its own")
    _, topic, partition, offset, timestamp, key, is_null = origin
    value, key_bytes = None if is_null else kept.value, None if key is None else bytes.fromhex(key)
    place = (partition, offset, timestamp, key_bytes)
    return InboxMessage(headers.get("id"), topic, _text(key_bytes), value, headers, kept.attempts, *place)


def _text(raw: str | bytes | None) -> str | None:
    """Other producers may send any bytes. These come out as text that PostgreSQL can store."""
    return raw.decode(errors="backslashreplace").replace("\0", "\\x00") if isinstance(raw, bytes) else raw
