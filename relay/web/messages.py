"""The screens that show messages."""

from datetime import timedelta

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from relay.admin.actions import APPLIES_TO
from relay.store import browsing
from relay.store.browsing import Found, Neighbours, Opened
from relay.store.operating import Action, State
from relay.store.queries import Caller
from relay.web import payloads
from relay.web.rendering import render
from relay.web.selecting import Filter, Reference
from relay.web.site import is_refresh, source_of

PAGE = 50
_SEARCH_FOR = timedelta(seconds=0.5)
_NEIGHBOURS_EACH_SIDE = 10
_WHOLE = 2**31 - 1


async def search(request: Request) -> Response:
    source, filter = source_of(request), Filter.of(request.query_params)
    place = request.query_params.get("from") or None

    def read(caller: Caller) -> Found:
        return browsing.browse(caller, filter.selection(caller), PAGE, _SEARCH_FOR, place)

    shown = {"source": source, "filter": filter, "states": list(State), "is_first_page": place is None}
    try:
        found = await source.read(("search", filter, place), read, is_refresh(request))
    except HTTPException as mistake:
        return render(request, "messages", mistake.status_code, **shown, mistake=mistake.detail)
    is_cut_short = found.place is not None and len(found.lines) < PAGE
    return render(
        request, "messages", **shown, mistake=None, found=found, is_cut_short=is_cut_short, actions=_for(filter.state)
    )


async def message(request: Request) -> Response:
    source, reference = source_of(request), Reference.of(request.query_params)

    def read(caller: Caller) -> tuple[Opened, Neighbours | None] | None:
        if (opened := reference.open(caller, payloads.MOST_BYTES)) is None:
            return None
        has_key = opened.details["key"] is not None
        return opened, browsing.neighbours(caller, opened.details, _NEIGHBOURS_EACH_SIDE) if has_key else None

    found = await source.read(("message", reference), read, is_refresh(request))
    if found is None:
        return render(request, "no_message", 404, source=source, id=reference.id)
    (details, payload), neighbours = found
    return render(
        request,
        "message",
        source=source,
        message=details,
        payload=(payloads.as_json if details["form"] == "json" else payloads.as_hex)(payload, details["size"]),
        neighbours=neighbours,
        actions=_for(details["state"]),
    )


async def download(request: Request) -> Response:
    reference = Reference.of(request.query_params)
    opened = await source_of(request).call(lambda caller: reference.open(caller, _WHOLE))
    if opened is None:
        raise HTTPException(404, "That message has gone.")
    name = f"{opened.details['id']}.{'json' if opened.details['form'] == 'json' else 'bin'}"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(opened.payload, headers=headers, media_type="application/octet-stream")


def _for(state: str) -> list[Action]:
    return [action for action in Action if not state or state in APPLIES_TO[action]]
