"""The producer, on errors that a broker cannot be made to cause."""

import ctypes
from contextlib import closing

import pytest
from confluent_kafka import KafkaError, cimpl

from helpers import payloads
from relay.kafka.plain import PlainPublisher
from relay.kafka.publisher import Flight
from relay.kafka.topics import Topics
from stack.process import wait_for


def fail_fatally(producer):
    """Through librdkafka's own hook for this. Its handle is the first field of the Python object."""
    handle = ctypes.c_void_p.from_address(id(producer) + object.__basicsize__)
    raise_error = ctypes.CDLL(cimpl.__file__).rd_kafka_test_fatal_error
    assert raise_error(handle, KafkaError.OUT_OF_ORDER_SEQUENCE_NUMBER, b"on purpose") == 0


@pytest.mark.parametrize("when", ["idle", "before a batch", "with a batch"])
def test_a_fatal_error_fails_the_batch_without_blame_and_replaces_the_producer(when, kafka, topic, stack):
    properties = {"bootstrap.servers": kafka.bootstrap}
    topics = stack.enter_context(closing(Topics(properties)))
    publisher = stack.enter_context(closing(PlainPublisher(properties, topics, lambda: True, lambda: None)))
    wait_for(lambda: topics.get(topic))

    def send(value):
        publisher.send([Flight(None, topic, 0, iter([(b"k", value, [])]), 1, 1)])

    def step():
        publisher.wait(0.01)
        return publisher.landed()

    def failures():
        return [flight.failure and flight.failure.fault for flight in wait_for(step)]

    send(b"1")
    assert failures() == [None]
    broken = publisher._producer
    if when == "with a batch":
        send(b"2")
    fail_fatally(broken.for_partition(topic, 0))
    if when == "before a batch":
        send(b"2")
    if when != "idle":
        assert failures() == ["partition"]
    wait_for(lambda: not step() and publisher._producer is not broken, "a new producer")
    send(b"3")
    assert failures() == [None]
    assert [n for n in payloads(kafka, topic) if n != 2] == [1, 3]  # a failed batch may have landed all the same


def test_a_flight_is_not_delivered_while_there_is_no_producer(kafka, topic, stack, tmp_path):
    working = {"bootstrap.servers": kafka.bootstrap}
    broken = working | {"sasl.username": "u", "sasl.password.file": str(tmp_path / "gone"), "socket.timeout.ms": "100"}
    topics = stack.enter_context(closing(Topics(working)))
    publisher = stack.enter_context(closing(PlainPublisher(broken, topics, lambda: True, lambda: None)))
    wait_for(lambda: topics.get(topic))
    publisher.send([Flight(None, topic, 0, iter([(b"k", b"1", [])]), 1, 1)])
    [flight] = wait_for(lambda: publisher.wait(0.01) and publisher.landed())
    assert "gone cannot be read" in flight.failure.error
    assert kafka.count(topic) == 0
