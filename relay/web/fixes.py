"""The buttons for a problem whose fix is a command. Any other has only its words."""

from typing import NamedTuple

from relay.failure import Cause
from relay.store.operating import Problem
from relay.web.selecting import only
from relay.web.site import link

_MENDED_BY_A_MOVE = (Cause.missing_topic, Cause.illegal_name)


class Button(NamedTuple):
    label: str
    address: str
    changes: bool = True  # or only leads to another screen


def is_mild(problem: Problem) -> bool:
    """Someone has asked for it, or it holds nothing back."""
    return problem["kind"] in ("paused", "dead")


def buttons(problem: Problem, database: str) -> list[Button]:
    """They are made from the problem's fields and never from its words, which quote users' text."""
    queue = problem.get("queue")

    def preview(label: str, action: str, **selection: object) -> Button:
        return Button(label, link("preview", database=database, action=action, **selection))

    def look(label: str, page: str, **selection: object) -> Button:
        return Button(label, link(page, database=database, **only(queue), **selection), changes=False)

    def skip(topic: str) -> Button:
        place = {name: problem[name] for name in ("group", "partition", "offset")}
        return preview("Set the record aside…", "skip", topic=topic, **place)

    move = [preview("Move to another queue…", "move", **only(queue)), look("View", "messages")]
    match problem["kind"]:
        case "stuck_message":
            one = only(queue) | {"id": problem["id"], "state": "retrying"}  # a replay has the same id
            see = look("View", "message", id=problem["id"])
            return [preview("Retry…", "retry", **one), preview("Discard…", "discard", **one), see]
        case "dead" | "too_many_stuck_keys" as kind if queue:
            state, other = ("dead", "purge") if kind == "dead" else ("retrying", "discard")
            acts = [preview(f"{verb.title()}…", verb, **only(queue), state=state) for verb in ("retry", other)]
            return [*acts, look("View", "messages", state=state)]
        case "unrouted" | "dropped_queue":
            return move
        case "topic_unavailable" | "partition_unavailable" if problem.get("cause") in _MENDED_BY_A_MOVE:
            return move
        case "paused":
            return [Button("Resume", link("resume", database=database, queue=queue))]
        case "slow_handler" if "offset" in problem:
            return [skip(problem["queue"])]
        case "slow_handler":
            see = look("View", "message", id=problem["id"])
            return [preview("Take it back…", "take-back", id=problem["id"]), see]
        case "partition_stuck":
            return [skip(problem["topic"])]
    return []
