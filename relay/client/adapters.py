"""Runs one statement in the caller's transaction, for each database library. None of them is imported here.

Statements are written with %(name)s placeholders, and with casts that leave a driver nothing to guess.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache
from typing import Any

from relay.errors import TransactionError
from relay.store.queries import PLACEHOLDER, numbered

Parameters = Mapping[str, Any]
Rows = Sequence[Sequence[Any]]


class Anytime(str):
    """A statement that needs no transaction of the caller's."""


def _require(sql: str, in_transaction: bool, fix: str) -> None:
    if not (in_transaction or isinstance(sql, Anytime)):
        raise TransactionError(
            f"the connection is in autocommit mode and not in a transaction, so this would not commit together "
            f"with your own writes: {fix}"
        )


def _fetch(cursor: Any, sql: str, parameters: Parameters) -> Rows:
    with cursor:
        cursor.execute(sql, parameters)
        return cursor.fetchall() if sql.startswith("SELECT") else ()


def _tuples(_cursor: Any) -> type[tuple[Any, ...]]:
    return tuple


def _psycopg(connection: Any, sql: str, parameters: Parameters) -> Rows:
    _require(sql, not connection.autocommit or connection.pgconn.transaction_status, "use `with conn.transaction():`")
    return _fetch(connection.cursor(row_factory=_tuples), sql, parameters)


async def _psycopg_async(connection: Any, sql: str, parameters: Parameters) -> Rows:
    _require(
        sql, not connection.autocommit or connection.pgconn.transaction_status, "use `async with conn.transaction():`"
    )
    async with connection.cursor(row_factory=_tuples) as cursor:
        await cursor.execute(sql, parameters)
        return await cursor.fetchall() if sql.startswith("SELECT") else ()


def _psycopg2(connection: Any, sql: str, parameters: Parameters) -> Rows:
    from psycopg2.extensions import cursor

    _require(sql, not connection.autocommit or connection.get_transaction_status(), "set conn.autocommit = False")
    return _fetch(connection.cursor(cursor_factory=cursor), sql, parameters)


async def _asyncpg(connection: Any, sql: str, parameters: Parameters) -> Rows:
    _require(sql, connection.is_in_transaction(), "use `async with conn.transaction():`")
    text, names = numbered(sql)
    return await connection.fetch(text, *[parameters[name] for name in names])  # type: ignore[no-any-return]


def _django(connection: Any, sql: str, parameters: Parameters) -> Rows:
    # The driver cannot be asked: Django opens its transaction only with the first statement.
    _require(sql, connection.in_atomic_block or not connection.get_autocommit(), "use `with transaction.atomic():`")
    return _fetch(connection.cursor(), sql, parameters)


@cache
def _clause(sql: str) -> Any:
    from sqlalchemy import text

    return text(PLACEHOLDER.sub(r"(:\1)", sql))


def _sqlalchemy(connection: Any, sql: str, parameters: Parameters) -> Rows:
    # Through SQLAlchemy, not the driver under it: with asyncpg, its transaction begins at its own first statement.
    autocommits = getattr(connection.connection.dbapi_connection, "autocommit", False)
    _require(sql, not autocommits, "use an engine without isolation_level='AUTOCOMMIT'")
    result = connection.execute(_clause(sql), parameters)
    return result.all() if result.returns_rows else ()


def _session(session: Any, sql: str, parameters: Parameters) -> Rows:
    # Pending updates take their row locks first. Otherwise two senders could swap places.
    session.flush()
    return _sqlalchemy(session.connection(), sql, parameters)


_SYNC: dict[tuple[str, str], Callable[[Any, str, Parameters], Rows]] = {
    ("psycopg", "Connection"): _psycopg,
    ("psycopg2", "connection"): _psycopg2,
    ("sqlalchemy", "Connection"): _sqlalchemy,
    ("sqlalchemy", "Session"): _session,
    ("sqlalchemy", "scoped_session"): _session,
    ("django", "BaseDatabaseWrapper"): _django,
    ("django", "ConnectionProxy"): _django,
}
_ASYNC: dict[tuple[str, str], Callable[[Any, str, Parameters], Awaitable[Rows]]] = {
    ("psycopg", "AsyncConnection"): _psycopg_async,
    ("asyncpg", "Connection"): _asyncpg,
    ("asyncpg", "PoolConnectionProxy"): _asyncpg,
    ("sqlalchemy", "AsyncConnection"): lambda connection, *call: connection.run_sync(_sqlalchemy, *call),
    ("sqlalchemy", "AsyncSession"): lambda session, *call: session.run_sync(_session, *call),
    ("sqlalchemy", "async_scoped_session"): lambda scoped, *call: scoped().run_sync(_session, *call),
}


@cache
def lineage(kind: type) -> tuple[tuple[str, str], ...]:
    """The library and the name of a class and of each of its bases."""
    return tuple((base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__)


def execute(connection: Any, sql: str, parameters: Parameters) -> Rows:
    # __class__ sees through the proxies that tracing libraries wrap a connection in.
    for name in lineage(connection.__class__):
        if name in _SYNC:
            return _SYNC[name](connection, sql, parameters)
    raise _unsupported(connection)


async def aexecute(connection: Any, sql: str, parameters: Parameters) -> Rows:
    for name in lineage(connection.__class__):
        if name in _ASYNC:
            return await _ASYNC[name](connection, sql, parameters)
    raise _unsupported(connection)


def _unsupported(connection: Any) -> TypeError:
    names = lineage(connection.__class__)
    given = ".".join(names[0])
    if any(name in _ASYNC for name in names):
        return TypeError(f"{given} is asynchronous: await relay.asend, asend_many or acancel")
    if any(name in _SYNC for name in names):
        return TypeError(f"{given} is not asynchronous: call relay.send, send_many or cancel")
    return TypeError(
        f"{given} is not a connection that has a transaction to join: pass a psycopg, psycopg2, asyncpg or Django "
        "connection, or an SQLAlchemy Session or Connection, and not a pool, an engine or a cursor"
    )
