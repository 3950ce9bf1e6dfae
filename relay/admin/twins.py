"""Notices when two names in `databases` lead to one database."""

from relay.errors import RelayError
from relay.store.connection import Direct

Reached = dict[tuple[object, ...], str]  # the first name to reach each


def refuse_a_twin(reached: Reached, name: str, caller: Direct) -> None:
    if (twin := reached.setdefault(caller.destination, name)) != name:
        raise RelayError(f"this is the same database as {twin}: give each database one name")
