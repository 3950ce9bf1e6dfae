"""Helpers for your own tests, on a real database that has the relay schema."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from relay.client.adapters import Anytime, Rows, execute
from relay.client.encoding import plain_key, to_json
from relay.message import NO_PAYLOAD, Key, Message
from relay.store import schema
from relay.store.queries import Caller, query

if TYPE_CHECKING:
    from relay.receivers.worker import Worker


def sent(conn: Any, queue: str | None = None) -> list[Message]:
    """Every message that the connection can see, delivered or not, in the order sent."""
    rows = execute(conn, Anytime(query("sent")), {"queue": queue})
    return [Message.from_row(*columns, key_bytes=key_bytes) for *columns, key_bytes in rows]


def assert_sent(conn: Any, queue: str, payload: Any = NO_PAYLOAD, *, key: Key | None = None, count: int = 1) -> None:
    """Fails unless exactly `count` messages of the queue have this payload and key, where those are given."""
    __tracebackhide__ = True
    messages = sent(conn, queue)
    matching = [m for m in messages if (key is None or _has_key(m, key)) and _carries(m, payload)]
    if len(matching) != count:
        listing = "".join(f"\n  key={message.key!r} value={message.value!r}" for message in messages[:20])
        raise AssertionError(
            f"expected {count} matching in {queue!r}, found {len(matching)} among {len(messages)} sent{listing}"
        )


def assert_not_sent(conn: Any, queue: str, payload: Any = NO_PAYLOAD, *, key: Key | None = None) -> None:
    __tracebackhide__ = True
    assert_sent(conn, queue, payload, key=key, count=0)


def _has_key(message: Message, key: Key) -> bool:
    plain = plain_key(key)
    return message.key_bytes == (plain.encode() if isinstance(plain, str) else plain)


def _carries(message: Message, payload: Any) -> bool:
    if payload is NO_PAYLOAD or isinstance(payload, bytes):
        return payload in (NO_PAYLOAD, message.value)
    expected = Message(None, "", None, to_json(payload, "payload").encode(), {}, 0)
    try:
        return bool(message.payload == expected.payload)
    except ValueError:
        return False


def drain(worker: Worker, *, scheduled: bool = False) -> int:
    """Handles committed messages one by one, on this thread, until none is due. Returns how many.

    A handler's exception is raised here, after its message has been given back. With `scheduled`, messages that
    wait for a later time are made due first.
    """
    return worker._drain(before=_make_due if scheduled else lambda *_: None)


def _make_due(caller: Caller, queue: str) -> None:
    caller.call("make_due", queue=queue)


@dataclass
class Outbox:
    """What the `outbox` fixture gives: the functions above, on its connection."""

    conn: Any

    @classmethod
    def prepared(cls, conn: Any) -> Self:
        """Installs the schema if it is missing or old, and empties it."""
        outbox = cls(conn)
        with conn.cursor() as cursor:
            if (found := schema.installed(outbox)).version < schema.VERSION:
                cursor.execute(schema.script(found.version))
            cursor.execute(query("clear_for_a_test"))
        return outbox

    def call(self, name: str, /, **parameters: object) -> Rows:
        return execute(self.conn, Anytime(query(name)), parameters)

    def create_queue(self, name: str) -> None:
        """Declares a pull queue with the default settings."""
        self.call("create_queue", queue=name)

    def sent(self, queue: str | None = None) -> list[Message]:
        return sent(self.conn, queue)

    def assert_sent(self, queue: str, payload: Any = NO_PAYLOAD, *, key: Key | None = None, count: int = 1) -> None:
        __tracebackhide__ = True
        assert_sent(self.conn, queue, payload, key=key, count=count)

    def assert_not_sent(self, queue: str, payload: Any = NO_PAYLOAD, *, key: Key | None = None) -> None:
        __tracebackhide__ = True
        assert_not_sent(self.conn, queue, payload, key=key)

    drain = staticmethod(drain)
