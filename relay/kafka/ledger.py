"""What the transactional publisher asks of the database."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from relay.kafka.publisher import Pending


class Identity(NamedTuple):
    transactional_id: str
    group: str


class Marker(NamedTuple):
    """A transaction commits its token as this group's offset on partition 0 of each of its topics. So Kafka itself can
    say later whether that transaction was committed, for as long as one of those topics is there."""

    group: str
    topics: list[str]
    token: int


class Doubt(NamedTuple):
    """The last transaction of a relay that has gone."""

    transactional_id: str
    cluster: str
    marker: Marker


class Ledger[Tag](Protocol):
    """Any thread may call it. Each call lasts until the database has answered."""

    def claim(self, cluster: str, instead_of: Identity | None) -> Identity | None:
        """An id that nobody else has. None if the relay is no longer a member."""

    def write_pending(self, transactional_id: str, marker: Marker, tags: Sequence[Tag]) -> bool:
        """Durably. False if the relay is no longer a member."""

    def drop_pending(self, pending: Pending) -> None: ...

    def doubts(self, queues: Collection[str]) -> list[Doubt]: ...

    def resolve(self, doubt: Doubt, is_committed: bool) -> None: ...
