"""How an address names messages: by a filter, or one by one."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from datetime import timedelta
from typing import NamedTuple, Self
from uuid import UUID

from starlette.exceptions import HTTPException

from relay.admin.moments import read_moment
from relay.errors import RelayError
from relay.store import browsing
from relay.store.browsing import Opened
from relay.store.operating import Selection, State
from relay.store.queries import Caller

_SEARCH_BY_ID_FOR = timedelta(seconds=0.2)


@dataclass(frozen=True)
class Filter:
    """The commands' options that select messages, as they were typed. An empty one is not given."""

    queue: str = ""
    state: str = ""
    key: str = ""
    id: str = ""
    since: str = ""
    until: str = ""
    exact: str = ""  # given by a button that means one queue, even if its name has a * or a ?

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        return cls(**{field.name: query.get(field.name, "") for field in fields(cls)})

    @property
    def given(self) -> dict[str, str]:
        return {name: value for name, value in asdict(self).items() if value}

    def selection(self, caller: Caller) -> Selection:
        if self.state and self.state not in State.__members__:
            raise RelayError(f"{self.state!r} is not a state: write one of {', '.join(State)}")
        return Selection(
            read_id(self.id) if self.id else None,
            self.queue or None,
            self.key or None,
            State(self.state) if self.state else None,
            read_moment(caller, self.since.strip()) if self.since else None,
            read_moment(caller, self.until.strip()) if self.until else None,
            is_exact=bool(self.exact and self.queue),
        )


class Reference(NamedTuple):
    """One message. Its queue and number find it at once, and tell it from a replay that has the same id."""

    id: str
    queue: str | None
    seq: int | None

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        seq = read_number(query, "seq") if "seq" in query else None
        return cls(query.get("id", ""), query.get("queue") or None, seq)

    def open_in_place(self, caller: Caller, most_bytes: int) -> Opened | None:
        if self.queue is None or self.seq is None:
            return None
        opened = browsing.message_at(caller, self.queue, self.seq, most_bytes)
        return opened if opened and opened.details["id"] == str(read_id(self.id)) else None

    def open(self, caller: Caller, most_bytes: int) -> Opened | None:
        """It searches briefly for a message that has been moved or given another number."""
        if opened := self.open_in_place(caller, most_bytes):
            return opened
        for queue in dict.fromkeys((self.queue, None)):
            for line in browsing.browse(caller, Selection(read_id(self.id), queue), 1, _SEARCH_BY_ID_FOR).lines:
                return browsing.message_at(caller, line["queue"], line["seq"], most_bytes, line["delivered_at"])
        return None


def read_id(text: str) -> UUID:
    try:
        return UUID(text.strip())
    except ValueError:
        raise RelayError(f"{text!r} is not a message's id, which is a UUID") from None


def read_number(query: Mapping[str, str], name: str) -> int:
    text = query.get(name, "")
    if not (text.isascii() and text.removeprefix("-").isdecimal() and len(text) < 20 and abs(int(text)) < 2**63):
        raise HTTPException(400, f"The {name} must be a whole number, not {text!r}.")
    return int(text)


def only(queue: str | None) -> dict[str, str | None]:
    """The part of an address that selects this queue and no other."""
    return {"queue": queue} | ({"exact": "yes"} if {"*", "?"} & set(queue or "") else {})
