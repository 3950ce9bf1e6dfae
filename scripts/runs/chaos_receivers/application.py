"""The worker and the inbox under test. Each message's payload says how its handler behaves."""

import os
import time
from typing import Any

import relay

worker = relay.Worker(os.environ["DATABASE_URL"])
inbox = relay.Inbox(
    os.environ["DATABASE_URL"],
    {"bootstrap.servers": os.environ["BOOTSTRAP"], "session.timeout.ms": 4000, "heartbeat.interval.ms": 500},
    group="chaos",
)


@worker.handler("jobs", timeout=4)
@inbox.handler("events", timeout=4, retry_queue="later")
def handle(tx: Any, message: relay.Message) -> None:
    number, behaviour = message.payload
    tx.execute("INSERT INTO effects (number, key) VALUES (%s, %s)", [number, message.key])
    if behaviour == "crashes":
        os._exit(9)
    if behaviour == "raises" or (behaviour == "fails once" and message.attempts == 1):
        raise ValueError(behaviour)
    time.sleep({"hangs": 3600, "is slow": 2.5}.get(behaviour, 0))
