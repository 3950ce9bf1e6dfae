"""A relay's membership, its lanes, and what it knows of its queues' topics."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import NamedTuple
from uuid import UUID

from relay.store import schema
from relay.store.queries import Caller, array, as_json
from relay.trouble import Trouble

LANES = 60  # of each queue, as in relay.in_lanes()


class Member(NamedTuple):
    id: UUID
    routes: tuple[str, ...]
    is_able: bool


class Claim(NamedTuple):
    """Lanes are sets of bits."""

    queue: str
    wanted: int
    busy: int


class Destination(NamedTuple):
    queue: str
    topic: str
    delivery: str
    reason: str
    is_compacted: bool | None


def join(caller: Caller, me: UUID, name: str, routes: list[str], lease: timedelta) -> None:
    caller.call("add_member", me=me, name=name, routes=routes, lease=lease)


def renew(
    caller: Caller, me: UUID, lease: timedelta, reaches_kafka: bool, is_able: bool, troubles: Sequence[Trouble]
) -> tuple[Member, ...]:
    """Returns all members, in one order for every relay."""
    told = as_json([asdict(trouble) for trouble in troubles])
    rows = caller.call(
        "renew_member",
        me=me,
        version=schema.VERSION,
        lease=lease,
        reaches_kafka=reaches_kafka,
        is_able=is_able,
        troubles=told,
    )
    return tuple(Member(id, tuple(routes), is_able) for id, routes, is_able in rows)


def leave(caller: Caller, me: UUID) -> None:
    caller.call("leave", me=me)


def claim_lanes(caller: Caller, me: UUID, claims: Sequence[Claim]) -> dict[str, int]:
    """Returns the wanted lanes that the relay now holds, by queue."""
    queues, wanted, busy = zip(*claims, strict=True)
    return dict(caller.call("claim_lanes", me=me, queues=list(queues), wanted=array(wanted), busy=array(busy)))


def note_destinations(caller: Caller, destinations: Sequence[Destination]) -> None:
    caller.call("note_destinations", destinations=as_json([each._asdict() for each in destinations]))


def used_queues(caller: Caller, after: str, most: int) -> list[str]:
    return [queue for (queue,) in caller.call("used_queues", after=after, most=most)]
