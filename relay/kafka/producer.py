"""One librdkafka producer. Making it, teaching it its topics and disposing of it all block, so a thread does those."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException, Producer, ThrottleEvent

from relay.errors import SecretError
from relay.kafka import errors, settings

# A lookup waits behind the records on its connection, so after a timeout the next is given twice as long.
_FIRST_TIMEOUT, _LONGEST_TIMEOUT = 1, 60
_RETRY_AFTER = 0.05
_PASSWORD_EVERY = 2
_KEEP_ALIVE_EVERY = 30  # or a firewall drops an idle connection, and the next message waits for a timeout


def discard(producer: Producer) -> None:
    """Drops what is unsent or unanswered. Its reports are served too, or their callbacks would never be freed."""
    producer.purge()
    with suppress(KafkaException):  # raised once, by a producer that has failed
        producer.poll(0)
    with suppress(KafkaException):
        producer.poll(0.1)


class Throttle:
    """Until when each broker has asked to be left alone."""

    def __init__(self) -> None:
        self._until: dict[int, float] = {}

    def until(self, broker: int | None = None) -> float:
        return max(list(self._until.values()), default=0) if broker is None else self._until.get(broker, 0)

    def note(self, event: ThrottleEvent) -> None:
        self._until[event.broker_id] = max(self.until(event.broker_id), time.monotonic() + event.throttle_time)


class ProducerHandle:
    def __init__(self, properties: Mapping[str, str], throttle: Throttle, on_news: Callable[[], None]) -> None:
        self._properties = properties
        self._throttle = throttle
        self._on_news = on_news
        self._producer: Producer | None = None
        self._partitions: dict[str, int] = {}
        self._wanted: dict[str, None] = {}
        self._wake = threading.Event()
        self._is_closed = False
        self.last_error = ""  # of a connection; the caller clears it
        self.has_started = False

    def start(self) -> None:
        """Connects ahead of the first use."""
        if not self.has_started:
            self.has_started = True
            threading.Thread(target=self._run, name="producer", daemon=True).start()

    def for_partition(self, topic: str, partition: int) -> Producer | None:
        """None until the producer knows the partition. It would set records for an unknown one aside, and move them
        over one by one later, when a flush could cut them in two."""
        if partition < self._partitions.get(topic, 0):
            return self._producer
        self._wanted[topic] = None
        self._wake.set()
        self.start()
        return None

    def forget(self, topic: str) -> None:
        """Has the topic looked up again before its next use."""
        self._partitions.pop(topic, None)

    def serve(self) -> None:
        """Delivers reports, errors and token refreshes. Raises if the producer has failed."""
        if (producer := self._producer) is not None:
            producer.poll(0)

    def flush(self, timeout: float) -> None:
        """Sends what waits, and serves meanwhile."""
        if (producer := self._producer) is not None:
            producer.flush(timeout)

    def close(self) -> None:
        """Nothing more is sent, since nobody flushes."""
        self._is_closed = True
        self._wake.set()

    def _run(self) -> None:
        timeout, asked_at = _FIRST_TIMEOUT, time.monotonic()
        while not self._is_closed:
            self._wake.clear()
            try:
                producer = self._connect()
                for topic in list(self._wanted):
                    self._learn(producer, topic, timeout)
                    timeout, asked_at = _FIRST_TIMEOUT, time.monotonic()
                if time.monotonic() > asked_at + _KEEP_ALIVE_EVERY and (known := list(self._partitions)):
                    asked_at = time.monotonic()
                    with suppress(KafkaException):
                        producer.list_topics(known[0], timeout=_FIRST_TIMEOUT)
            except (KafkaException, SecretError) as error:
                if self._producer is None:
                    self.last_error = errors.describe(error)
                timeout = min(2 * timeout, _LONGEST_TIMEOUT)
                time.sleep(_RETRY_AFTER)
            self._wake.wait(_PASSWORD_EVERY)
        if self._producer is not None:
            discard(self._producer)
        self._producer = None

    def _connect(self) -> Producer:
        if self._producer is None:
            callbacks = {"error_cb": self._on_error, "throttle_cb": self._throttle.note}
            self._producer = Producer(settings.producer_settings(self._properties) | callbacks)
        settings.renew_password(self._producer, self._properties)
        return self._producer

    def _learn(self, producer: Producer, topic: str, timeout: float) -> None:
        before = self._partitions.get(topic, 0)
        self._partitions[topic] = len(producer.list_topics(topic, timeout=timeout).topics[topic].partitions)
        del self._wanted[topic]
        if self._partitions.get(topic, 0) > before:
            self._on_news()
        else:
            time.sleep(_RETRY_AFTER)  # it will be asked for again at once

    def _on_error(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self.last_error = error.str()
