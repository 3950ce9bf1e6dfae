"""Why a publish failed."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

# What a failure is blamed on, and so what waits for its retry: the message's key, its partition, or its whole queue.
Fault = Literal["message", "partition", "topic"]


class Cause(StrEnum):
    rejected = "rejected"
    unreadable = "unreadable"
    offline = "offline"
    no_answer = "no_answer"
    partition_error = "partition_error"
    unreachable = "unreachable"
    missing_topic = "missing_topic"
    forbidden = "forbidden"
    illegal_name = "illegal_name"
    topic_error = "topic_error"
    no_transactions = "no_transactions"
    taken_back = "taken_back"  # through no fault of its own, so it is sent again at once and nothing is recorded


_MESSAGE_CAUSES = {Cause.rejected, Cause.unreadable}
_PARTITION_CAUSES = {Cause.offline, Cause.no_answer, Cause.partition_error, Cause.taken_back}


@dataclass(frozen=True)
class Failure:
    cause: Cause
    error: str

    @property
    def fault(self) -> Fault:
        if self.cause in _MESSAGE_CAUSES:
            return "message"
        return "partition" if self.cause in _PARTITION_CAUSES else "topic"


TAKEN_BACK = Failure(Cause.taken_back, "taken back")
