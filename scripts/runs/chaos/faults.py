"""The faults. Each one breaks something, waits, and mends it."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from random import Random
from threading import Event, Timer

import psycopg
from confluent_kafka import ElectionType, KafkaException

from runs.chaos.writers import LARGE, QUEUES
from stack.kafka import Kafka
from stack.late_proxy import Hold, LateProxy, Request
from stack.process import Server
from stack.proxy import Proxy

Fault = Callable[[Random], None]
LEASE = 3
_NO_QUOTA = 2**40


def kill(servers: Sequence[Server]) -> Fault:
    def fault(random: Random) -> None:
        server = random.choice(servers)
        server.kill()
        time.sleep(random.uniform(0, 2))
        server.start()

    return fault


def freeze(servers: Sequence[Server]) -> Fault:
    def fault(random: Random) -> None:
        server = random.choice(servers)
        server.freeze()
        time.sleep(random.uniform(0.5, 2 * LEASE))
        server.thaw()

    return fault


def cut(proxies: Sequence[Proxy]) -> Fault:
    def fault(random: Random) -> None:
        proxy = random.choice(proxies)
        proxy.refusing = True
        proxy.cut()
        time.sleep(random.random() ** 2 * 4)
        proxy.refusing = False

    return fault


def _deliver_late(proxies: Sequence[LateProxy], kind: Request, holds: list[Hold]) -> Fault:
    """It does not wait for the delivery, so that other faults happen meanwhile."""

    def fault(random: Random) -> None:
        cuts_sender, delay = random.random() < 0.7, random.uniform(LEASE, 6 * LEASE)
        for proxy in proxies:
            holds.append(hold := proxy.hold(Hold(kind, cuts_sender)))
            timer = Timer(delay, hold.is_released.set)
            timer.daemon = True
            timer.start()
        time.sleep(2 * LEASE)

    return fault


def _lock_rows(url: str) -> Fault:
    """An application that keeps locking some of the outbox's rows, as they come, and then lets them all go."""

    def fault(random: Random) -> None:
        mode, until = random.choice(("UPDATE", "SHARE", "KEY SHARE")), time.monotonic() + random.uniform(1, 3 * LEASE)
        lock = f"SELECT FROM relay.outbox WHERE seq %% %s = 0 FOR {mode} SKIP LOCKED"
        every = random.choice((1, 2, 7))
        with suppress(psycopg.OperationalError), psycopg.connect(url, connect_timeout=3) as connection:
            while time.monotonic() < until:
                connection.execute(lock, [every])
                time.sleep(0.05)

    return fault


def plan(
    url: str,
    postgres: Server,
    kafka: Kafka,
    relays: Sequence[Server],
    to_postgres: Sequence[Proxy],
    to_kafka: Sequence[LateProxy],
    holds: list[Hold],
) -> list[dict[str, Fault]]:
    """Lists of faults. The lists run at the same time, and each takes its faults one after another."""

    def change_leaders(random: Random) -> None:
        broker = random.choice(kafka.brokers)
        broker.stop(120)
        broker.start()
        time.sleep(2)
        with suppress(KafkaException, TimeoutError):
            kafka.admin.elect_leaders(ElectionType.PREFERRED).result(10)

    def lower_size_limit(random: Random) -> None:
        topic = random.choice(QUEUES)
        with suppress(KafkaException):
            kafka.configure_topic(topic, "max.message.bytes", LARGE * 2 // 3)
        time.sleep(random.uniform(1, 4))
        with suppress(KafkaException):
            raise_size_limit(kafka, topic)

    def throttle(random: Random) -> None:
        kafka.set_producer_quota("outbox-relay", random.choice((5_000, 50_000)))
        time.sleep(random.uniform(1, 4))
        kafka.set_producer_quota("outbox-relay", _NO_QUOTA)

    return [
        {"kill relay": kill(relays), "freeze relay": freeze(relays), "cut from PostgreSQL": cut(to_postgres)}
        | {"kill PostgreSQL": kill([postgres]), "freeze PostgreSQL": freeze([postgres])},
        {"kill broker": kill(kafka.brokers), "freeze broker": freeze(kafka.brokers), "cut from Kafka": cut(to_kafka)}
        | {"change leaders": change_leaders, "lower size limit": lower_size_limit, "throttle": throttle},
        {f"late {kind.name}": _deliver_late(to_kafka, kind, holds) for kind in Request},
        {"lock rows": _lock_rows(url)},
    ]


def raise_size_limit(kafka: Kafka, topic: str) -> None:
    kafka.configure_topic(topic, "max.message.bytes", 2**20)


def inflict(faults: dict[str, Fault], random: Random, tally: Counter[str], total: int, over: Event) -> None:
    """Shuffles rather than draws, so that even a short run has every kind."""
    while True:
        for name in random.sample(list(faults), len(faults)):
            if over.is_set():
                return
            if tally.total() >= total and tally[name]:
                if all(tally[other] for other in faults):
                    return
                continue
            faults[name](random)
            tally[name] += 1
            time.sleep(random.uniform(0.5, 2))
