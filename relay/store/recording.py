"""What a relay writes about Kafka's answers. None of it takes effect once the relay has lost its membership."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import NamedTuple
from uuid import UUID

from relay.config.model import Retry
from relay.failure import Failure
from relay.store.queries import Caller, array

NOT_KEPT = timedelta(0)


class Receipt(NamedTuple):
    queue: str
    runs: list[tuple[int, int]]  # the first and last number of each
    keep: timedelta


class Failed(NamedTuple):
    queue: str
    seq: int
    failure: Failure


class RecordedFailures(NamedTuple):
    dead: list[int]
    locked: list[int]  # another transaction has these rows, so their failures could not be written


def receipt_columns(receipts: Sequence[Receipt]) -> dict[str, object]:
    return {
        "queues": [receipt.queue for receipt in receipts],
        "seqs": [f"{{{','.join(f'[{first},{last}]' for first, last in receipt.runs)}}}" for receipt in receipts],
        "counts": array(sum(last - first + 1 for first, last in receipt.runs) for receipt in receipts),
        "keep_seconds": array(receipt.keep.total_seconds() for receipt in receipts),
    }


def record_deliveries(
    caller: Caller, me: UUID, receipts: Sequence[Receipt], pending: Collection[tuple[str, int]] = ()
) -> bool:
    """They replace the pending receipts, each named by its transactional id and token. False if no longer a member."""
    ids, tokens = [id for id, _ in pending], array(token for _, token in pending)
    return bool(caller.call("record_deliveries", me=me, **receipt_columns(receipts), ids=ids, tokens=tokens))


def record_failures(caller: Caller, me: UUID, failed: Sequence[Failed], retry: Retry) -> RecordedFailures | None:
    """None if the relay is no longer a member."""
    rows = caller.call(
        "record_failures",
        me=me,
        queues=[each.queue for each in failed],
        seqs=array(each.seq for each in failed),
        faults=[each.failure.fault for each in failed],
        causes=[each.failure.cause.value for each in failed],
        errors=[each.failure.error for each in failed],
        initial=retry.initial,
        maximum=retry.max,
        max_attempts=retry.max_attempts,
    )
    return RecordedFailures(*rows[0]) if rows else None
