"""The queries of workers and inboxes, apart from those inside a handler's transaction."""

import json
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from relay.store.queries import Caller, as_json

LEASE_LOST, NOT_A_PULL_QUEUE, TRANSACTION_ENDED = "RL001", "RL002", "RL004"


class Leased(NamedTuple):
    id: str
    key: str | None
    value: bytes | None
    headers: str | None
    attempts: int
    lease_token: str
    lease_seconds: float
    age: float  # since it was due
    lapses: int
    key_bytes: bytes | None


class Ending(StrEnum):
    """Of a job, and so of its messages' leases. Only `failed` counts toward max_attempts."""

    done = "done"
    failed = "failed"
    conflicted = "conflicted"  # with another transaction, which PostgreSQL let through instead
    cut_off = "cut_off"  # from the database
    interrupted = "interrupted"  # by a stop
    not_begun = "not_begun"


class LeaseEnding(NamedTuple):
    token: str
    ending: Ending
    error: str | None = None
    traceback: str | None = None


class News(NamedTuple):
    """What a heartbeat learns."""

    declared: Sequence[str] = ()  # of its queues
    frozen: Sequence[int] = ()  # receivers that have gone silent with a transaction open
    skips: Sequence[Sequence[Any]] = ()  # the topic, partition and offset of each record to set aside


def token_array(tokens: Iterable[str]) -> str:
    return f"{{{','.join(tokens)}}}"


def receive(caller: Caller, queue: str, most: int, budget: int, takes_suspect: bool) -> list[Leased]:
    rows = caller.call("receive", queue=queue, most=most, budget=budget, takes_suspect=takes_suspect)
    return list(map(Leased._make, rows))


def wait_for_sends(caller: Caller, last_seq: int, quiet: float, timeout: float) -> int:
    """Returns the sequence's last number."""
    return int(caller.call("wait_for_sends", last_seq=last_seq, quiet=quiet, timeout=timeout)[0][0] or 0)


def keep_leases(caller: Caller, tokens: Iterable[str]) -> set[str]:
    """Returns those that are lost."""
    return {token for (token,) in caller.call("keep_leases", tokens=token_array(tokens))}


def announce_alone(caller: Caller, token: str) -> None:
    caller.call("announce_alone", token=token)


def end_leases(caller: Caller, endings: Sequence[LeaseEnding]) -> set[str]:
    """Returns the tokens whose rows were locked."""
    return {token for (token,) in caller.call("end_leases", endings=as_json(endings))}


def report(caller: Caller, number: int, patience: float, about: Mapping[str, object]) -> News:
    [(news,)] = caller.call("report_receiver", number=number, patience=patience, report=as_json(about))
    return News(**json.loads(news))


def leave(caller: Caller, number: int) -> None:
    caller.call("remove_receiver", number=number)


def end_transactions(caller: Caller, receiver: int, job: int | None = None) -> int:
    """Of one job, or of all. Returns how many."""
    return int(caller.call("end_transactions", receiver=receiver, job=job)[0][0])


def aside_queue(caller: Caller, scope: str) -> str:
    return str(caller.call("aside_queue", scope=scope)[0][0])


def note_start(
    caller: Caller, scope: str, partition: int, record: str, id: str | None, takes_suspect: bool
) -> int | None:
    """Returns how often the partition was taken up at this record before, or None for a duplicate."""
    given = {"scope": scope, "partition": partition, "record": record, "id": id, "takes_suspect": takes_suspect}
    before: int | None = caller.call("note_start", **given)[0][0]
    return before


def clear_start(caller: Caller, scope: str, partition: int) -> None:
    caller.call("note_start", scope=scope, partition=partition, record=None, id=None, takes_suspect=False)


class Aside(NamedTuple):
    scope: str
    partition: int
    offset: int
    place: str
    keep: float
    queue: str | None  # None for the scope's own
    key: bytes | None
    value: bytes
    headers: str
    error: str | None
    traceback: str | None


def set_aside(caller: Caller, record: Aside) -> None:
    caller.call("set_aside", **record._asdict())
