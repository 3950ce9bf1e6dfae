"""What the runs of the transfer and migration examples share."""

import runpy
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any

from confluent_kafka import TopicPartition
from confluent_kafka.cimpl import Consumer

from stack.kafka import Kafka
from stack.postgres import sql
from stack.process import Program, Server, wait_for

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(path: str) -> dict[str, Any]:
    return runpy.run_path(str(EXAMPLES / path))


class Receiver(Program):
    def __init__(self, path: str, *arguments: str, url: str, kafka: Kafka) -> None:
        environment = {"DATABASE_URL": url, "KAFKA_BOOTSTRAP_SERVERS": kafka.bootstrap}
        super().__init__(sys.executable, EXAMPLES / path, *arguments, port=None, **environment)


@contextmanager
def killing(servers: Sequence[Server], seed: int) -> Iterator[Counter[str]]:
    """Kills and restarts the servers at random while the block runs, each at least once."""
    random, done, kills = Random(seed), threading.Event(), Counter[str]()

    def kill() -> None:
        for round_number in range(1000):
            for server in random.sample(servers, len(servers)):
                if done.wait(random.uniform(0.5, 3)) and round_number:
                    return
                server.kill()
                kills[type(server).__name__] += 1
                server.start()

    with ThreadPoolExecutor(1) as thread:
        killer = thread.submit(kill)
        try:
            yield kills
        finally:
            done.set()
            killer.result()


def read_again(kafka: Kafka, receiver: Receiver, group: str, *topics: str) -> None:
    """Makes a group read its topics again from the start, and waits until it has."""
    receiver.stop()
    # A consumer with the receiver's own instance id takes its place at once, and so may commit for the group.
    consumer = Consumer(
        kafka.client_settings | {"group.id": group, "group.instance.id": group, "enable.auto.commit": False}
    )
    consumer.subscribe(list(topics))
    while not consumer.assignment():
        consumer.poll(0.1)
    consumer.commit(offsets=[TopicPartition(*place, 0) for place in kafka.ends(*topics)], asynchronous=False)
    consumer.close()
    receiver.start()
    kafka.wait_consumed(group, *topics)


def wait_read(url: str, timeout: float = 300) -> None:
    """Until a relay has read the database's log to its end, if it has a capture from the log."""
    [(mark,)] = sql(url, "SELECT relay.mark_log()")
    wait_for(lambda: sql(url, "SELECT relay.has_read_log(%s)", [mark]) != [(False,)], "the log to be read", timeout)


def report(checks: dict[str, bool], started: float, kills: Counter[str]) -> int:
    print(f"Faults: {dict(kills)}, in {time.monotonic() - started:.0f} s.")
    for claim, holds in checks.items():
        print(f"{'ok    ' if holds else 'FAILED'} {claim}")
    return 0 if all(checks.values()) else 1
