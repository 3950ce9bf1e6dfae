"""A connection that notices silence, holds no session state, and is opened anew after an error."""

import math
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any
from weakref import WeakSet

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGresult

from relay.config.model import Database
from relay.store.connection import Connection, Direct, connect, prepare_if_direct
from relay.store.queries import numbered, query
from relay.store.retrying import Persistence

_LAST_DATA_RECEIVED_MS = struct.Struct("52xI")  # tcpi_last_data_recv, in struct tcp_info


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
        self.is_bulky = is_bulky
        self._has_room = False
        self._connection: Connection | None = None
        self._is_read_committed = True
        self._deadline: float | None = None
        self._was_cut = False
        self.tried_at = time.monotonic()
        _watchdog.watch(self)

    def call(self, name: str, /, **parameters: object) -> list[Any]:
        return self._persist(lambda connection: self._run(connection, query(name), parameters))

    def call_for_many_rows(self, name: str, /, **parameters: object) -> Callable[[], list[Any]]:
        """Returns a function that makes the rows. It is for the thread that will use them, whose core then has them."""
        return self._persist(lambda connection: self._run_unattended(connection, query(name), parameters))

    def in_one_turn(self) -> AbstractContextManager[object]:
        """For several calls in a row, in case the session takes turns on a connection with others."""
        return nullcontext()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def cancel(self) -> None:
        """For another thread: asks the server to end the query that is under way."""
        if connection := self._connection:
            Direct(connection).cancel()

    def cut_if_silent(self) -> None:
        """For the watchdog's thread: ends a wait on the socket that has gone on too long."""
        connection, deadline = self._connection, self._deadline
        if connection and deadline and deadline < time.monotonic():
            with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                if _silent_for(duplicate) > self._timeout:
                    self._was_cut = True
                    duplicate.shutdown(socket.SHUT_RDWR)

    def _persist[T](self, run: Callable[[Connection], T]) -> T:
        return self._persistence(lambda: self._try(run)) if self._persistence else self._try(run)

    def _try[T](self, run: Callable[[Connection], T]) -> T:
        self.tried_at, self._was_cut = time.monotonic(), False
        try:
            connection = self._connection or self._open()
            self._deadline = time.monotonic() + self._timeout
            if self.is_bulky and not self._has_room:
                connection.execute(query("make_room"))
                self._has_room = True
            return run(connection)
        except psycopg.Error:
            self.close()
            if self._was_cut:
                raise psycopg.OperationalError(f"the server gave no answer in {self._timeout:g} s") from None
            raise
        finally:
            self._deadline = None

    def _open(self) -> Connection:
        connection = self._connection = connect(self._database)
        self._deadline = time.monotonic() + self._timeout
        self._is_read_committed = connection.execute(query("isolation")).fetchall() == [("read committed",)]
        prepare_if_direct(connection, connection.execute(query("backend_pid")).fetchall()[0][0])
        self._has_room = False
        return connection

    def _run(self, connection: Connection, sql: str, parameters: Mapping[str, object]) -> list[Any]:
        if self._is_read_committed:
            return connection.execute(sql, parameters, binary=True).fetchall()
        # A stricter default would stop the functions from seeing new rows, and could abort applications.
        with connection.pipeline():
            connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            cursor = connection.execute(sql, parameters, binary=True)
            connection.execute("COMMIT")
        return cursor.fetchall()

    def _run_unattended(
        self, connection: Connection, sql: str, parameters: Mapping[str, object]
    ) -> Callable[[], list[Any]]:
        """libpq takes in the whole answer by itself. psycopg's own loop needs the interpreter after every 16 KiB."""
        if not self._is_read_committed:
            return self._run(connection, sql, parameters).copy
        (text, names), transformer = numbered(sql), Transformer(connection)
        values = transformer.dump_sequence([parameters[name] for name in names], [PyFormat.TEXT] * len(names))
        result = checked(connection.pgconn.exec_params(text.encode(), values, result_format=Format.BINARY))
        transformer.set_pgresult(result)
        return lambda: transformer.load_rows(0, result.ntuples, tuple)


def checked(result: PGresult) -> PGresult:
    """For a result that came straight from libpq: raises what psycopg would."""
    if result.status in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
        return result
    has_code = result.error_field(DiagnosticField.SQLSTATE)
    raise error_from_result(result) if has_code else psycopg.OperationalError(result.get_error_message())


def _silent_for(link: socket.socket) -> float:
    """The seconds since bytes last came in: on a slow link, a long answer is still an answer. Only Linux tells."""
    if sys.platform != "linux" or link.family == socket.AF_UNIX:
        return math.inf
    info = link.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED_MS.size)
    return float(_LAST_DATA_RECEIVED_MS.unpack(info)[0]) / 1000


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
