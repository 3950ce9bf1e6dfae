"""An inbox's Kafka consumer. It stores an offset only once the transaction of the record before it has committed."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, TopicPartition

from relay.kafka.publisher import Place
from relay.receivers import records
from relay.receivers.partition import Partition
from relay.receivers.parts import Parts
from relay.receivers.subscription import Subscription
from relay.receivers.topic_ids import TopicIds
from relay.telemetry import logs

_IDLE_WAIT, _BUSY_WAIT = 0.1, 0.01
_POLLED_AT_ONCE = 200
_MOST_RECORDS, _MOST_BYTES = 30_000, 24 * 2**20  # in hand, over all partitions
_GAP_WHILE_OVERFULL = 1  # it still polls, so that stuck partitions cannot keep the others out
_ASK_TIMEOUT = 10
_MARK = "topic-id:"  # begins the metadata of each offset that is committed


class Consuming:
    def __init__(self, parts: Parts, properties: Mapping[str, Any], subscriptions: Mapping[str, Subscription]) -> None:
        self._parts = parts
        self._properties = dict(properties)
        self._subscriptions = subscriptions
        self._topic_ids = TopicIds(properties, subscriptions)
        self._partitions: dict[Place, Partition] = {}
        self._marks: dict[Place, str] = {}  # each partition's topic, as it was when it was assigned
        self._paused: set[Place] = set()
        self._must_start_over = False
        self._polled_at = 0.0

    def run(self) -> None:
        while not self._parts.is_stopping():
            consumer, self._must_start_over = Consumer(self._properties), False
            try:
                topics = list(self._subscriptions)
                consumer.subscribe(
                    topics, on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_revoke
                )
                while not (self._parts.is_stopping() or self._must_start_over):
                    self._parts.patiently(lambda _: None)  # until the schema can be used
                    self._poll(consumer)
                    self._step(consumer)
                    self._must_start_over |= self._topic_ids.follow()
                while self._parts.is_stopping() and any(each.job for each in self._partitions.values()):
                    time.sleep(_BUSY_WAIT)
            finally:
                self._on_revoke(consumer, [TopicPartition(*place) for place in self._partitions])
                consumer.close()

    def lags(self) -> Mapping[str, float]:
        lags = dict.fromkeys(self._subscriptions, 0.0)
        for (topic, _), partition in list(self._partitions.items()):
            lags[topic] = max(lags[topic], partition.lag())
        return lags

    def troubles(self) -> list[dict[str, Any]]:
        stuck = [trouble for partition in list(self._partitions.values()) if (trouble := partition.trouble())]
        errors = self._topic_ids.errors.items()
        return [{"kind": "topic_unreadable", "topic": topic, "error": error} for topic, error in errors] + stuck

    def _on_assign(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        """An offset that was committed for an earlier topic of the same name says nothing about this one."""
        if not places:
            return
        self._must_start_over |= self._topic_ids.follow(waits=True)
        try:
            committed = {
                (each.topic, each.partition): each.metadata or "" for each in consumer.committed(places, _ASK_TIMEOUT)
            }
        except KafkaException:
            committed, self._must_start_over = {}, True
        for each in places:
            place, id = (each.topic, each.partition), self._topic_ids.ids.get(each.topic)
            mark, last_mark = _MARK + id if id else "", committed.get(place, "")
            is_of_another = last_mark.startswith(_MARK) or each.topic in self._topic_ids.made_again
            if mark and last_mark != mark and is_of_another and not self._must_start_over:
                each.offset = OFFSET_BEGINNING
            self._marks[place] = mark
            self._partitions[place] = Partition(self._parts, self._subscriptions[each.topic], each.partition)
        (consumer.incremental_assign if _is_cooperative(self._properties) else consumer.assign)(places)

    def _on_revoke(self, consumer: Consumer, places: list[TopicPartition]) -> None:
        for place in [(each.topic, each.partition) for each in places]:
            if partition := self._partitions.pop(place, None):
                partition.drop()
                self._store(consumer, place, partition)
                self._pause(consumer, place, False)

    def _poll(self, consumer: Consumer) -> None:
        """Records are taken one by one, so that a rebalance drops exactly those fetched before it."""
        if self._is_overfull() and time.monotonic() < self._polled_at + _GAP_WHILE_OVERFULL:
            time.sleep(_BUSY_WAIT)
            return
        self._polled_at = time.monotonic()
        is_behind = any(each.records and not each.job for each in self._partitions.values() if each.is_due)
        is_busy = any(each.job for each in self._partitions.values())
        timeout = 0 if is_behind else _BUSY_WAIT if is_busy else _IDLE_WAIT
        for _ in range(_POLLED_AT_ONCE):
            if (record := consumer.poll(timeout)) is None or self._must_start_over:
                return
            timeout, place = 0, (str(record.topic()), record.partition() or 0)
            if error := record.error():
                if error.fatal():
                    raise KafkaException(error)
                logs.trouble("consume.failed", error.code(), error=error.str())
            elif partition := self._partitions.get(place):
                partition.add(records.read(record))
                if self._fullness(partition) >= 1:
                    self._pause(consumer, place, True)
                    if self._is_overfull():
                        return

    def _step(self, consumer: Consumer) -> None:
        skips = self._parts.keeper.news.skips
        for place, partition in list(self._partitions.items()):
            partition.step({offset for *where, offset in skips if tuple(where) == place})
            self._store(consumer, place, partition)
            if self._fullness(partition) < 0.5:
                self._pause(consumer, place, False)

    def _is_overfull(self) -> bool:
        """Each partition can pass its share by one record, which adds up when records are large."""
        return sum(each.bytes for each in self._partitions.values()) > _MOST_BYTES * 1.25

    def _fullness(self, partition: Partition) -> float:
        return len(self._partitions) * max(len(partition.records) / _MOST_RECORDS, partition.bytes / _MOST_BYTES)

    def _pause(self, consumer: Consumer, place: Place, is_paused: bool) -> None:
        if is_paused != (place in self._paused):
            self._paused ^= {place}
            (consumer.pause if is_paused else consumer.resume)([TopicPartition(*place)])

    def _store(self, consumer: Consumer, place: Place, partition: Partition) -> None:
        with self._parts.slots.lock:
            done, partition.done = partition.done, None
        if done is not None:
            epoch = -1 if done._leader_epoch is None else done._leader_epoch
            next_offset = TopicPartition(*place, done.offset + 1, self._marks[place], epoch)
            with suppress(KafkaException):  # the partition has been taken away, and its next owner skips duplicates
                consumer.store_offsets(offsets=[next_offset])


def _is_cooperative(properties: Mapping[str, Any]) -> bool:
    is_new_protocol = properties.get("group.protocol") == "consumer"
    return is_new_protocol or "cooperative" in str(properties.get("partition.assignment.strategy"))
