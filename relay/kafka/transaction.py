"""One transactional librdkafka producer, for as long as all goes well.

It never aborts, and is never used again after anything has gone wrong. librdkafka keeps one epoch from transaction to
transaction, so a request that the network delivers late would count for a later one: an abort would lose its records
(KAFKA-17754), and a commit would end it half done. Making a new producer ends the open transaction instead, and raises
the epoch, which voids every older request.
"""

import re
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from relay.kafka import settings
from relay.kafka.ledger import Marker
from relay.kafka.producer import Throttle, discard
from relay.kafka.publisher import Place

_MARKER_PARTITION = 0
_READ_TIMEOUT = 5
_is_lost_connection = re.compile(r"changed state (UP|REAUTH|AUTH\w*) -> DOWN").search


class _ConnectionLog:
    """librdkafka repeats a request whose connection was lost, and says so nowhere but in its debug log."""

    def __init__(self) -> None:
        self.has_loss = False

    def log(self, _level: int, _format: str, _facility: str, _client: str, text: str) -> None:
        self.has_loss = self.has_loss or bool(_is_lost_connection(text))


class TransactionalProducer:
    def __init__(
        self, properties: Mapping[str, str], transactional_id: str, timeout: float, throttle: Throttle
    ) -> None:
        self._properties = properties
        self._log = _ConnectionLog()
        self._groups: dict[str, object] = {}
        self._partitions: dict[str, int] = {}
        # Sending offsets can block past its timeout, so it runs where it can be left behind.
        self._helper = ThreadPoolExecutor(1, "offsets")
        self.timeout = timeout
        self.last_error = ""
        watching = {"debug": "broker", "log_level": 7, "logger": self._log}
        callbacks = {"error_cb": self._on_error, "throttle_cb": throttle.note}
        self.client = Producer(
            settings.transactional_settings(properties, transactional_id, timeout) | watching | callbacks
        )

    @property
    def may_have_strays(self) -> bool:
        """Whether a request of the last transaction may still be on its way, though a repeat of it was answered."""
        try:
            self.client.poll(0)
        except KafkaException:
            return True
        return self._log.has_loss

    def fence(self, timeout: float) -> None:
        """Completes or aborts the id's last transaction, and voids its earlier producers."""
        self.serve()
        try:
            self.client.init_transactions(timeout)
        finally:
            self.serve()

    def serve(self) -> None:
        settings.renew_password(self.client, self._properties)
        self.client.poll(0)

    def learn(self, places: Collection[Place], timeout: float) -> None:
        """As for the plain producer, a partition must be known before its records are handed over."""
        for topic, partition in places:
            if partition >= self._partitions.get(topic, 0):
                self._partitions[topic] = len(self.client.list_topics(topic, timeout=timeout).topics[topic].partitions)

    def begin(self) -> None:
        self.client.poll(0)
        self._log.has_loss = False
        self.client.begin_transaction()

    def send_marker(self, marker: Marker) -> Future[None]:
        if marker.group not in self._groups:
            with closing(Consumer({"group.id": marker.group, "log_level": 0})) as consumer:  # it contacts nobody
                self._groups[marker.group] = consumer.consumer_group_metadata()
        offsets = [TopicPartition(topic, _MARKER_PARTITION, marker.token) for topic in marker.topics]
        return self._helper.submit(
            self.client.send_offsets_to_transaction, offsets, self._groups[marker.group], self.timeout
        )

    def why_failed(self) -> KafkaError:
        """Asked to begin anew, which sends nothing, librdkafka raises the error that spoiled the open transaction."""
        try:
            self.client.begin_transaction()
        except KafkaException as error:
            cause: KafkaError = error.args[0]
            return cause
        return KafkaError(KafkaError._STATE)

    def close(self) -> None:
        """On the helper's thread, since it can take a while."""
        self._helper.submit(discard, self.client)
        self._helper.shutdown(wait=False)
        del self.client

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self.last_error = error.str()


def has_committed(properties: Mapping[str, str], marker: Marker) -> bool:
    """Ask only once the transaction's id has been fenced.

    A consumer asks, without joining the group: librdkafka's admin client crashes if the group's coordinator has moved.
    """
    own = {"group.id": marker.group, "enable.auto.commit": False, "isolation.level": "read_committed"}
    with closing(Consumer(settings.client_settings(properties) | own)) as consumer:
        offsets = consumer.committed(
            [TopicPartition(topic, _MARKER_PARTITION) for topic in marker.topics], _READ_TIMEOUT
        )
    for found in offsets:
        if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise KafkaException(found.error)
    return any(found.offset == marker.token for found in offsets)
