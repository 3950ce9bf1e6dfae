"""A Kafka consumer whose handlers take effect once."""

import json
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from itertools import islice
from random import uniform
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaException, TopicPartition
from confluent_kafka import Message as Record

from relay.client.sending import asend, send
from relay.errors import ConfigError, MessageError
from relay.message import Message
from relay.receivers.databases import Transaction
from relay.receivers.leases import LeasedMessage, ack_first
from relay.receivers.pulling import PullQueues
from relay.receivers.receiver import Receiver
from relay.receivers.runner import NotStartedError, Runner, loggable
from relay.telemetry import logs

F = TypeVar("F", bound=Callable[..., Any])
Version = int | float | Decimal | datetime | str

_DEFAULTS = {"auto.offset.reset": "earliest", "auto.commit.interval.ms": 1000, "fetch.queue.backoff.ms": 20}
# The consumer commits only offsets that were stored by hand, which happens after the database's commit.
_FIXED = {"enable.auto.offset.store": False, "enable.auto.commit": True, "enable.partition.eof": False}
_RETRY_FIRST, _RETRY_MAX = 0.25, 30
_ORIGIN = "relay-origin"  # the header in which a message in a retry queue keeps the rest of its record


@dataclass
class InboxMessage(Message):
    partition: int
    offset: int
    timestamp: int  # in milliseconds since the epoch
    key_bytes: bytes | None = field(repr=False)


@dataclass
class _Partition:
    """Records that were fetched and are not done. The offset never passes the first of them."""

    place: TopicPartition
    records: deque[Record] = field(default_factory=deque)
    failures: int = 0
    retry_at: float = 0
    is_paused: bool = False


@dataclass
class _Subscription:
    scope: str
    dedupe: Callable[[Any], object] | None
    version: Callable[[Any], Version] | None
    keep: float
    retry_queue: str | None
    max_attempts: int

    def claim(self, transaction: Transaction, messages: Sequence[Message]) -> tuple[str, list[bool]]:
        events = json.dumps([self._identify(message) for message in messages])
        [(transaction_id, answers)] = transaction.query("claim", events=events, keep=self.keep)
        return transaction_id, [answer == "1" for answer in answers]

    def _identify(self, message: Message) -> tuple[str, str, str | None, str | None]:
        try:
            identity = self.dedupe(message) if self.dedupe else message.id
            version = self.version(message) if self.version else None
        except MessageError:
            raise
        except Exception as error:
            raise MessageError(f"dedupe= or version= raised {loggable(error)}") from error
        if identity is None or identity == "":
            raise MessageError("the record has no id header to deduplicate on: give the handler dedupe=, or fix it")
        if self.version and (version is None or message.key is None):
            raise MessageError("version= needs a record with a key and a version")
        if isinstance(version, datetime) and version.utcoffset() is None:
            raise MessageError("version= returned a naive datetime: give it a time zone")
        return self.scope, str(identity).replace("\0", "\\x00"), message.key, None if version is None else str(version)


def _text(raw: str | bytes | None) -> str | None:
    """Other producers may send any bytes. These come out as text that PostgreSQL can store."""
    return raw.decode(errors="backslashreplace").replace("\0", "\\x00") if isinstance(raw, bytes) else raw


def _read(record: Record, attempts: int) -> InboxMessage:
    headers = {name: _text(value) for name, value in dict(record.headers() or ()).items()}
    key, place = record.key(), (record.partition() or 0, record.offset() or 0, record.timestamp()[1])
    return InboxMessage(
        headers.get("id"), str(record.topic()), _text(key), record.value(), headers, attempts, *place, key
    )


def _origin(message: InboxMessage, scope: str) -> str:
    key = None if message.key_bytes is None else message.key_bytes.hex()
    return json.dumps(
        [scope, message.queue, message.partition, message.offset, message.timestamp, key, message.tombstone]
    )


def _restore(scope: str, retried: LeasedMessage) -> InboxMessage:
    """A message of a retry queue, as it came from Kafka."""
    headers = dict(retried.headers)
    origin = json.loads(headers.pop(_ORIGIN, "[null]"))
    if origin[0] != scope:
        raise MessageError(f"the message is not from {scope}: give each handler a retry queue of its own")
    _, topic, partition, offset, timestamp, key, is_null = origin
    value, key_bytes = None if is_null else retried.value, None if key is None else bytes.fromhex(key)
    place = (partition, offset, timestamp, key_bytes)
    return InboxMessage(headers.get("id"), topic, retried.key, value, headers, retried.attempts, *place)


class Inbox(Receiver):
    """`db` is as for a Worker, and `kafka` holds librdkafka's consumer properties."""

    def __init__(self, db: Any, kafka: Mapping[str, Any], group: str) -> None:
        for name in ("group.id", "enable.auto.offset.store"):
            if name in kafka:
                raise ConfigError(f"kafka: {name} is set by the inbox, which commits an offset after its transaction")
        super().__init__(db, connections=4)
        self._group = group
        self._settings = {**_DEFAULTS, **kafka, **_FIXED, "group.id": group}
        self._topics: dict[str, tuple[_Subscription, Runner[InboxMessage]]] = {}
        self._partitions: dict[tuple[str | None, int | None], _Partition] = {}
        self._retries = PullQueues(self._database, self._patiently, concurrency=2)

    def handler(
        self,
        topic: str,
        *,
        dedupe: Callable[[Any], object] | None = None,
        version: Callable[[Any], Version] | None = None,
        keep: timedelta = timedelta(days=30),
        retry_queue: str | None = None,
        max_attempts: int = 3,
        batch: int = 500,
    ) -> Callable[[F], F]:
        """Registers `handler(tx, message)` for a topic. Ids and versions are remembered in the scope "group/topic".

        A message that fails holds its partition. With `retry_queue`, it moves to that pull queue after
        `max_attempts`, and this inbox goes on trying it from there, out of order.
        """
        if topic in self._topics or topic.startswith("^"):
            raise ConfigError(f"{topic!r} must be the name of a topic that has no handler yet")
        scope = f"{self._group}/{topic}"
        subscription = _Subscription(scope, dedupe, version, keep.total_seconds(), retry_queue, max_attempts)

        def claim_retried(transaction: Transaction, messages: Sequence[LeasedMessage]) -> tuple[str, list[bool]]:
            ack_first(transaction, messages)
            return subscription.claim(transaction, [_restore(scope, message) for message in messages])

        def register(function: F) -> F:
            runner = Runner[InboxMessage](self._database, function, subscription.claim, "kafka", batch)
            runner.check_database()
            if retry_queue:
                retrier = Runner(self._database, function, claim_retried, "postgresql", 1, partial(_restore, scope))
                self._retries.add(retry_queue, retrier)
            self._topics[topic] = subscription, runner
            return function

        return register

    def _serve(self) -> None:
        if not self._topics:
            raise ConfigError("the inbox has no handler: add one with @inbox.handler(topic)")
        self._patiently("claim", events="[]", keep=1)  # a missing right is an error now, not a retry for ever
        with self._retrying() as retrying, self._consuming() as consumer:
            while not self._stopping:
                if retrying and retrying.done():
                    retrying.result()
                self._wait_for_schema()
                self._poll(consumer)
                for partition in list(self._partitions.values()):
                    if partition.records and partition.retry_at < time.monotonic() and not self._stopping:
                        self._work(consumer, partition)

    @contextmanager
    def _retrying(self) -> Iterator[Future[None] | None]:
        # First, since a queue that is not declared would hand its messages to a route.
        for queue in self._retries.runners:
            for batch in self._retries.receive(queue, 1):
                self._retries.work(queue, batch)
        with ThreadPoolExecutor(1) as thread:
            try:
                yield thread.submit(self._retries.serve, lambda: self._stopping) if self._retries.runners else None
            finally:
                self.stop()

    @contextmanager
    def _consuming(self) -> Iterator[Consumer]:
        def forget(consumer: Consumer, places: list[TopicPartition]) -> None:
            for place in places:
                partition = self._partitions.pop((place.topic, place.partition), None)
                if partition and partition.is_paused:
                    consumer.resume([partition.place])

        consumer = Consumer(self._settings)
        try:
            consumer.subscribe(list(self._topics), on_revoke=forget, on_lost=forget)
            yield consumer
        finally:
            consumer.close()
            self._partitions.clear()

    def _poll(self, consumer: Consumer) -> None:
        """Records are taken one by one, so that a rebalance drops exactly those fetched before it."""
        now = time.monotonic()
        ready = sum(len(p.records) for p in self._partitions.values() if p.retry_at < now)
        timeout = 0 if ready else 0.1
        for _ in range(max(1, 1000 - ready)):
            record = consumer.poll(timeout)
            if record is None:
                return
            timeout = 0
            if error := record.error():
                if error.fatal():
                    raise KafkaException(error)
                logs.trouble("consume.failed", error.code(), error=error.str())
                continue
            place = (record.topic(), record.partition())
            if place not in self._partitions:
                self._partitions[place] = _Partition(TopicPartition(str(place[0]), place[1] or 0))
            self._partitions[place].records.append(record)

    def _work(self, consumer: Consumer, partition: _Partition) -> None:
        subscription, runner = self._topics[partition.place.topic]
        size = 1 if partition.failures else runner.batch_size
        messages = [_read(record, partition.failures + 1) for record in islice(partition.records, size)]
        done = None
        for message, error in runner.run(messages):
            if error and not self._set_aside(partition, subscription, message, error):
                break
            done, partition.failures = partition.records.popleft(), 0
        with suppress(KafkaException):  # the partition has been taken away, and its next owner will skip duplicates
            if done is not None:
                consumer.store_offsets(done)
        if partition.is_paused != (partition.retry_at > time.monotonic() or len(partition.records) > 1000):
            partition.is_paused = not partition.is_paused
            (consumer.pause if partition.is_paused else consumer.resume)([partition.place])

    def _set_aside(self, partition: _Partition, rules: _Subscription, message: InboxMessage, error: Exception) -> bool:
        """Moves a failed message to the retry queue if its time has come. Otherwise backs off, and returns False."""
        where = {"topic": message.queue, "partition": message.partition, "offset": message.offset}
        logs.trouble("handler.failed", (message.queue, message.partition), **where, error=loggable(error))
        partition.failures += not isinstance(error, NotStartedError)
        if rules.retry_queue and partition.failures >= rules.max_attempts:
            try:
                self._move(rules, rules.retry_queue, message)
                return True
            except Exception as problem:
                logs.trouble("retry_queue.failed", message.queue, **where, error=loggable(problem))
        backoff = min(_RETRY_MAX, _RETRY_FIRST * 2 ** min(partition.failures, 20))
        partition.retry_at = time.monotonic() + backoff * uniform(0.75, 1)
        return False

    def _move(self, rules: _Subscription, queue: str, message: InboxMessage) -> None:
        is_async, origin = self._database.kinds[0], _origin(message, rules.scope)
        headers = message.headers | {_ORIGIN: origin}
        place = f"{message.partition}@{message.offset}@{message.timestamp}"
        moves = replace(rules, scope=f"{rules.scope}/moved", dedupe=lambda _: place, version=None)

        def put(tx: Any, _: object) -> object:
            sent = (asend if is_async else send)(tx, queue, message.value or b"", key=message.key, headers=headers)
            return sent if is_async else None

        with self._database.transaction(is_async) as transaction:
            if moves.claim(transaction, [message])[1][0]:
                transaction.run(put, message)
