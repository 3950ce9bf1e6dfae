"""Connections that notice silence, hold no session state, and come back by themselves."""

import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import psycopg
import tenacity
from psycopg.conninfo import conninfo_to_dict

from relay.config.model import Database
from relay.config.secrets import read_secret
from relay.errors import ConfigError
from relay.postgres.queries import query
from relay.telemetry import logs

Connection = psycopg.Connection[Any]

_DEFAULTS = {
    "application_name": "outbox-relay",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
    "target_session_attrs": "read-write",
}


def connect_arguments(database: Database) -> dict[str, Any]:
    """Called for each new connection, so a password file is read anew."""
    arguments: dict[str, Any] = _DEFAULTS | conninfo_to_dict(database.url) | {"client_encoding": "UTF8"}
    if database.password_file:
        arguments["password"] = read_secret(database.password_file)
    return arguments | {"autocommit": True, "prepare_threshold": None}


def prepare_if_direct(connection: psycopg.BaseConnection[Any], backend_pid: int) -> None:
    """Prepared statements are session state, which a pooler can lose. A pooler shows itself by inventing its pid."""
    if backend_pid == connection.info.backend_pid:
        connection.prepare_threshold = 5


def connect(database: Database) -> Connection:
    connection = psycopg.connect(**connect_arguments(database))
    connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    return connection


def describe(error: BaseException) -> str:
    """An error on one line, without PostgreSQL's detail and context, which can quote a row."""
    if isinstance(error, psycopg.Error) and error.diag.message_primary:
        return ". ".join(filter(None, (error.diag.message_primary.removeprefix("relay: "), error.diag.message_hint)))
    return " ".join(str(error).split())


def through_outages(
    is_outage: Callable[[BaseException], bool], explain: Callable[[BaseException], str], **stopping: Any
) -> tenacity.Retrying:
    """Repeats a call with backoff and jitter, and logs why. `stopping` holds tenacity's options for giving up."""

    def report(state: tenacity.RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            logs.trouble("database.unavailable", error=explain(error))

    wait = tenacity.wait_random_exponential(multiplier=0.05, max=2)
    return tenacity.Retrying(retry=tenacity.retry_if_exception(is_outage), wait=wait, before_sleep=report, **stopping)


def _is_outage(error: BaseException) -> bool:
    """A missing right or function is not one."""
    mistakes = (psycopg.ProgrammingError, psycopg.DataError)
    return isinstance(error, (psycopg.Error, ConfigError)) and not isinstance(error, mistakes)


class Session:
    """Runs named queries, each as one self-contained transaction, so a frozen caller holds no lock."""

    def __init__(
        self, database: Database, stop: threading.Event | None = None, timeout: float = 15, is_bulky: bool = False
    ) -> None:
        self._is_bulky = is_bulky  # its queries pass megabytes through the server's memory
        self._database = database
        self._stop = stop or threading.Event()
        self._timeout = timeout
        self._connection: Connection | None = None
        self._read_committed = True
        self.deadline: float | None = None
        self.tried_at = time.monotonic()
        _watchdog.watch(self)

    def call(self, name: str, /, **parameters: object) -> list[Any]:
        """Runs a query that is safe to repeat, until it works or `stop` is set."""
        try:
            return self.once(name, **parameters)
        except (psycopg.Error, ConfigError):
            stop, sleep = tenacity.stop_when_event_set(self._stop), tenacity.sleep_using_event(self._stop)
            retrying = through_outages(_is_outage, describe, stop=stop, sleep=sleep, reraise=True)
            return retrying(lambda: self.once(name, **parameters))

    def once(self, name: str, /, **parameters: object) -> list[Any]:
        self.tried_at = time.monotonic()
        try:
            connection = self._connection or self._open()
            return self._run(connection, query(name), parameters)
        except psycopg.Error:
            self.close()
            raise

    def _open(self) -> Connection:
        connection = self._connection = connect(self._database)
        self._read_committed = True
        self._read_committed = self._run(connection, query("isolation"), {}) == [("read committed",)]
        prepare_if_direct(connection, self._run(connection, query("backend_pid"), {})[0][0])
        if self._is_bulky:
            self._run(connection, query("make_room"), {})
        return connection

    def _run(self, connection: Connection, sql: str, parameters: Mapping[str, object]) -> list[Any]:
        self.deadline = time.monotonic() + self._timeout
        try:
            if self._read_committed:
                return connection.execute(sql, parameters, binary=True).fetchall()
            # A stricter default would stop the functions from seeing new rows, and could abort applications.
            with connection.pipeline():
                connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
                cursor = connection.execute(sql, parameters, binary=True)
                connection.execute("COMMIT")
            return cursor.fetchall()
        finally:
            self.deadline = None

    def cut(self) -> None:
        """Ends a wait on the socket from another thread."""
        connection = self._connection
        if connection:
            with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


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
                    if (deadline := session.deadline) and deadline < time.monotonic():
                        session.cut()


_watchdog = _Watchdog()
