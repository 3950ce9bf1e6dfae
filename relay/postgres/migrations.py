"""Installs and checks the schema. Migrations go forward only; the functions are replaced whole after them."""

from importlib.resources import files

import psycopg
import tenacity

from relay.errors import SchemaError
from relay.postgres.connection import Connection
from relay.postgres.queries import query


def _sources(folder: str) -> list[str]:
    entries = sorted(files("relay").joinpath("sql", folder).iterdir(), key=lambda entry: entry.name)
    return [entry.read_text("utf-8") for entry in entries]


VERSION = len(_sources("migrations"))


def script(installed: int = 0) -> str:
    """SQL that brings a database from that version to this release's. It has no BEGIN or COMMIT of its own."""
    parts = [query("create_schema")] if installed == 0 else []
    for version, source in enumerate(_sources("migrations")[installed:], installed + 1):
        parts += [source, f"INSERT INTO relay.migrations (version) VALUES ({version});"]
    return "\n\n".join(parts + _sources("functions"))


def installed_version(connection: Connection) -> int:
    [(exists,)] = connection.execute(query("has_schema"))
    return connection.execute(query("schema_version")).fetchall()[0][0] if exists else 0


# DDL that waits for a lock makes every sender queue behind it, so it gives way quickly and tries again.
@tenacity.retry(
    retry=tenacity.retry_if_exception_type(psycopg.errors.LockNotAvailable),
    wait=tenacity.wait_random(0.5, 1.5),
    stop=tenacity.stop_after_delay(60),
    reraise=True,
)
def migrate(connection: Connection) -> int:
    """Returns the version that it found."""
    with connection.transaction():
        connection.execute(query("lock_migrations"))
        found = installed_version(connection)
        if found < VERSION:
            connection.execute("SET LOCAL lock_timeout = '1s'")
            connection.execute(script(found))
        else:
            require(found)
    return found


def require(found: int) -> None:
    if found != VERSION:
        fix = "run `relay migrate`" if found < VERSION else "upgrade outbox-relay"
        have = f"version {found}" if found else "version 0 (not installed)"
        raise SchemaError(f"the database's relay schema is {have} and this release needs version {VERSION}: {fix}")
