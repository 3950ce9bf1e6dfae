"""Helpers for your own tests, on a real database that has the relay schema."""

from typing import TYPE_CHECKING, Any

from relay.client.adapters import execute
from relay.client.encoding import key_text, to_json
from relay.message import NO_PAYLOAD, Key, Message
from relay.store import schema
from relay.store.queries import query

if TYPE_CHECKING:
    from relay.receivers.worker import Worker


def sent(conn: Any, queue: str | None = None) -> list[Message]:
    """Every message that the connection's transaction can see, delivered or not, in the order sent."""
    return [Message.from_row(*row) for row in execute(conn, query("sent"), {"queue": queue})]


def assert_sent(conn: Any, queue: str, payload: Any = NO_PAYLOAD, *, key: Key | None = None, count: int = 1) -> None:
    """Fails unless exactly `count` messages of the queue have this payload and key, where those are given."""
    __tracebackhide__ = True
    messages = sent(conn, queue)
    matching = [m for m in messages if (key is None or m.key == key_text(key)) and _carries(m, payload)]
    if len(matching) != count:
        listing = "".join(f"\n  key={message.key!r} value={message.value!r}" for message in messages[:20])
        raise AssertionError(
            f"expected {count} matching in {queue!r}, found {len(matching)} among {len(messages)} sent{listing}"
        )


def assert_not_sent(conn: Any, queue: str, payload: Any = NO_PAYLOAD, *, key: Key | None = None) -> None:
    __tracebackhide__ = True
    assert_sent(conn, queue, payload, key=key, count=0)


def _carries(message: Message, payload: Any) -> bool:
    if payload is NO_PAYLOAD or isinstance(payload, bytes):
        return payload in (NO_PAYLOAD, message.value)
    expected = Message(None, "", None, to_json(payload, "payload").encode(), {}, 0)
    try:
        return bool(message.payload == expected.payload)
    except ValueError:
        return False


def drain(worker: "Worker", *, scheduled: bool = False) -> int:
    """Handles committed messages one by one, on this thread, until none is due. Returns how many.

    A handler's exception is raised here, after its message has been given back. With `scheduled`, messages that
    wait for a later time are made due first.
    """
    queues, handled, before = worker.queues, 0, -1
    try:
        schema.require(queues.database)  # a running worker would wait for it
        for queue, runner in queues.runners.items() if scheduled else ():
            with queues.database.transaction(runner.is_async) as transaction:
                for (seq,) in transaction.query("scheduled", queue=queue):
                    transaction.query("make_due", queue=queue, seq=seq)
        while handled > before:
            before = handled
            for queue, runner in queues.runners.items():
                runner.batch_size = 1
                for batch in queues.receive(queue, 1):
                    for error in queues.work(queue, batch):
                        raise error
                    handled += 1
    finally:
        queues.database.close()
    return handled
