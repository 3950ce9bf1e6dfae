"""Reads everything back, as two kinds of consumer see it."""

from collections.abc import Iterator
from pathlib import Path

from runs.chaos.checker import Arrival
from runs.chaos.writers import QUEUES
from stack.kafka import Kafka

_JAVA_READER = Path(__file__).with_name("Reader.java")


def read_committed(kafka: Kafka) -> Iterator[Arrival]:
    for record in kafka.read(*QUEUES):
        id, key = dict(record.headers())["id"], record.key()  # type: ignore[arg-type]
        yield Arrival(id.decode(), key.decode() if key else None, record.timestamp()[1] / 1000)  # type: ignore[union-attr]


def read_as_java_does(kafka: Kafka) -> Iterator[Arrival]:
    """By default it also sees the records of transactions that were never committed."""
    written = kafka.brokers[0].folder / "arrivals"
    kafka.run_java(_JAVA_READER, written, *QUEUES)
    with written.open() as lines:
        for id, key, milliseconds in (line.split(" ") for line in lines):
            yield Arrival(id, key or None, int(milliseconds) / 1000)
