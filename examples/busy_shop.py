"""A shop that keeps trading and has a few troubles, so that `relay web` has something to show."""

import math
import os
import threading
import time
from itertools import count
from random import Random
from typing import Any

import psycopg

import relay

SCHEMA = """
CREATE TABLE IF NOT EXISTS customers (name text PRIMARY KEY, orders integer NOT NULL);
SELECT relay.create_queue('invoices', retry_max => '20 seconds');
SELECT relay.create_queue('emails', max_attempts => 2);
SELECT relay.create_queue('reports');
SELECT relay.capture('customers', 'reports', '{name,orders}');
SELECT relay.schedule('sales-report', '* * * * *', 'reports', '{"report": "sales"}');
SELECT relay.schedule('stocktaking', '0 3 * * 1', 'reports', '{"report": "stock"}', 'Europe/Berlin');
"""
URL = os.environ["DATABASE_URL"]
VAT = {"DE": 0.19, "FR": 0.2}

worker = relay.Worker(URL)
inbox = relay.Inbox(URL, kafka={"bootstrap.servers": os.environ["KAFKA_BOOTSTRAP_SERVERS"]}, group="loyalty")


@worker.handler("invoices")
def invoice(tx: Any, message: relay.Message) -> None:
    if message.payload["country"] not in VAT:
        raise LookupError(f"no VAT rate for {message.payload['country']}")


@worker.handler("emails")
def email(tx: Any, message: relay.Message) -> None:
    if "@" not in message.payload["to"]:
        raise ValueError("the address has no @")


@worker.handler("reports")
def report(tx: Any, message: relay.Message) -> None:
    time.sleep(0.02)


@inbox.handler("shop.orders")
def count_order(tx: Any, message: relay.Message) -> None:
    tx.execute(
        "INSERT INTO customers AS c VALUES (%s, 1) ON CONFLICT (name) DO UPDATE SET orders = c.orders + 1",
        [message.key or "unknown"],
    )


def make_trouble(tx: Any) -> None:
    """A stuck key, a mistyped queue and a dead message."""
    for order, country in enumerate(["Atlantis", "DE", "DE", "FR"], 1):
        payload = {"order": order, "country": country, "lines": [{"item": "kettle", "count": 1, "price": 39.9}]}
        relay.send(tx, "invoices", payload, key="customer-7", headers={"source": "checkout"})
    for order in range(5, 17):
        relay.send(tx, "ordres", {"event": "placed", "order": order}, key=f"customer-{order}")
    relay.send(tx, "emails", {"to": "example.com", "template": "welcome"})


def trade(conn: Any) -> None:
    random = Random(1)
    for order in count(100):
        key = f"customer-{random.randrange(20, 200)}"
        with conn.transaction():
            relay.send(conn, "orders", {"event": "placed", "order": order, "total": random.randrange(5, 200)}, key=key)
            if random.random() < 0.6:
                relay.send(conn, "invoices", {"order": order, "country": random.choice(list(VAT))}, key=key)
            if random.random() < 0.2:
                relay.send(conn, "emails", {"to": f"{key}@example.com", "template": "review"}, delay=15)
        time.sleep(1 / (6 + 4 * math.sin(time.time() / 7)))


if __name__ == "__main__":
    with psycopg.connect(URL, autocommit=True) as conn:
        with conn.transaction():
            conn.execute(SCHEMA)
            make_trouble(conn)
        for receiver in (worker, inbox):
            threading.Thread(target=receiver.run, daemon=True).start()
        trade(conn)
