"""The screens that show the status."""

import asyncio
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from relay.config.model import matches
from relay.store import browsing
from relay.store.browsing import Line
from relay.store.membership import LANES
from relay.store.operating import Problem, QueueStatus, Selection, State, Status
from relay.store.queries import Caller
from relay.web.fixes import is_mild
from relay.web.rendering import render
from relay.web.site import is_refresh, site_of, source_of
from relay.web.source import NoAnswerError, Source

_MOST_QUEUES = 100
_MOST_FOLLOWERS = 5
_SEARCH_FOR_FOLLOWERS = timedelta(seconds=0.03)
_SPANS = {"5m": 300, "1h": 3600}


class Route(NamedTuple):
    relay: str
    pattern: str
    share: float


async def overview(request: Request) -> Response:
    sources, wanted = await _fresh_sources(request), request.query_params.get("find", "")
    known = [(source, source.status) for source in sources if source.status]
    queues = [(source, queue) for source, status in known for queue in status["queues"]]
    found = [(source, queue) for source, queue in queues if wanted.lower() in queue["queue"].lower()]
    shown = sorted(found, key=lambda pair: _urgency(pair[1]), reverse=True)[:_MOST_QUEUES]
    problems = [(source, problem) for source, status in known for problem in status["problems"]]
    return render(
        request,
        "overview",
        problems=sorted(problems, key=lambda pair: is_mild(pair[1])),
        is_all_known=all(s.status and s.status["complete"] and not (s.trouble or s.is_slow) for s in sources),
        queues=[queue for _, queue in queues],
        shown=sorted(shown, key=lambda pair: (pair[1]["queue"], pair[0].name)),
        waiting=sum(sum(queue["counts"].values()) - queue["counts"]["dead"] for _, queue in queues),
        oldest=max((queue["oldest_due_seconds"] or 0 for _, queue in queues), default=0),
        found=len(found),
        wanted=wanted,
        relays=sum(len(status["relays"]) for _, status in known),
        receivers=sum(len(status["receivers"]) for _, status in known),
    )


async def queue(request: Request) -> Response:
    source, name = source_of(request), request.query_params.get("name", "")
    if not name:
        raise HTTPException(400, "The address names no queue. The overview lists them.")
    await source.freshen()
    if (status := source.status) is None or source.trouble:
        raise NoAnswerError(source, source.trouble)
    problems = [each for each in status["problems"] if _concerns(each, name)]
    stuck = [each for each in problems if each["kind"] == "stuck_message"]
    keys = tuple(each["key"] for each in stuck if each["behind"])
    details, followers = await source.read(
        ("queue", name, keys),
        lambda caller: (browsing.queue_details(caller, name), {key: _followers(caller, name, key) for key in keys}),
        is_refresh(request),
    )
    span = request.query_params.get("span", "5m")
    return render(
        request,
        "queue",
        source=source,
        name=name,
        queue=next((each for each in status["queues"] if each["queue"] == name), None),
        details=details,
        routes=list(_routes(status, name)),
        receivers=[each for each in status["receivers"] if name in each["queues"]],
        problems=[each for each in problems if each not in stuck],
        stuck=stuck,
        followers=followers,
        seconds=_SPANS.get(span, _SPANS["5m"]),
    )


async def processes(request: Request) -> Response:
    await _fresh_sources(request)
    return render(request, "processes", lanes=LANES)


async def schedules(request: Request) -> Response:
    await _fresh_sources(request)
    return render(request, "schedules")


async def captures(request: Request) -> Response:
    await _fresh_sources(request)
    return render(request, "captures")


async def _fresh_sources(request: Request) -> list[Source]:
    sources = list(site_of(request).sources.values())
    await asyncio.gather(*(source.freshen() for source in sources))
    return sources


def _urgency(queue: QueueStatus) -> tuple[float, int, float]:
    return queue["oldest_due_seconds"] or 0, sum(queue["counts"].values()), queue["delivered_per_second"]


def _concerns(problem: Problem, queue: str) -> bool:
    if problem["kind"] == "paused":
        return matches(queue, problem["queue"])
    return queue in (problem.get("queue"), problem.get("to")) or queue in problem.get("queues", ())


def _routes(status: Status, queue: str) -> Iterator[Route]:
    for relay in status["relays"]:
        if pattern := next((each for each in relay["routes"] if matches(queue, each)), None):
            yield Route(relay["name"], pattern, relay["lanes"].get(queue, 0) / LANES)


def _followers(caller: Caller, queue: str, key: str) -> list[Line]:
    selection = Selection(queue=queue, key=key, state=State.blocked, is_exact=True)
    return browsing.browse(caller, selection, _MOST_FOLLOWERS, _SEARCH_FOR_FOLLOWERS).lines
