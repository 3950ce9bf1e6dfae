"""An order's steps. Each commits with its ack and with the next step's message, so work resumes where it failed."""

import os
from typing import Any

import relay

SCHEMA = """
CREATE TABLE steps (position serial, order_id text, step text);
SELECT relay.create_queue('orders.steps');
"""
STEPS = ["reserve", "charge", "ship"]
worker = relay.Worker(os.environ["DATABASE_URL"])


def place(tx: Any, order: str) -> None:
    relay.send(tx, "orders.steps", STEPS, key=order)


@worker.handler("orders.steps")
def advance(tx: Any, message: relay.Message) -> None:
    step, *rest = message.payload
    tx.execute("INSERT INTO steps (order_id, step) VALUES (%s, %s)", [message.key, step])
    if rest:
        relay.send(tx, "orders.steps", rest, key=message.key)


if __name__ == "__main__":
    worker.run()
