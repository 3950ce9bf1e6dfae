"""Notices when two names in `databases` lead to one database."""

from relay.errors import RelayError
from relay.store import operating
from relay.store.queries import Caller

Reached = dict[tuple[object, ...], str]  # the first name to reach each


def refuse_a_twin(reached: Reached, name: str, caller: Caller) -> None:
    if (twin := reached.setdefault(operating.identity(caller), name)) != name:
        raise RelayError(f"this is the same database as {twin}: give each database one name")
