"""What the pipeline asks of a publisher."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from relay.failure import Failure

T = TypeVar("T")
Header = tuple[str, str | bytes | None]
Record = tuple[bytes | None, bytes | None, list[Header]]  # key, value, headers


@dataclass(slots=True)
class Flight(Generic[T]):
    """Records for one partition, which Kafka appends whole or not at all, from hand-over until the outcome is known."""

    tag: T
    topic: str
    partition: int
    records: Iterator[Record]
    count: int
    bytes: int
    failure: Failure | None = None  # set beforehand, it keeps the flight from being sent


class Publisher(Protocol[T]):
    """Use it from one thread, and never have two flights on their way to one partition."""

    @property
    def flights(self) -> Collection[Flight[T]]:
        """Those that were sent and have not been returned by `landed`."""

    @property
    def is_ready(self) -> bool:
        """Whether it takes another round now."""

    @property
    def slowness(self) -> str | None:
        """Why flights are taking long, if they are."""

    @property
    def unanswered_for(self) -> float:
        """The seconds for which a broker that throttles may yet take records that it has not answered for."""

    def send(self, flights: Iterable[Flight[T]]) -> None: ...

    def wait(self, timeout: float) -> None:
        """Lets the flights proceed, until all have landed or the timeout. Call it now and then with none, too."""

    def landed(self) -> list[Flight[T]]:
        """Each has a failure, unless Kafka has acknowledged every one of its records."""

    def overdue(self) -> list[Flight[T]]: ...

    def abandon(self, failure: Failure) -> None:
        """Fails every flight that has no outcome yet, and sends no more of it."""

    def close(self) -> None: ...
