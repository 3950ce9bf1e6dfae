"""What the pipeline asks of a publisher."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from relay.failure import Failure
from relay.trouble import Trouble

Place = tuple[str, int]  # a topic and a partition
Header = tuple[str, str | bytes | None]
Record = tuple[bytes | None, bytes | None, list[Header]]  # key, value, headers

OVERDUE_AFTER = 2  # from then on, the cluster is asked whether a flight can land at all
SLOW_AFTER = 5
MOST_BYTES_IN_FLIGHT = 24 * 2**20
# Giving up on a flight means sending it again, so it gets the time that its bytes take on a link this slow.
SLOW_LINK_BYTES_A_SECOND = 50_000


class Pending(NamedTuple):
    """Names a receipt that was written before its transaction began."""

    transactional_id: str
    token: int


@dataclass(slots=True)
class Flight[T]:
    """Records for one partition, which Kafka appends whole or not at all, from hand-over until the outcome is known."""

    tag: T
    topic: str
    partition: int
    records: Iterator[Record]
    count: int
    bytes: int
    is_suspect: bool = False  # it has failed before, or is part of a batch that has
    failure: Failure | None = None
    pending: Pending | None = None  # if a transaction delivered it, the pending receipt to replace


class Publisher[T](Protocol):
    """Use it from one thread, and never have two flights on their way to one partition."""

    @property
    def flights(self) -> Collection[Flight[T]]:
        """Those that were sent and have not been returned by `landed`."""

    @property
    def is_ready(self) -> bool:
        """Whether it takes another round now."""

    @property
    def trouble(self) -> Trouble | None:
        """Why flights are taking long, if they are."""

    @property
    def unanswered_for(self) -> float:
        """The seconds for which a broker that throttles may yet take records that it has not answered for."""

    def send(self, flights: Iterable[Flight[T]]) -> None: ...

    def wait(self, timeout: float) -> bool:
        """Lets the flights proceed. False if that needs no waiting here, since news will come by itself."""

    def landed(self) -> list[Flight[T]]:
        """Each has a failure, unless Kafka has acknowledged every one of its records."""

    def overdue(self) -> list[Flight[T]]: ...

    def take_back(self) -> None:
        """Sends no more of any flight that has no outcome yet."""

    def rest(self) -> None:
        """Lets go of its idle clients, until the next round needs them."""

    def close(self) -> None: ...
