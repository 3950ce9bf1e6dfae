"""Lets the parts of a relay take turns on one connection while their database is not busy."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from relay.config.model import Database
from relay.store.retrying import Persistence
from relay.store.session import Session

# Whoever has waited this long for a query of another takes a connection of its own. A fetch waits for messages, so
# it is given longer.
_PATIENCE, _PATIENCE_WITH_A_FETCH = 0.75, 2


class Connections:
    """While the database is busy, each part has a connection to itself. Afterwards all but one are closed."""

    def __init__(self, database: Database, is_busy: Callable[[], bool]) -> None:
        self.database = database
        self._is_busy = is_busy
        self._changed = threading.Condition()
        self._free: dict[object, Session] = {}  # by who had it last
        self._awaited_until: dict[object, float] = {}  # by who has one now
        self._is_closed = False

    def borrow(self, borrower: object, patience: float, is_bulky: bool) -> Session:
        with self._changed:
            while not self._is_busy() and (left := max(self._awaited_until.values(), default=0) - time.monotonic()) > 0:
                self._changed.wait(left)
            self._awaited_until[borrower] = time.monotonic() + patience
            is_busy = self._is_busy()
            session = self._free.pop(borrower, None)
            if session is None:
                session = self._free.popitem()[1] if self._free and not is_busy else Session(self.database)
        session.is_bulky = is_bulky and is_busy
        return session

    def give_back(self, borrower: object, session: Session) -> None:
        with self._changed:
            del self._awaited_until[borrower]
            if not self._is_busy():
                self._close_free()
            self._free[borrower] = session
            if self._is_closed:
                self._close_free()
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._close_free()

    def _close_free(self) -> None:
        while self._free:
            self._free.popitem()[1].close()


class SharedSession(Session):
    """A session that borrows a connection for each call."""

    def __init__(
        self,
        connections: Connections,
        persistence: Persistence | None = None,
        is_bulky: bool = False,
        fetches: bool = False,
    ) -> None:
        super().__init__(connections.database, persistence, is_bulky=is_bulky)
        self._connections = connections
        self._patience = _PATIENCE_WITH_A_FETCH if fetches else _PATIENCE
        self._borrowed: Session | None = None

    def call(self, name: str, /, **parameters: object) -> list[Any]:
        return self._borrowing(lambda session: session.call(name, **parameters))

    def call_for_many_rows(self, name: str, /, **parameters: object) -> Callable[[], list[Any]]:
        return self._borrowing(lambda session: session.call_for_many_rows(name, **parameters))

    @contextmanager
    def in_one_turn(self) -> Iterator[Session]:
        if self._borrowed:
            yield self._borrowed
            return
        session = self._borrowed = self._connections.borrow(self, self._patience, self.is_bulky)
        try:
            yield session
        finally:
            self._borrowed = None
            self._connections.give_back(self, session)

    def _borrowing[T](self, use: Callable[[Session], T]) -> T:
        def attempt() -> T:
            with self.in_one_turn() as session:
                return use(session)

        return self._persistence(attempt) if self._persistence else attempt()
