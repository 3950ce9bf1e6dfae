"""What one run of a receiver consists of, apart from where its messages come from."""

import secrets
import time
from collections.abc import Callable, Mapping
from typing import Concatenate

from relay.errors import SchemaError
from relay.receivers.attempt import Attempts, OnError
from relay.receivers.databases.base import Database
from relay.receivers.job import Job
from relay.receivers.keeper import Keeper
from relay.receivers.pools import Pools
from relay.receivers.slots import Slots
from relay.store import schema
from relay.store.errors import describe, is_transient
from relay.store.queries import Caller
from relay.store.retrying import log_error, retrying

_SCHEMA_CHECK_GAP = 2
_NO_CONNECTION_SHOWN_FOR = 12
_LOWEST_NUMBER = 2**30  # applications' own advisory locks mostly have small keys


class Parts:
    def __init__(
        self,
        database: Database,
        concurrency: int,
        on_error: OnError | None,
        patience: float,
        about: Callable[[Parts], Mapping[str, object]],
        is_stopping: Callable[[], bool],
    ) -> None:
        number = _LOWEST_NUMBER + secrets.randbelow(_LOWEST_NUMBER)
        self.database = database
        self.is_stopping = is_stopping
        self.attempts = Attempts(database, number, on_error)
        self.keeper = Keeper(database, number, patience, lambda: about(self))
        self.slots = Slots(database, self.attempts, Pools(concurrency), self._on_abandon)
        self._check_schema_at = 0.0
        self._no_connection = ("", 0.0)

    @property
    def why_no_connection(self) -> str | None:
        """Why handlers have lately not got their transactions."""
        why, until = self._no_connection
        return why if time.monotonic() < until else None

    def note_no_connection(self, error: BaseException) -> None:
        log_error(error)
        self._no_connection = describe(error), time.monotonic() + _NO_CONNECTION_SHOWN_FOR

    def patiently[**P, T](
        self, query: Callable[Concatenate[Caller, P], T], *arguments: P.args, **named: P.kwargs
    ) -> T | None:
        """Runs a query through an outage, or once the schema can be used. None if told to stop first."""

        def call() -> T:
            self.check_schema()
            try:
                return query(self.database, *arguments, **named)
            except Exception as error:
                if not is_transient(error):  # a migration since the last check may be the cause
                    self._check_schema_at = 0
                    self.check_schema()
                raise

        def is_waited_for(error: BaseException) -> bool:
            return isinstance(error, SchemaError) or is_transient(error)

        try:
            return call()
        except Exception as error:  # often just a connection that was closed while idle, which is not worth a word
            if not is_waited_for(error):
                raise
        return retrying(is_waited_for, stop=lambda _: self.is_stopping(), retry_error_callback=lambda _: None)(call)

    def check_schema(self) -> None:
        if time.monotonic() >= self._check_schema_at:
            schema.require(self.database)
            self._check_schema_at = time.monotonic() + _SCHEMA_CHECK_GAP

    def _on_abandon(self, job: Job) -> None:
        self.keeper.end_transaction(job)
        if not job.handler.is_async and (make_room := job.make_room):
            make_room()
