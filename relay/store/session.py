"""A connection that notices silence, holds no session state, and is opened anew after an error."""

import os
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import psycopg

from relay.config.model import Database
from relay.store.connection import Connection, connect, prepare_if_direct
from relay.store.queries import query
from relay.store.retrying import Persistence


class Session:
    """Runs named queries for one thread, each as a transaction of its own, so a frozen caller holds no lock.

    With `persistence`, every query must be safe to repeat. A bulky session passes megabytes through the server.
    """

    def __init__(
        self, database: Database, persistence: Persistence | None = None, timeout: float = 15, is_bulky: bool = False
    ) -> None:
        self._database = database
        self._persistence = persistence
        self._timeout = timeout
        self._is_bulky = is_bulky
        self._connection: Connection | None = None
        self._is_read_committed = True
        self._deadline: float | None = None
        self._was_cut = False
        self.tried_at = time.monotonic()
        _watchdog.watch(self)

    def call(self, name: str, /, **parameters: object) -> list[Any]:
        if self._persistence:
            return self._persistence(lambda: self._try(name, parameters))
        return self._try(name, parameters)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def cut_if_silent(self) -> None:
        """For the watchdog's thread: ends a wait on the socket that has gone on too long."""
        connection, deadline = self._connection, self._deadline
        if connection and deadline and deadline < time.monotonic():
            self._was_cut = True
            with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def _try(self, name: str, parameters: Mapping[str, object]) -> list[Any]:
        self.tried_at, self._was_cut = time.monotonic(), False
        try:
            return self._run(self._connection or self._open(), query(name), parameters)
        except psycopg.Error:
            self.close()
            if self._was_cut:
                raise psycopg.OperationalError(f"the server gave no answer in {self._timeout:g} s") from None
            raise

    def _open(self) -> Connection:
        connection = self._connection = connect(self._database)
        self._is_read_committed = True
        self._is_read_committed = self._run(connection, query("isolation"), {}) == [("read committed",)]
        prepare_if_direct(connection, self._run(connection, query("backend_pid"), {})[0][0])
        if self._is_bulky:
            self._run(connection, query("make_room"), {})
        return connection

    def _run(self, connection: Connection, sql: str, parameters: Mapping[str, object]) -> list[Any]:
        self._deadline = time.monotonic() + self._timeout
        try:
            if self._is_read_committed:
                return connection.execute(sql, parameters, binary=True).fetchall()
            # A stricter default would stop the functions from seeing new rows, and could abort applications.
            with connection.pipeline():
                connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
                cursor = connection.execute(sql, parameters, binary=True)
                connection.execute("COMMIT")
            return cursor.fetchall()
        finally:
            self._deadline = None


class _Watchdog:
    """Keepalives find a dead peer. This finds one that acknowledges packets and never answers."""

    def __init__(self) -> None:
        self._sessions: WeakSet[Session] = WeakSet()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def watch(self, session: Session) -> None:
        with self._lock:
            self._sessions.add(session)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while True:
            time.sleep(1)
            with self._lock:
                for session in self._sessions:
                    session.cut_if_silent()


_watchdog = _Watchdog()
