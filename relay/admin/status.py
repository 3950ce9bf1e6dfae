"""The state of the outbox, with each problem in words."""

from relay.admin import problems
from relay.store import operating
from relay.store.operating import Status
from relay.store.queries import Caller


def read_status(caller: Caller) -> Status:
    """Each problem gains a `summary` and a `fix`."""
    status = operating.status(caller)
    for problem in status["problems"]:
        problem["summary"], problem["fix"] = problems.explain(problem)
    return status
