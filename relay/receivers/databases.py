"""The databases that a Worker or an Inbox can be given, and the transactions that their handlers get.

Receivers run on threads. Where the database or the handler is asynchronous, each step is awaited on one event loop.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from functools import cached_property
from typing import Any, TypeVar

from psycopg_pool import AsyncConnectionPool, ConnectionPool
from pydantic import ValidationError

from relay.client.adapters import Parameters, Rows, aexecute, execute, lineage
from relay.config.model import Database as Address
from relay.errors import ConfigError
from relay.store.connection import connect_arguments, prepare_if_direct
from relay.store.queries import query
from relay.store.session import Session

T = TypeVar("T")


class Loop:
    """The application's event loop under `arun`, and otherwise one of our own, started when first needed."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def wait(self, awaitable: Awaitable[T]) -> T:
        async def run() -> T:
            return await awaitable

        with self._lock:
            if self.loop is None:
                self.loop = asyncio.new_event_loop()
                threading.Thread(target=self.loop.run_forever, name="relay-loop", daemon=True).start()
        return asyncio.run_coroutine_threadsafe(run(), self.loop).result()

    @contextmanager
    def enter(self, manager: AbstractAsyncContextManager[T]) -> Iterator[T]:
        with ExitStack() as stack:
            value = self.wait(manager.__aenter__())
            stack.push(lambda *raised: self.wait(manager.__aexit__(*raised)))
            yield value


class Database:
    """Subclasses give `begin` or `abegin` or both."""

    kinds: tuple[bool, ...] = (False,)  # whether the handlers that it can serve are asynchronous

    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def begin(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def abegin(self) -> AbstractAsyncContextManager[Any]:
        raise NotImplementedError

    def lend(self, connection: Any) -> AbstractContextManager[Any]:
        """What one handler call gets of the transaction."""
        return nullcontext(connection)

    def alend(self, connection: Any) -> AbstractAsyncContextManager[Any]:
        return nullcontext(connection)

    def close(self) -> None:
        """Closes what we opened ourselves."""

    @contextmanager
    def transaction(self, is_async: bool) -> Iterator["Transaction"]:
        with self.loop.enter(self.abegin()) if is_async else self.begin() as connection:
            yield Transaction(self, connection, is_async)

    def call(self, name: str, /, **parameters: object) -> Rows:
        """Runs a named query in a transaction of its own."""
        with self.transaction(self.kinds[0]) as transaction:
            transaction.query("read_committed")
            return transaction.query(name, **parameters)


class Transaction:
    def __init__(self, database: Database, connection: Any, is_async: bool) -> None:
        self._database, self._connection, self._is_async = database, connection, is_async

    def query(self, name: str, /, **parameters: object) -> Rows:
        return self.execute(query(name), parameters)

    def execute(self, sql: str, parameters: Parameters) -> Rows:
        if self._is_async:
            return self._database.loop.wait(aexecute(self._connection, sql, parameters))
        return execute(self._connection, sql, parameters)

    def run(self, handler: Callable[..., Any], message: object) -> None:
        async def lent() -> None:
            async with self._database.alend(self._connection) as tx:
                await handler(tx, message)

        if self._is_async:
            self._database.loop.wait(lent())
        else:
            with self._database.lend(self._connection) as tx:
                never_awaitable(handler(tx, message))


def never_awaitable(result: object) -> None:
    """An async function behind a plain decorator would otherwise be acked without having run."""
    if result is not None and isinstance(result, Awaitable):
        getattr(result, "close", lambda: None)()
        raise TypeError("the handler returned an awaitable: declare it, and any wrapper around it, with `async def`")


def _configure(connection: Any) -> None:
    prepare_if_direct(connection, *connection.execute(query("backend_pid")).fetchone())


async def _aconfigure(connection: Any) -> None:
    prepare_if_direct(connection, *await (await connection.execute(query("backend_pid"))).fetchone())


class _Psycopg(Database):
    kinds = (False, True)

    def __init__(self, loop: Loop, url: str, size: int) -> None:
        super().__init__(loop)
        try:
            self._address = Address(url=url)
        except ValidationError as error:
            raise ConfigError(f"db: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
        self._options: dict[str, Any] = {"min_size": 0, "max_size": size, "open": False, "timeout": 10}
        self._options |= {"kwargs": connect_arguments(self._address), "reconnect_timeout": 5}
        self._open_anew()

    def _open_anew(self) -> None:
        self._pool = ConnectionPool(**self._options, check=ConnectionPool.check_connection, configure=_configure)
        self._async_pool = AsyncConnectionPool(
            **self._options, check=AsyncConnectionPool.check_connection, configure=_aconfigure
        )
        self._sessions: dict[int, Session] = {}

    @contextmanager
    def begin(self) -> Iterator[Any]:
        self._pool.open()
        with self._pool.connection() as connection, connection.transaction():
            yield connection

    @asynccontextmanager
    async def abegin(self) -> AsyncIterator[Any]:
        await self._async_pool.open()
        async with self._async_pool.connection() as connection, connection.transaction():
            yield connection

    def call(self, name: str, /, **parameters: object) -> Rows:
        thread = threading.get_ident()
        if thread not in self._sessions:
            self._sessions[thread] = Session(self._address, timeout=60)
        return self._sessions[thread].call(name, **parameters)

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()
        self._pool.close(1)
        if not self._async_pool.closed:
            self.loop.wait(self._async_pool.close(1))
        self._open_anew()


class _SQLAlchemy(Database):
    """Each message gets a session of its own, joined so that its commit() only flushes."""

    def __init__(self, loop: Loop, given: Any, is_async: bool) -> None:
        super().__init__(loop)
        self.kinds = (is_async,)
        self._given = given
        self._engine = given.kw["bind"] if callable(given) else given

    @cached_property
    def _factory(self) -> Any:
        if callable(self._given):
            return self._given
        if self.kinds[0]:
            from sqlalchemy.ext.asyncio import AsyncSession

            return AsyncSession
        from sqlalchemy.orm import Session

        return Session

    def begin(self) -> Any:
        return self._engine.begin()

    abegin = begin

    @contextmanager
    def lend(self, connection: Any) -> Iterator[Any]:
        with self._factory(bind=connection, join_transaction_mode="rollback_only") as session:
            yield session
            session.flush()

    @asynccontextmanager
    async def alend(self, connection: Any) -> AsyncIterator[Any]:
        async with self._factory(bind=connection, join_transaction_mode="rollback_only") as session:
            yield session
            await session.flush()


class _Django(Database):
    def __init__(self, loop: Loop, alias: str) -> None:
        super().__init__(loop)
        self._alias = alias

    @contextmanager
    def begin(self) -> Iterator[Any]:
        from django.db import connections, transaction

        connection = connections[self._alias]  # each thread has its own
        try:
            with transaction.atomic(self._alias):
                yield connection
        except Exception:
            if not connection.in_atomic_block:
                connection.close_if_unusable_or_obsolete()
            raise


def open_database(given: Any, loop: Loop, size: int) -> Database:
    if isinstance(given, str):
        return _Psycopg(loop, given, size)
    match lineage(given.__class__)[0]:
        case ("sqlalchemy", "Engine" | "sessionmaker"):
            return _SQLAlchemy(loop, given, is_async=False)
        case ("sqlalchemy", "AsyncEngine" | "async_sessionmaker"):
            return _SQLAlchemy(loop, given, is_async=True)
        case (_, "ConnectionProxy" | "DatabaseWrapper"):
            return _Django(loop, given.alias)
    raise TypeError(
        f"db must be a PostgreSQL URL, an SQLAlchemy engine or sessionmaker, or django.db.connection, "
        f"not a {type(given).__name__}"
    )
