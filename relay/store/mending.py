"""The queries with which an operator mends a worker or an inbox."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from relay.store.queries import Caller


class RecordPlace(NamedTuple):
    group: str
    topic: str
    partition: int
    offset: int


def scope_of(group: str, topic: str) -> str:
    return f"{group}/{topic}"


def take_back(caller: Caller, id: UUID) -> int:
    return int(caller.call("take_back", id=id)[0][0])


def ask_to_skip(caller: Caller, record: RecordPlace) -> None:
    caller.call("skip", **_named(record))


def is_skip_waiting(caller: Caller, record: RecordPlace, withdraws: bool = False) -> bool:
    return bool(caller.call("is_skip_waiting", **_named(record), withdraws=withdraws)[0][0])


def forget_ids(
    caller: Caller, scope: str, id: str | None, since: datetime | None, until: datetime, dry_run: bool
) -> Iterator[int]:
    """Yields each step's count."""
    given, reached = {"scope": scope, "id": id, "since": since, "until": until, "dry_run": dry_run}, None
    while True:
        [(reached, count)] = caller.call("forget_ids", **given, reached=reached)
        yield count
        if reached is None:
            return


def reopen_versions(caller: Caller, scope: str) -> None:
    reached = None
    while (reached := caller.call("reopen_versions", scope=scope, reached=reached)[0][0]) is not None:
        pass


def _named(record: RecordPlace) -> dict[str, object]:
    return {"scope": scope_of(record.group, record.topic), "partition": record.partition, "offset": record.offset}
