"""The queries that adopt an existing outbox table."""

from collections.abc import Mapping
from typing import NamedTuple

from relay.store.queries import Caller, as_json


class Layout(NamedTuple):
    """The arguments of relay.adopt_table() that say how a row becomes a message."""

    preset: str | None
    queue: str | None
    payload: str | None
    key: str | None
    id: str | None
    headers: str | None
    header_columns: Mapping[str, str]
    key_converter: str | None
    value_converter: str | None
    schemas_enable: bool | None


def adopt(caller: Caller, table: str, layout: Layout, pending: str | None, order_by: list[str]) -> int:
    """Returns how many pending rows it sent."""
    given = layout._asdict() | {"header_columns": as_json(layout.header_columns)}
    return int(caller.call("adopt_table", table=table, pending=pending, order_by=order_by, **given)[0][0])


def unadopt(caller: Caller, table: str) -> bool:
    """False if it was not adopted."""
    return bool(caller.call("unadopt_table", table=table)[0][0])
