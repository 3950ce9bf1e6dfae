"""A welcome email through an outside service, which no rollback can call back."""

import os
from typing import Any
from urllib.request import Request, urlopen

import relay

SCHEMA = """
CREATE TABLE users (email text PRIMARY KEY);
SELECT relay.create_queue('welcome', max_attempts => 20);
"""
worker = relay.Worker(os.environ["DATABASE_URL"])


def sign_up(tx: Any, email: str) -> None:
    tx.execute("INSERT INTO users VALUES (%s)", [email])
    relay.send(tx, "welcome", {"to": email, "template": "welcome"})


@worker.handler("welcome", transactional=False)
def welcome(message: relay.Message) -> None:
    # A crash after the call repeats it. The message's id lets the service drop the repeat.
    headers = {"Idempotency-Key": str(message.id), "Content-Type": "application/json"}
    urlopen(Request(os.environ["MAIL_URL"], message.value, headers), timeout=10).close()


if __name__ == "__main__":
    worker.run()
