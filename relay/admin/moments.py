"""Reads a time as an operator writes it."""

from contextlib import suppress
from datetime import datetime

from relay.config.model import duration
from relay.errors import RelayError
from relay.store import operating
from relay.store.queries import Caller


def read_moment(caller: Caller, text: str) -> datetime:
    """A duration counts back from the database's clock. A time without a zone is local."""
    with suppress(ValueError):
        return operating.ago(caller, duration(text))
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).astimezone()
    raise RelayError(f"{text!r} is neither a duration such as 90m nor a time such as 2027-01-31T12:00Z")
