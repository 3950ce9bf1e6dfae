"""Django, where each thread has its own connections."""

import threading
from contextlib import suppress
from functools import partial
from typing import Any

from django.db import Error, connections
from django.db.transaction import atomic

from relay.client.adapters import Parameters, Rows, execute
from relay.errors import ConfigError
from relay.receivers.databases.base import Database, HookFailed, Transaction, guarded
from relay.store.queries import query


def _close_if_broken(connection: Any) -> bool:
    if connection.in_atomic_block or (connection.connection is not None and connection.is_usable()):
        return False
    with suppress(Error):
        connection.close()
    return True


class _Atomic(Transaction):
    def __init__(self, alias: str) -> None:
        self._connection = connections[alias]
        self._block: Any = None
        self._driver: Any = None
        self._is_committed = False
        self._guarded_hooks = 0

    async def begin(self, name: str, parameters: Parameters) -> Any:
        if not (self._connection.in_atomic_block or self._connection.get_autocommit()):
            raise ConfigError("Django's autocommit is off, so atomic() would not commit: a receiver needs it on")
        block = atomic(self._connection.alias)
        block.__enter__()
        self._block, self._driver = block, self._connection.connection
        self._guarded_hooks = len(self._connection.run_on_commit)
        return execute(self._connection, query(name), parameters)[0][0]

    def lend(self) -> Any:
        return self._connection

    async def collect(self, hook_failed: HookFailed) -> None:
        hooks = self._connection.run_on_commit
        for place in range(self._guarded_hooks, len(hooks)):
            savepoints, hook, *rest = hooks[place]
            hooks[place] = (savepoints, partial(guarded, hook, hook_failed), *rest)
        self._guarded_hooks = len(hooks)

    async def commit(self, name: str, parameters: Parameters) -> None:
        execute(self._connection, query(name), parameters)
        block, self._block = self._block, None
        block.__exit__(None, None, None)
        self._is_committed = True

    def make_room(self) -> None:
        if pool := getattr(self._connection, "pool", None):
            pool.resize(pool.min_size, pool.max_size + 1)

    async def close(self) -> None:
        if self._is_committed:
            return
        if self._block:
            with suppress(Error):
                self._block.__exit__(Error, Error(), None)
        # Django reconnects at once after a rollback that has failed.
        self.is_cut_off = _close_if_broken(self._connection) or self._connection.connection is not self._driver
        for other in connections.all(initialized_only=True):
            _close_if_broken(other)


class Django(Database):
    def __init__(self, alias: str) -> None:
        self._alias = alias
        self._of_thread = threading.local()

    def open(self, connections: int) -> None:
        if not _settings(self._alias)["AUTOCOMMIT"]:
            raise ConfigError(f"db: the database {self._alias!r} has AUTOCOMMIT off, so atomic() would not commit")

    def transaction(self, is_async: bool) -> Transaction:
        return _Atomic(self._alias)

    def call(self, name: str, /, **parameters: object) -> Rows:
        if connections[self._alias].in_atomic_block:  # in a test, whose messages no other connection can see
            with atomic(self._alias):
                return execute(connections[self._alias], query(name), parameters)
        connection = self._own_connection()
        try:
            execute(connection, query("read_committed"), {})
            rows = execute(connection, query(name), parameters)
            connection.commit()
        except Error:
            with suppress(Error):
                connection.close()
            raise
        return rows

    def prepare_thread(self) -> None:
        for connection in connections.all(initialized_only=True):
            _close_if_broken(connection)

    def finish_job(self) -> None:
        for connection in connections.all(initialized_only=True):
            if connection.settings_dict["OPTIONS"].get("pool"):
                with suppress(Error):
                    connection.close()  # which gives it back

    def release_thread(self) -> None:
        for connection in (*connections.all(initialized_only=True), *vars(self._of_thread).values()):
            if not connection.in_atomic_block:
                with suppress(Error):
                    connection.close()

    def _own_connection(self) -> Any:
        """It is from no pool, which handlers could use up."""
        if not hasattr(self._of_thread, "connection"):
            settings = _settings(self._alias)
            options = {name: value for name, value in settings["OPTIONS"].items() if name != "pool"}
            own = settings | {"OPTIONS": options, "AUTOCOMMIT": False, "CONN_HEALTH_CHECKS": False}
            self._of_thread.connection = type(connections[self._alias])(own, self._alias)
        return self._of_thread.connection


def _settings(alias: str) -> Any:
    return connections[alias].settings_dict
