"""The producer, on errors that a broker cannot be made to cause."""

import ctypes

import pytest
from confluent_kafka import KafkaError, cimpl

from helpers import payloads
from relay.kafka.publisher import Publisher
from stack.process import wait_for


def fail_fatally(producer):
    """Through librdkafka's own hook for this. Its handle is the first field of the Python object."""
    handle = ctypes.c_void_p.from_address(id(producer) + object.__basicsize__)
    raise_error = ctypes.CDLL(cimpl.__file__).rd_kafka_test_fatal_error
    assert raise_error(handle, KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER, b"on purpose") == 0


@pytest.mark.parametrize("when", ["idle", "before a batch", "with a batch"])
def test_a_fatal_error_fails_the_batch_without_blame_and_replaces_the_producer(when, kafka, topic, stack):
    publisher = Publisher({"bootstrap.servers": kafka.bootstrap}, lambda: None)
    stack.callback(lambda: publisher.cluster.close())

    def send(value):
        known = wait_for(lambda: publisher.cluster.topic(topic))
        publisher.send(None, topic, known, 0, [(b"k", value, [])])

    def failures():
        return [flight.failure and flight.failure.fault for flight in wait_for(publisher.collect)]

    send(b"1")
    assert failures() == [None]
    broken = publisher.cluster
    if when == "with a batch":
        send(b"2")
    fail_fatally(broken.producer)
    if when == "before a batch":
        send(b"2")
    if when != "idle":
        assert failures() == ["partition"]
    wait_for(lambda: not publisher.collect() and publisher.cluster is not broken, "a new producer")
    send(b"3")
    assert failures() == [None]
    assert [n for n in payloads(kafka, topic) if n != 2] == [1, 3]  # a failed batch may have landed all the same
