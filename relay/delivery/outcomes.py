"""What Kafka has answered, gathered until it is recorded. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from relay.config.model import Retry
from relay.delivery.buffer import seq_of
from relay.delivery.queues import Queue, Queues
from relay.delivery.rounds import Parcel
from relay.failure import Cause, Failure
from relay.kafka.publisher import Flight, Pending
from relay.store.recording import Failed, Receipt

_RECEIPT_RUNS = 256  # so that a receipt stays in its row


@dataclass
class Outcomes:
    delivered: dict[Queue, list[int]] = field(default_factory=dict)
    failed: dict[Queue, list[tuple[int, Failure]]] = field(default_factory=dict)
    pending: set[Pending] = field(default_factory=set)  # the pending receipts that these deliveries replace
    rows: int = 0
    bytes: int = 0

    def land(self, flight: Flight[Parcel], queues: Queues) -> set[Queue]:
        """Gives the answer to the buffers. Returns the queues in which it is a message's failure."""
        parcel, failure, blamed = flight.tag, flight.failure, set()
        if flight.pending:
            self.pending.add(flight.pending)
        for queue, batch in parcel.parts:
            if failure is None:
                queue.buffer.succeed(batch)
                self.delivered.setdefault(queue, []).extend(map(seq_of, batch.rows))
                self.rows += len(batch.rows)
                self.bytes += batch.bytes
            elif failure.cause is Cause.taken_back:
                queue.buffer.take_back(batch)
                queues.note_rows(queue)
            elif (seq := queue.buffer.fail(batch, failure, flew_alone=len(parcel.parts) == 1)) is not None:
                self.failed.setdefault(queue, []).append((seq, failure))
                self.rows += 1
                blamed.add(queue)
            else:
                queues.note_rows(queue)  # the batch waits again, in pieces
        return blamed

    def receipts(self) -> list[Receipt]:
        return receipts_of(self.delivered)

    def failures(self) -> dict[Retry, list[Failed]]:
        by_policy: dict[Retry, list[Failed]] = {}
        for queue, failures in self.failed.items():
            by_policy.setdefault(queue.route.retry, []).extend(Failed(queue.name, *each) for each in failures)
        return by_policy

    def forget(self) -> None:
        """Call it once they are recorded, and when no fetch is under way that could still see them as they were."""
        for queue, seqs in self.delivered.items():
            queue.buffer.forget(seqs)
        for queue, failures in self.failed.items():
            queue.buffer.forget(seq for seq, _ in failures)


def receipts_of(delivered: Mapping[Queue, list[int]]) -> list[Receipt]:
    return [
        Receipt(queue.name, runs, queue.route.keep_delivered)
        for queue, seqs in delivered.items()
        for runs in cut_into_receipts(seqs)
    ]


def cut_into_receipts(seqs: list[int]) -> list[list[tuple[int, int]]]:
    """The numbers as runs, in groups that fit a receipt."""
    runs = runs_of(sorted(seqs))
    return [runs[start : start + _RECEIPT_RUNS] for start in range(0, len(runs), _RECEIPT_RUNS)]


def runs_of(ordered: list[int]) -> list[tuple[int, int]]:
    """The first and the last of each run of numbers."""
    if ordered[-1] - ordered[0] == len(ordered) - 1:  # a drain's usual case
        return [(ordered[0], ordered[-1])]
    gaps = [(before, after) for before, after in pairwise(ordered) if after != before + 1]
    firsts, lasts = [ordered[0], *(after for _, after in gaps)], [*(before for before, _ in gaps), ordered[-1]]
    return list(zip(firsts, lasts, strict=True))
