"""Transactional ids, and the receipts that are pending while a Kafka transaction is open."""

from collections.abc import Collection, Sequence
from typing import NamedTuple
from uuid import UUID, uuid4

from relay.store.queries import Caller
from relay.store.recording import Receipt, receipt_columns


class InDoubt(NamedTuple):
    transactional_id: str
    cluster: str
    group: str
    topics: list[str]
    token: int


def claim_id(caller: Caller, me: UUID, cluster: str, prefix: str, instead_of: str | None) -> tuple[str, str] | None:
    """The id and its group. None if the relay is no longer a member."""
    rows = caller.call("claim_transactional_id", me=me, claim=uuid4(), cluster=cluster, prefix=prefix, old=instead_of)
    return rows[0] if rows else None


def write_pending(
    caller: Caller,
    me: UUID,
    transactional_id: str,
    group: str,
    topics: list[str],
    token: int,
    receipts: Sequence[Receipt],
    is_of_log: bool = False,
) -> bool:
    """False if the relay is no longer a member."""
    marker = {"id": transactional_id, "group": group, "topics": topics, "token": token, "is_of_log": is_of_log}
    return bool(caller.call("write_pending", me=me, **marker, **receipt_columns(receipts)))


def drop_pending(caller: Caller, me: UUID, transactional_id: str, token: int) -> None:
    caller.call("drop_pending", me=me, id=transactional_id, token=token)


def in_doubt(caller: Caller, queues: Collection[str]) -> list[InDoubt]:
    return [InDoubt(*row) for row in caller.call("doubts", queues=list(queues))]


def resolve(caller: Caller, transactional_id: str, token: int, is_committed: bool) -> None:
    caller.call("resolve_doubt", id=transactional_id, token=token, is_committed=is_committed)
