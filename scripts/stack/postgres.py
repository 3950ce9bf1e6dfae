"""A private PostgreSQL, its standby, and PgBouncer."""

import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Any
from uuid import uuid4

import psycopg

from relay.store import schema
from stack import tools
from stack.process import UNPRIVILEGED, Server, accepts, free_port


def sql(url: str, statement: str, parameters: Any = None) -> list[Any]:
    """Runs one statement on a connection of its own."""
    with psycopg.connect(url, autocommit=True, connect_timeout=5) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else []


class Postgres(Server):
    stop_signal = signal.SIGINT
    unprivileged = True

    def __init__(self, version: int | None = None, standby_of: Postgres | None = None, **settings: object) -> None:
        self.bin: Path = standby_of.bin if standby_of else tools.postgres_bin(version)
        super().__init__()
        self.port = free_port()
        self.data = self.folder / "data"
        self.settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "max_prepared_transactions": 10,
            **settings,
        }
        if standby_of:
            self.tool("pg_basebackup", "-d", standby_of.url(), "-D", self.data, "-R", "-c", "fast", "--no-sync")
        else:
            self.tool("initdb", "-D", self.data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")

    def tool(self, name: str, *arguments: object) -> str:
        return tools.run(self.bin / name, *arguments, cwd=self.folder, **UNPRIVILEGED)

    def command(self) -> Sequence[object]:
        return [self.bin / "postgres", "-D", self.data, *(f"--{name}={value}" for name, value in self.settings.items())]

    def is_ready(self) -> bool:
        try:
            return bool(sql(self.url(), "SELECT 1"))
        except psycopg.OperationalError:
            return False

    def url(self, database: str = "postgres", user: str = "postgres") -> str:
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}"

    def create_database(
        self, name: str = "", migrated: bool = True, template: str = "template0", encoding: str = "UTF8"
    ) -> str:
        """Returns its URL."""
        name = name or f"db_{uuid4().hex[:10]}"
        sql(self.url(), f"CREATE DATABASE {name} TEMPLATE {template} ENCODING '{encoding}'")
        if migrated:
            with psycopg.connect(self.url(name), autocommit=True) as connection:
                schema.migrate(connection)
        return self.url(name)

    def close(self) -> None:
        self.stop_signal = signal.SIGQUIT  # unlike a kill, this gives its shared memory back
        with suppress(TimeoutExpired):
            self.stop(10)
        super().close()


class PgBouncer(Server):
    """In transaction mode."""

    unprivileged = True

    def __init__(self, postgres: Postgres, pool_size: int = 4) -> None:
        self._program = tools.debian("pgbouncer", "/usr/sbin/pgbouncer")
        super().__init__()
        self.port, self._behind = free_port(), postgres.port
        (self.folder / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = transaction\ndefault_pool_size = {pool_size}\nmax_client_conn = 2000\nlisten_backlog = 2000\n"
            "server_login_retry = 1\nlog_connections = 0\nlog_disconnections = 0\n"
        )

    def command(self) -> Sequence[object]:
        return [*self._program, self.folder / "ini"]

    def is_ready(self) -> bool:
        return accepts(self.port)

    def front(self, url: str) -> str:
        return url.replace(f":{self._behind}/", f":{self.port}/")
