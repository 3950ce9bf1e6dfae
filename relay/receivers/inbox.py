"""A Kafka consumer whose handlers take effect once."""

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from relay.errors import ConfigError
from relay.receivers.attempt import OnError
from relay.receivers.consuming import Consuming
from relay.receivers.handler import Handler, Seconds, count, seconds
from relay.receivers.parts import Parts
from relay.receivers.pulling import Source
from relay.receivers.receiver import Feeder, Receiver
from relay.receivers.subscription import Subscription, Version
from relay.store import receiving
from relay.store.mending import scope_of

_DEFAULTS = {
    "auto.offset.reset": "earliest",
    "auto.commit.interval.ms": 1000,
    "fetch.queue.backoff.ms": 20,
    "fetch.wait.max.ms": 100,  # a partition that is resumed waits for the fetch that is under way
    "queued.max.messages.kbytes": 16_384,
}
# The consumer commits only offsets that were stored by hand, which happens after the database's commit.
_FIXED = {"enable.auto.offset.store": False, "enable.auto.commit": True, "enable.partition.eof": False}
_SESSION_TIMEOUT_MS = 45_000  # librdkafka's own
_MOST_STUCK_SHOWN = 20


class Inbox(Receiver):
    """`kafka` holds librdkafka's consumer properties. Up to `concurrency` partitions are handled at once.

    The other arguments are as for a Worker.
    """

    def __init__(
        self,
        db: Any,
        kafka: Mapping[str, Any],
        group: str,
        concurrency: int = 8,
        *,
        on_error: OnError | None = None,
        stop_timeout: Seconds | None = None,
    ) -> None:
        for name in ("group.id", "enable.auto.offset.store"):
            if name in kafka:
                raise ConfigError(f"kafka: {name} is set by the inbox, which commits an offset after its transaction")
        super().__init__(db, concurrency, on_error, stop_timeout)
        self._group = group
        self._properties = {**_DEFAULTS, **kafka, **_FIXED, "group.id": group}
        self._patience = max(self._patience, int(kafka.get("session.timeout.ms", _SESSION_TIMEOUT_MS)) / 1000)
        self._subscriptions: dict[str, Subscription] = {}
        self._consuming: Consuming | None = None

    def handler[F: Callable[..., Any]](
        self,
        topic: str,
        *,
        dedupe: Callable[[Any], object] | None = None,
        version: Callable[[Any], Version] | None = None,
        keep: timedelta = timedelta(days=30),
        retry_queue: str | None = None,
        max_attempts: int = 3,
        timeout: Seconds | None = None,
        concurrency: int | None = None,
        batch: int = 1,
    ) -> Callable[[F], F]:
        """Registers `handler(tx, message)` for a topic. Ids and versions are remembered in the scope "group/topic".

        A message that fails holds its partition. With `retry_queue`, it moves to that pull queue after
        `max_attempts`, and this inbox goes on trying it from there, out of order.
        """
        if topic in self._subscriptions or topic.startswith("^"):
            raise ConfigError(f"{topic!r} must be the name of a topic that has no handler yet")
        limits = seconds("timeout", timeout), None if concurrency is None else count("concurrency", concurrency)
        rules = dedupe, version, keep.total_seconds(), retry_queue, count("max_attempts", max_attempts)

        def register(function: F) -> F:
            handler = Handler(topic, function, *limits, count("batch", batch))
            subscription = Subscription(self._group, scope_of(self._group, topic), handler, *rules)
            self._add_handler(handler, *([_source(retry_queue, subscription)] if retry_queue else []))
            self._subscriptions[topic] = subscription
            return function

        return register

    def _feeders(self, parts: Parts) -> Sequence[Feeder]:
        for subscription in self._subscriptions.values():
            if not subscription.retry_queue and (queue := parts.patiently(receiving.aside_queue, subscription.scope)):
                self._sources[queue] = _source(queue, subscription)
        self._consuming = Consuming(parts, self._properties, self._subscriptions)
        return [*super()._feeders(parts), self._consuming]

    def _about(self, parts: Parts) -> dict[str, Any]:
        about = super()._about(parts)
        about["troubles"] += self._consuming.troubles()[:_MOST_STUCK_SHOWN] if self._consuming else []
        return about | {"consumer_group": self._group, "topics": list(self._subscriptions)}


def _source(queue: str, subscription: Subscription) -> Source:
    is_optional = subscription.retry_queue is None
    return Source(queue, subscription.handler, is_optional, subscription.claim_kept, subscription.restore)
