"""Heavy work after an upload: no transaction stays open while it runs, and its lease renews itself."""

import os
import zlib
from typing import Any

import relay

SCHEMA = """
CREATE TABLE photos (id serial PRIMARY KEY, original bytea, thumbnail bytea);
SELECT relay.create_queue('photos');
"""
worker = relay.Worker(os.environ["DATABASE_URL"], concurrency=2)


def upload(tx: Any, image: bytes) -> None:
    [(photo,)] = tx.execute("INSERT INTO photos (original) VALUES (%s) RETURNING id", [image])
    relay.send(tx, "photos", image, key=photo)


@worker.handler("photos", transactional=False)
def shrink(message: relay.LeasedMessage) -> None:
    thumbnail = zlib.compress(message.value or b"", 9)  # stands for minutes of work
    with message.ack() as tx:
        tx.execute("UPDATE photos SET thumbnail = %s WHERE id = %s", [thumbnail, message.key])


if __name__ == "__main__":
    worker.run()
