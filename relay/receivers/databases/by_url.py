"""psycopg, for a receiver that is given a URL. BEGIN and COMMIT travel with the statements beside them."""

import threading
from contextlib import suppress
from typing import Any, NoReturn

import psycopg
from psycopg.pq import Escaping, TransactionStatus
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from pydantic import ValidationError

from relay.client.adapters import Parameters, Rows
from relay.config.model import Database as Address
from relay.errors import ConfigError, TransactionError
from relay.receivers.databases.base import Database, Transaction
from relay.store.connection import connect_arguments, prepare_if_direct
from relay.store.queries import query
from relay.store.session import Session, checked

_WAIT_FOR_A_CONNECTION = 10
_CLOSE_WITHIN = 0.5


def _refuse(_: object) -> NoReturn:
    raise TransactionError("a handler may not end its transaction: leave commit and rollback to relay")


class _Connection(psycopg.Connection[Any]):
    commit = rollback = _refuse


class _AsyncConnection(psycopg.AsyncConnection[Any]):
    commit = rollback = _refuse


def _configure(connection: Any) -> None:
    prepare_if_direct(connection, *connection.execute(query("backend_pid")).fetchone())


async def _aconfigure(connection: Any) -> None:
    prepare_if_direct(connection, *await (await connection.execute(query("backend_pid"))).fetchone())


def _with_literals(connection: psycopg.BaseConnection[Any], name: str, parameters: Parameters) -> bytes:
    """Only a query without parameters can hold several statements. These are all text, numbers or booleans."""
    quote = Escaping(connection.pgconn).escape_literal
    literals = {
        key: quote(value.encode()).decode() if isinstance(value, str) else value for key, value in parameters.items()
    }
    return (query(name) % literals).encode()


def _ending(connection: psycopg.BaseConnection[Any]) -> bytes:
    """A handler's SET must not reach the next message. Behind a pooler, the settings are the pooler's to keep."""
    is_direct = connection.prepare_threshold is not None
    return b";COMMIT;RESET ALL;RESET ROLE" if is_direct else b";COMMIT"


class _Plain(Transaction):
    def __init__(self, pool: ConnectionPool[Any]) -> None:
        self._pool = pool
        self._connection: _Connection | None = None

    async def begin(self, name: str, parameters: Parameters) -> Any:
        connection = self._connection = self._pool.getconn()
        result = checked(connection.pgconn.exec_(b"BEGIN;" + _with_literals(connection, name, parameters)))
        return (result.get_value(0, 0) or b"").decode()

    def lend(self) -> Any:
        return self._connection

    async def commit(self, name: str, parameters: Parameters) -> None:
        connection = self.lend()
        checked(connection.pgconn.exec_(_with_literals(connection, name, parameters) + _ending(connection)))

    def make_room(self) -> None:
        self._pool.resize(0, self._pool.max_size + 1)

    async def close(self) -> None:
        if (connection := self._connection) is None:
            return
        if connection.pgconn.transaction_status != TransactionStatus.IDLE:
            try:
                psycopg.Connection.rollback(connection)
            except psycopg.Error:
                self.is_cut_off = connection.broken
                connection.close()
        self._pool.putconn(connection)
        if self.is_cut_off:
            self._pool.drain()  # the idle ones have most likely gone too


class _Async(Transaction):
    def __init__(self, pool: AsyncConnectionPool[Any]) -> None:
        self._pool = pool
        self._connection: _AsyncConnection | None = None

    async def begin(self, name: str, parameters: Parameters) -> Any:
        await self._pool.open()
        connection = self._connection = await self._pool.getconn()
        cursor = await connection.execute(b"BEGIN;" + _with_literals(connection, name, parameters), prepare=False)
        cursor.nextset()
        return (cursor.pgresult.get_value(0, 0) or b"").decode()

    def lend(self) -> Any:
        return self._connection

    async def commit(self, name: str, parameters: Parameters) -> None:
        connection = self.lend()
        await connection.execute(_with_literals(connection, name, parameters) + _ending(connection), prepare=False)

    async def close(self) -> None:
        if (connection := self._connection) is None:
            return
        if connection.pgconn.transaction_status != TransactionStatus.IDLE:
            try:
                await psycopg.AsyncConnection.rollback(connection)
            except psycopg.Error:
                self.is_cut_off = connection.broken
                await connection.close()
        await self._pool.putconn(connection)
        if self.is_cut_off:
            await self._pool.drain()


class Psycopg(Database):
    kinds = (False, True)

    def __init__(self, url: str) -> None:
        try:
            self._address = Address(url=url)
        except ValidationError as error:
            raise ConfigError(f"db: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
        self._of_thread = threading.local()

    def open(self, connections: int) -> None:
        options: dict[str, Any] = {"min_size": 0, "max_size": connections, "timeout": _WAIT_FOR_A_CONNECTION}
        options |= {"kwargs": connect_arguments(self._address), "reconnect_timeout": 2}
        self._pool = ConnectionPool(connection_class=_Connection, configure=_configure, open=True, **options)
        self._async_pool = AsyncConnectionPool(
            connection_class=_AsyncConnection, configure=_aconfigure, open=False, **options
        )

    def transaction(self, is_async: bool) -> Transaction:
        return _Async(self._async_pool) if is_async else _Plain(self._pool)

    def call(self, name: str, /, **parameters: object) -> Rows:
        if not hasattr(self._of_thread, "session"):
            self._of_thread.session = Session(self._address)
        rows: Rows = self._of_thread.session.call(name, **parameters)
        return rows

    def release_thread(self) -> None:
        with suppress(AttributeError):
            self._of_thread.session.close()

    def close(self) -> None:
        self._pool.close(_CLOSE_WITHIN)
        if not self._async_pool.closed:
            self.wait_briefly(self._async_pool.close(_CLOSE_WITHIN))
