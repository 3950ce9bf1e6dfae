"""A trial that expires in 30 days, unless the customer pays first."""

import os
from datetime import timedelta
from typing import Any

import relay

SCHEMA = """
CREATE TABLE subscriptions (customer text PRIMARY KEY, plan text);
SELECT relay.create_queue('trials');
"""
worker = relay.Worker(os.environ["DATABASE_URL"])


def start(tx: Any, customer: str) -> None:
    tx.execute("INSERT INTO subscriptions VALUES (%s, 'trial')", [customer])
    relay.send(tx, "trials", {}, key=customer, delay=timedelta(days=30))


def pay(tx: Any, customer: str) -> None:
    relay.cancel(tx, queue="trials", key=customer)
    tx.execute("UPDATE subscriptions SET plan = 'paid' WHERE customer = %s", [customer])


@worker.handler("trials")
def expire(tx: Any, message: relay.Message) -> None:
    # cancel() is too late for a message that is already leased, hence the test of the plan.
    tx.execute("UPDATE subscriptions SET plan = 'expired' WHERE customer = %s AND plan = 'trial'", [message.key])


if __name__ == "__main__":
    worker.run()
