"""How relays divide a queue. No I/O.

A key hashes to one of 60 lanes, and a set of lanes is a number with a bit for each. Every relay works out the same
shares from the same list of members. It gives a lane up only once what it sent there is recorded, and is granted only
lanes that nobody holds, so a handover repeats nothing.
"""

from collections.abc import Sequence
from uuid import UUID

from relay.config.model import matches
from relay.store.membership import LANES, Claim, Member

ALL_LANES = (1 << LANES) - 1


def share(me: UUID, members: Sequence[Member], queue: str) -> int:
    """An even share among the members that route the queue. One that is unable stands back while another is able."""
    routed = {routes: any(matches(queue, glob) for glob in routes) for routes in {each.routes for each in members}}
    routing = [member for member in members if routed[member.routes]]
    sharing = [member.id for member in routing if member.is_able] or [member.id for member in routing]
    if me not in sharing:
        return 0
    place = sharing.index(me)
    first, end = LANES * place // len(sharing), LANES * (place + 1) // len(sharing)
    return (1 << end) - (1 << first)


class Lanes:
    """One relay's lanes of one queue."""

    __slots__ = ("held", "usable", "wanted")

    def __init__(self) -> None:
        self.wanted = 0
        self.usable = 0  # wanted and held
        self.held = 0  # as the database has it

    @property
    def is_balanced(self) -> bool:
        return self.wanted == self.usable == self.held

    def want(self, lanes: int) -> None:
        self.wanted = lanes
        self.usable &= lanes

    def claim(self, queue: str, is_finishing: bool) -> Claim:
        """`is_finishing`: something that was sent on lanes no longer usable is not recorded yet."""
        return Claim(queue, self.wanted, busy=self.held if is_finishing else 0)

    def grant(self, claim: Claim, granted: int) -> None:
        self.held = granted | claim.busy
        self.usable = granted & self.wanted
