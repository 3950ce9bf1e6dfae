"""Keeps the transactional publisher's ids and pending receipts in the database."""

import threading
from collections.abc import Callable, Collection, Sequence
from uuid import UUID

from relay.delivery.buffer import seq_of
from relay.delivery.outcomes import receipts_of
from relay.delivery.queues import Queue
from relay.delivery.rounds import Parcel
from relay.kafka.ledger import Doubt, Identity, Marker
from relay.kafka.publisher import Pending
from relay.store import transactions
from relay.store.recording import Receipt
from relay.store.session import Session


def receipts_of_parcels(parcels: Sequence[Parcel]) -> list[Receipt]:
    seqs: dict[Queue, list[int]] = {}
    for parcel in parcels:
        for queue, batch in parcel.parts:
            seqs.setdefault(queue, []).extend(map(seq_of, batch.rows))
    return receipts_of(seqs)


class DatabaseLedger[T]:
    """Its callers take turns on one connection, which opens only if a route needs transactions."""

    def __init__(
        self,
        me: UUID,
        session: Session,
        id_prefix: str,
        receipts: Callable[[Sequence[T]], list[Receipt]],
        is_of_log: bool = False,
    ) -> None:
        self._me = me
        self._session = session
        self._id_prefix = id_prefix
        self._receipts = receipts
        self._is_of_log = is_of_log
        self._turn = threading.Lock()
        self.ids: list[str] = []  # that it has claimed

    def claim(self, cluster: str, instead_of: Identity | None) -> Identity | None:
        old = instead_of.transactional_id if instead_of else None
        with self._turn:
            claimed = transactions.claim_id(self._session, self._me, cluster, self._id_prefix, old)
        if claimed is None:
            return None
        self.ids.append(claimed[0])
        return Identity(*claimed)

    def write_pending(self, transactional_id: str, marker: Marker, tags: Sequence[T]) -> bool:
        receipts = self._receipts(tags)
        with self._turn:
            return transactions.write_pending(
                self._session, self._me, transactional_id, *marker, receipts, self._is_of_log
            )

    def drop_pending(self, pending: Pending) -> None:
        with self._turn:
            transactions.drop_pending(self._session, self._me, *pending)

    def doubts(self, queues: Collection[str]) -> list[Doubt]:
        with self._turn:
            found = transactions.in_doubt(self._session, queues)
        return [
            Doubt(each.transactional_id, each.cluster, Marker(each.group, each.topics, each.token)) for each in found
        ]

    def resolve(self, doubt: Doubt, is_committed: bool) -> None:
        with self._turn:
            transactions.resolve(self._session, doubt.transactional_id, doubt.marker.token, is_committed)

    def close(self) -> None:
        def close_in_turn() -> None:
            with self._turn:
                self._session.close()

        threading.Thread(target=close_in_turn, daemon=True).start()
