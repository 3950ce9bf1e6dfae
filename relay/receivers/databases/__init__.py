"""The databases that a Worker or an Inbox can be given, and the transactions that their handlers get."""

from typing import Any

from relay.client.adapters import lineage
from relay.receivers.databases.base import Database


def open_database(given: Any) -> Database:
    """Imports only the library that it is given."""
    if isinstance(given, str):
        from relay.receivers.databases.by_url import Psycopg

        return Psycopg(given)
    names = {name for _, name in lineage(given.__class__)}
    if names & {"Engine", "sessionmaker", "AsyncEngine", "async_sessionmaker"}:
        from relay.receivers.databases.by_sqlalchemy import SQLAlchemy

        return SQLAlchemy(given)
    if names & {"ConnectionProxy", "BaseDatabaseWrapper"}:
        from relay.receivers.databases.by_django import Django

        return Django(given.alias)
    raise TypeError(
        f"db must be a PostgreSQL URL, an SQLAlchemy engine or sessionmaker, or django.db.connection, "
        f"not a {type(given).__name__}"
    )
