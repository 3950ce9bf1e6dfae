"""One invitation for each attendee, so that one bad address holds up nobody else."""

import os
from typing import Any

import relay

SCHEMA = """
CREATE TABLE meetings (id serial PRIMARY KEY, title text);
CREATE TABLE invitations (meeting integer REFERENCES meetings, attendee text);
SELECT relay.create_queue('invitations');
"""
worker = relay.Worker(os.environ["DATABASE_URL"])


def schedule(tx: Any, title: str, attendees: list[str]) -> None:
    [(meeting,)] = tx.execute("INSERT INTO meetings (title) VALUES (%s) RETURNING id", [title])
    relay.send_many(tx, [relay.Outgoing("invitations", {"meeting": meeting, "attendee": name}) for name in attendees])


@worker.handler("invitations")
async def invite(tx: Any, message: relay.Message) -> None:
    await tx.execute("INSERT INTO invitations VALUES (%(meeting)s, %(attendee)s)", message.payload)


if __name__ == "__main__":
    worker.run()
