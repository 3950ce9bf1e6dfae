"""What a relay knows to be in its way. /readyz shows it, and the heartbeat takes it to `relay status`."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    database_unreachable = "database_unreachable"
    database_busy = "database_busy"
    database_error = "database_error"
    schema = "schema"
    relay_cut_off = "relay_cut_off"
    outage = "outage"
    transaction_unknown = "transaction_unknown"
    log_unreadable = "log_unreadable"
    too_many_stuck_keys = "too_many_stuck_keys"
    too_many_queues = "too_many_queues"
    kafka_slow = "kafka_slow"
    stuck_keys = "stuck_keys"
    paused = "paused"
    failing_while_locked = "failing_while_locked"
    housekeeping = "housekeeping"


_RANKS = {kind: place for place, kind in enumerate(Kind)}
# With one of these a relay publishes nothing, so it leaves its share to any other that can.
STOPS_THE_RELAY = {Kind.database_unreachable, Kind.database_busy, Kind.database_error, Kind.schema, Kind.relay_cut_off}
# With one of these, a queue or a partition waits although nobody asked it to and no message is to blame.
MAKES_UNREADY = STOPS_THE_RELAY | {
    Kind.outage,
    Kind.transaction_unknown,
    Kind.log_unreadable,
    Kind.too_many_stuck_keys,
    Kind.too_many_queues,
}
# Status finds these in the outbox by itself.
KNOWN_TO_THE_DATABASE = {Kind.outage, Kind.stuck_keys, Kind.paused}


@dataclass(frozen=True)
class Trouble:
    kind: Kind
    summary: str
    queue: str | None = None


def rank(trouble: Trouble) -> int:
    """The gravest has the lowest."""
    return _RANKS[trouble.kind]


class Troubles:
    """Each part of a relay replaces its own entry, from its own thread."""

    def __init__(self) -> None:
        self._by_part: dict[str, tuple[Trouble, ...]] = {}
        self.on_change: Callable[[], None] = lambda: None

    def set(self, part: str, *troubles: Trouble) -> None:
        before = self._by_part.get(part, ())
        self._by_part[part] = troubles
        if [trouble.kind for trouble in before] != [trouble.kind for trouble in troubles]:
            self.on_change()

    def current(self, leaving_out: str | None = None) -> list[Trouble]:
        """Without repeats, and the gravest first."""
        parts = [troubles for part, troubles in list(self._by_part.items()) if part != leaving_out]
        found = dict.fromkeys(trouble for troubles in parts for trouble in troubles)
        return sorted(found, key=rank)
