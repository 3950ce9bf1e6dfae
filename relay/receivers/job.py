"""One call of a handler with its transaction, or several calls that share one. No I/O."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from relay.errors import LeaseLostError
from relay.message import Message
from relay.receivers.handler import Handler
from relay.store.receiving import Ending


class Outcome(NamedTuple):
    ending: Ending
    error: BaseException | None = None


DONE, NOT_BEGUN = Outcome(Ending.done), Outcome(Ending.not_begun)


class Claim(NamedTuple):
    """What an inbox records of its messages. The handler is called only for those that are new."""

    events: str
    keep: float


@dataclass(eq=False, slots=True)
class Job:
    handler: Handler
    messages: Sequence[Any]
    on_end: Callable[[Job, Outcome], None]
    tokens: Sequence[str] = ()  # the leases to ack
    # Run on the job's own thread, since they call the application. `view` makes what the handler is given.
    claim: Callable[[Sequence[Any]], Claim] | None = None
    view: Callable[[Any], Message] = Message.fresh
    lapses: int = 0  # how often a process has gone while it had this message
    consumer_group: str | None = None  # of a record from Kafka
    is_announced: bool = False  # as about to run alone
    queued_at: float = field(default_factory=time.monotonic)
    number: int = 0
    started_at: float = 0
    # The call that is under way, or was last.
    current: int = 0
    called_at: float | None = None
    make_room: Callable[[], None] | None = None  # of its transaction
    is_committing: bool = False
    is_abandoned: bool = False

    def is_to_blame(self, outcome: Outcome) -> bool:
        """Whether its message has failed. In a batch, that is known only once each has run alone."""
        return (
            outcome.ending is Ending.failed
            and len(self.messages) == 1
            and not isinstance(outcome.error, LeaseLostError)
        )
