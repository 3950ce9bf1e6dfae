"""Opens connections with the relay's defaults."""

from contextlib import AbstractContextManager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from relay.config.model import Database
from relay.config.secrets import read_secret
from relay.store.queries import query

Connection = psycopg.Connection[Any]

_CANCEL_TIMEOUT = 3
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


class Direct:
    """Runs named queries on an open connection, with no second try. It waits for a lock for `patience`, or for ever."""

    def __init__(self, connection: Connection, patience: str | None = None) -> None:
        self._connection = connection
        self._patience = patience

    def cancel(self) -> None:
        """For another thread: asks the server to end the query that is under way."""
        with suppress(psycopg.Error):
            self._connection.cancel_safe(timeout=_CANCEL_TIMEOUT)

    def transaction(self) -> AbstractContextManager[object]:
        """For calls that must commit together."""
        return self._connection.transaction()

    def call(self, name: str, /, **parameters: object) -> list[Any]:
        with self._connection.transaction():
            if self._patience:
                self._connection.execute(query("limit_lock_waits"), {"patience": self._patience})
            return self._connection.execute(query(name), parameters).fetchall()
