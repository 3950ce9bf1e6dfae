"""What Kafka has answered, gathered until it is recorded. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from relay.delivery.backlog import seq_of
from relay.delivery.queues import Queue, Queues
from relay.delivery.rounds import Parcel
from relay.failure import Failure
from relay.store.recording import Receipt

_RECEIPT_SPAN = 65_536  # the table's own limit: the last number is less than this above the first
_RECEIPT_RUNS = 256  # so that a receipt stays in its row


@dataclass
class Outcomes:
    delivered: dict[Queue, list[int]] = field(default_factory=dict)
    failed: dict[Queue, list[tuple[int, Failure]]] = field(default_factory=dict)
    rows: int = 0
    bytes: int = 0

    def land(self, parcel: Parcel, failure: Failure | None, queues: Queues) -> set[Queue]:
        """Gives the answer to the backlogs. Returns the queues in which it is a message's failure."""
        blamed = set()
        for queue, batch in parcel.parts:
            if failure is None:
                queue.backlog.succeed(batch)
                self.delivered.setdefault(queue, []).extend(map(seq_of, batch.rows))
                self.rows += len(batch.rows)
                self.bytes += batch.bytes
            elif (seq := queue.backlog.fail(batch, failure, flew_alone=len(parcel.parts) == 1)) is not None:
                self.failed.setdefault(queue, []).append((seq, failure))
                self.rows += 1
                blamed.add(queue)
            else:
                queues.note_rows(queue)  # the batch waits again, in pieces
        return blamed

    def receipts(self) -> list[Receipt]:
        return [
            Receipt(queue.name, runs, queue.route.keep_delivered)
            for queue, seqs in self.delivered.items()
            for runs in cut_into_receipts(seqs)
        ]

    def forget(self) -> None:
        """Call it once they are recorded, and when no fetch is under way that could still see them as they were."""
        for queue, seqs in self.delivered.items():
            queue.backlog.forget(seqs)
        for queue, failures in self.failed.items():
            queue.backlog.forget(seq for seq, _ in failures)


def cut_into_receipts(seqs: list[int]) -> Iterator[list[tuple[int, int]]]:
    """The numbers as runs, each a first and a last, in groups that fit a receipt."""
    ordered = sorted(seqs)
    first = last = lowest = ordered[0]
    if ordered[-1] - first == len(ordered) - 1 < _RECEIPT_SPAN:  # a drain's usual case
        yield [(first, ordered[-1])]
        return
    runs: list[tuple[int, int]] = []
    for seq in ordered[1:]:
        is_too_far = seq - lowest >= _RECEIPT_SPAN
        if seq != last + 1 or is_too_far:
            runs.append((first, last))
            first = seq
            if is_too_far or len(runs) == _RECEIPT_RUNS:
                yield runs
                runs, lowest = [], seq
        last = seq
    yield [*runs, (first, last)]
