"""SQLAlchemy. Each message gets a session of its own, joined so that its commit() only flushes.

The steps are those of a plain Connection. For an async engine they run as SQLAlchemy runs its own, in a greenlet.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session
from sqlalchemy.orm.exc import FlushError
from sqlalchemy.util import greenlet_spawn

from relay.client.adapters import Parameters, Rows, execute, lineage
from relay.errors import ConfigError, TransactionError
from relay.receivers.databases.base import Database, HookFailed, Transaction, guarded
from relay.receivers.running import run_now
from relay.store.queries import query

_MOST_FLUSHES = 100


async def _step[T](is_async: bool, function: Callable[..., T], *arguments: object) -> T:
    return await greenlet_spawn(function, *arguments) if is_async else function(*arguments)


def _plain(engine: Any) -> Any:
    return getattr(engine, "sync_engine", engine)


def _keep_to(connection: Connection, chosen: Callable[..., Any], *arguments: Any, **options: Any) -> Connection:
    """Stands in for a session's get_bind(), which `binds` or a subclass can point past the handler's connection."""
    bind = chosen(*arguments, **options)
    if bind is not connection and bind is not connection.engine:
        raise ConfigError(
            "the handler's session sends this statement to a second engine, which could not commit with the ack: "
            "give the receiver a sessionmaker that has one engine"
        )
    return connection


class _Joined(Transaction):
    def __init__(self, engine: Engine, new_session: Callable[..., Any], is_async: bool) -> None:
        self._engine = engine
        self._new_session = new_session
        self._is_async = is_async
        self._connection: Any = None
        self._sessions: list[Session] = []
        self._hooks: list[tuple[Session, HookFailed]] = []
        self._is_acked = self._is_committed = False

    async def begin(self, name: str, parameters: Parameters) -> Any:
        return await _step(self._is_async, self._begin, name, parameters)

    def lend(self) -> Any:
        lent = self._new_session(join_transaction_mode="rollback_only")
        session = getattr(lent, "sync_session", lent)
        session.bind = self._connection
        session.get_bind = partial(_keep_to, self._connection, session.get_bind)
        session.commit = session.flush  # its listeners wait for the real one
        self._sessions.append(session)
        return lent

    async def collect(self, hook_failed: HookFailed) -> None:
        await _step(self._is_async, self._flush, self._sessions[-1])
        self._hooks.append((self._sessions[-1], hook_failed))

    async def commit(self, name: str, parameters: Parameters) -> None:
        await _step(self._is_async, self._commit, name, parameters)

    def make_room(self) -> None:
        with suppress(SQLAlchemyError, AttributeError):  # it may be closing just now
            self._connection.detach()

    async def close(self) -> None:
        if self._connection is not None:
            await _step(self._is_async, self._close)

    def _begin(self, name: str, parameters: Parameters) -> Any:
        self._connection = self._engine.connect()
        event.listen(self._connection, "commit", self._refuse_commit)
        return execute(self._connection, query(name), parameters)[0][0]

    def _refuse_commit(self, connection: Connection) -> None:
        """After a rollback or a lost connection, the session would begin and commit a transaction of its own."""
        if not self._is_acked:
            self._engine.dialect.do_rollback(connection.connection)  # SQLAlchemy sends none after a failed commit
            raise TransactionError("a handler may not end its transaction: leave commit and rollback to relay")

    def _flush(self, session: Any) -> None:
        """As Session.commit() does: a listener can add more during a flush."""
        session.dispatch.before_commit(session)
        for _ in range(_MOST_FLUSHES):
            session.flush()
            if not (session.new or session.dirty or session.deleted):
                return
        raise FlushError(f"the session still has changes after {_MOST_FLUSHES} flushes")

    def _commit(self, name: str, parameters: Parameters) -> None:
        execute(self._connection, query(name), parameters)
        self._is_acked = True
        self._connection.commit()
        self._is_committed = True
        for session, hook_failed in self._hooks:
            for listener in list(session.dispatch.after_commit):
                guarded(partial(listener, session), hook_failed)

    def _close(self) -> None:
        if not self._is_committed:
            self.is_cut_off = self._connection.invalidated
            with suppress(SQLAlchemyError):
                self._connection.rollback()
            self.is_cut_off |= self._connection.invalidated
        for each in (*self._sessions, self._connection):
            with suppress(SQLAlchemyError):
                each.close()


class SQLAlchemy(Database):
    def __init__(self, given: Any) -> None:
        self._given = given
        self._is_async = any(name in ("AsyncEngine", "async_sessionmaker") for _, name in lineage(given.__class__))
        self.kinds = (self._is_async,)

    def open(self, connections: int) -> None:
        self._engine = self._find_engine()
        self._new_session = self._given if callable(self._given) else self._session_class()
        # A pool like the application's, of which handlers cannot use up the connections.
        self._own_engine = Engine(self._engine.pool.recreate(), self._engine.dialect, self._engine.url)
        if self._is_async and not self.users_loop:
            self._engine.dispose(close=False)  # its connections belong to another loop

    def transaction(self, is_async: bool) -> Transaction:
        return _Joined(self._engine, self._new_session, is_async)

    def call(self, name: str, /, **parameters: object) -> Rows:
        step = _step(self._is_async, self._call, name, parameters)
        return self.wait(step) if self._is_async else run_now(step)

    def close(self) -> None:
        if self._is_async:
            for engine in (self._own_engine, self._engine):
                self.wait_briefly(greenlet_spawn(engine.dispose))
        else:
            self._own_engine.dispose()

    def _find_engine(self) -> Any:
        if not callable(self._given):
            return _plain(self._given)
        if bind := self._given.kw.get("bind"):
            return _plain(bind).engine
        engines = set(map(_plain, (self._given.kw.get("binds") or {}).values()))
        if len(engines) != 1:
            raise ConfigError(
                "db: the sessionmaker is bound to no single engine: call its configure(bind=engine) first"
            )
        return engines.pop()

    def _session_class(self) -> Any:
        if not self._is_async:
            return Session
        from sqlalchemy.ext.asyncio import AsyncSession

        return AsyncSession

    def _call(self, name: str, parameters: Parameters) -> Rows:
        with self._own_engine.begin() as connection:
            execute(connection, query("read_committed"), {})
            return execute(connection, query(name), parameters)
