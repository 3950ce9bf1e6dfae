"""Installs and checks the schema. Migrations go forward only; the functions are replaced whole after them."""

import time
from importlib.resources import files
from typing import NamedTuple

from relay.errors import SchemaError
from relay.store.connection import Connection, Direct
from relay.store.queries import Caller, query
from relay.store.retrying import giving_way


def _sources(folder: str) -> list[str]:
    entries = sorted(files("relay").joinpath("sql", folder).iterdir(), key=lambda entry: entry.name)
    return [entry.read_text("utf-8") for entry in entries]


VERSION = len(_sources("migrations"))
_MIGRATION_TAKES = 3


class Installed(NamedTuple):
    version: int
    oldest_served: int  # releases written for this version, or a later one, work on it

    @property
    def serves_this_release(self) -> bool:
        return self.oldest_served <= VERSION <= self.version


def installed(caller: Caller) -> Installed:
    [(exists,)] = caller.call("has_schema")
    found = caller.call("schema_version") if exists else []
    return Installed(*found[0]) if found else Installed(0, 0)


def require(caller: Caller) -> Installed:
    """Raises unless this release can use the schema."""
    found = installed(caller)
    if not found.serves_this_release:
        fix = "run `relay migrate`" if found.version < VERSION else "upgrade outbox-relay"
        have = f"version {found.version}" if found.version else "version 0 (not installed)"
        raise SchemaError(f"the database's relay schema is {have} and this release needs version {VERSION}: {fix}")
    return found


def require_unlocked(caller: Caller) -> None:
    """For a command, which should not hang behind a migration that has been left open."""
    deadline = time.monotonic() + _MIGRATION_TAKES
    while pid := caller.call("schema_locker")[0][0]:
        if time.monotonic() > deadline:
            raise SchemaError(f"a migration (pid {pid}) has the relay schema locked: let it commit, or end it")
        time.sleep(0.1)


def script(since: int = 0) -> str:
    """SQL that brings a database from that version to this release's. It has no BEGIN or COMMIT of its own."""
    steps = []
    for version, source in enumerate(_sources("migrations")[since:], since + 1):
        steps += [f"INSERT INTO relay.migrations (version) VALUES ({version});", source]
    steps += _sources("functions")
    parts = [query("begin_upgrade"), *steps, query("end_upgrade")] if since else [query("create_schema"), *steps]
    return "\n\n".join(parts)


# The script waits patiently for the locks that it knows of. Past those it gives way at once, and is run again.
@giving_way().wraps
def migrate(connection: Connection) -> Installed:
    """Returns what it found."""
    with connection.transaction():
        connection.execute(query("lock_migrations"))
        found = installed(Direct(connection))
        if found.version >= VERSION:
            return require(Direct(connection))
        connection.execute(script(found.version))
    return found
