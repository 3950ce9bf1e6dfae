"""send, send_many and cancel, and their async twins. They join the caller's transaction and never commit it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from functools import cache
from typing import Any
from uuid import UUID, uuid4

from relay.client.adapters import Parameters, aexecute, execute
from relay.client.encoding import as_uuid, columns, plain_key
from relay.errors import MessageError
from relay.message import NO_PAYLOAD, Key, Outgoing
from relay.store.queries import query

_VALUES = {
    "id": "%(id)s::text::uuid",
    "queue": "%(queue)s",
    "key": "%(key)s",
    "key_bytes": "%(key_bytes)s",
    "payload": "%(payload)s::text::json",
    "payload_bytes": "%(payload_bytes)s",
    "tombstone": "%(tombstone)s",
    "headers": "%(headers)s::text::jsonb",
    "deliver_at": "%(deliver_at)s::text::timestamptz",
    "delay": "clock_timestamp() + make_interval(secs => %(delay)s::float8)",  # by the database's clock
}
_STATEMENT_BYTES = 4 * 2**20


def send(
    conn: Any,
    queue: str,
    payload: Any = NO_PAYLOAD,
    *,
    key: Key | None = None,
    headers: dict[str, Any] | None = None,
    deliver_at: datetime | None = None,
    delay: timedelta | float | None = None,
    id: UUID | str | None = None,
    tombstone: bool = False,
) -> UUID:
    """Adds a message to the outbox and returns its id. Bytes are sent as they are, anything else as JSON."""
    id, sql, parameters = _one(Outgoing(queue, payload, key, headers, deliver_at, delay, id, tombstone))
    execute(conn, sql, parameters)
    return id


async def asend(
    conn: Any,
    queue: str,
    payload: Any = NO_PAYLOAD,
    *,
    key: Key | None = None,
    headers: dict[str, Any] | None = None,
    deliver_at: datetime | None = None,
    delay: timedelta | float | None = None,
    id: UUID | str | None = None,
    tombstone: bool = False,
) -> UUID:
    """`send` for an asynchronous connection."""
    id, sql, parameters = _one(Outgoing(queue, payload, key, headers, deliver_at, delay, id, tombstone))
    await aexecute(conn, sql, parameters)
    return id


def send_many(conn: Any, messages: Iterable[Outgoing | Mapping[str, Any]]) -> list[UUID]:
    """Adds messages in the order given, and returns their ids. A mapping has the arguments of `send` as its keys."""
    ids, statements = _many(messages)
    for parameters in statements:
        execute(conn, query("send_many"), parameters)
    return ids


async def asend_many(conn: Any, messages: Iterable[Outgoing | Mapping[str, Any]]) -> list[UUID]:
    """`send_many` for an asynchronous connection."""
    ids, statements = _many(messages)
    for parameters in statements:
        await aexecute(conn, query("send_many"), parameters)
    return ids


def cancel(conn: Any, id: UUID | str | None = None, *, queue: str | None = None, key: Key | None = None) -> int:
    """Removes messages that are still scheduled (on a pull queue: not leased), and returns how many."""
    return int(execute(conn, *_cancelling(id, queue, key))[0][0])


async def acancel(conn: Any, id: UUID | str | None = None, *, queue: str | None = None, key: Key | None = None) -> int:
    """`cancel` for an asynchronous connection."""
    return int((await aexecute(conn, *_cancelling(id, queue, key)))[0][0])


def _id_of(message: Outgoing) -> UUID:
    return uuid4() if message.id is None else as_uuid(message.id)


def _one(message: Outgoing) -> tuple[UUID, str, Parameters]:
    id = _id_of(message)
    row = columns(message, id)
    return id, _insert(*row), row


@cache
def _insert(*given: str) -> str:
    names = ", ".join("deliver_at" if name == "delay" else name for name in given)
    return f"INSERT INTO relay.outbox ({names}) VALUES ({', '.join(_VALUES[name] for name in given)})"


def _many(messages: Iterable[Outgoing | Mapping[str, Any]]) -> tuple[list[UUID], Iterator[Parameters]]:
    """Encodes them all first, so that one which cannot be encoded leaves none behind in the transaction."""
    ids, size = [], 0
    parts: list[list[dict[str, Any]]] = []
    for given in messages:
        if not isinstance(given, (Outgoing, Mapping)):
            raise MessageError(f"each message must be a relay.Outgoing or a mapping, not a {type(given).__name__}")
        message = given if isinstance(given, Outgoing) else Outgoing(**given)
        ids.append(id := _id_of(message))
        row = columns(message, id)
        if not parts or size > _STATEMENT_BYTES:
            parts.append([])
            size = 0
        parts[-1].append(row)
        size += 200 + len(row.get("payload") or row.get("payload_bytes") or "") + len(row.get("headers", ""))
    return ids, map(_by_column, parts)


def _by_column(rows: list[dict[str, Any]]) -> Parameters:
    """The parameters of the query send_many."""
    parameters = dict.fromkeys(_VALUES)
    for name in set().union(*rows):
        if name in ("queue", "key"):
            parameters[name] = json.dumps([row.get(name) for row in rows], ensure_ascii=False)
        else:
            text = _bytea_text if name in ("key_bytes", "payload_bytes") else str
            parameters[name] = "\x1e".join([text(row[name]) if name in row else "-" for row in rows])
    return parameters


def _bytea_text(value: bytes) -> str:
    return f"\\x{value.hex()}"


def _cancelling(id: UUID | str | None, queue: str | None, key: Key | None) -> tuple[str, Parameters]:
    if id is None and (queue is None or key is None):
        raise MessageError("cancel needs an id, or both a queue and a key")
    given = {"id": id and str(as_uuid(id)), "queue": queue}
    key = None if key is None else plain_key(key)
    if isinstance(key, bytes):
        return query("cancel_by_bytes"), given | {"key_bytes": key}
    return query("cancel"), given | {"key": key}
