"""The addresses that change something. A read-only page has none of them."""

import asyncio
from dataclasses import replace
from urllib.parse import parse_qsl

from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from relay.store import operating
from relay.store.mending import RecordPlace
from relay.telemetry import logs
from relay.web.access import client_of, own_address
from relay.web.changes import VERBS, Change, Options
from relay.web.rendering import render
from relay.web.selecting import Filter, Reference, read_number
from relay.web.site import link, site_of, source_of
from relay.web.source import Source
from relay.web.tasks import Task

_WAIT_FOR_A_SHORT_TASK = 0.4


async def preview(request: Request) -> Response:
    """What selects the messages is in the address, since a browser would rewrite a line break in a form's field."""
    query, form = request.query_params, await request.form()
    verb = query.get("action", "")
    if verb not in VERBS:
        raise HTTPException(400, f"The action must be one of {', '.join(VERBS)}, not {verb!r}.")
    picked = tuple(Reference.of(dict(parse_qsl(str(each)))) for each in dict.fromkeys(form.getlist("pick")))
    filter, record = Filter() if picked else Filter.of(query), None
    if verb == "skip":
        place = read_number(query, "partition"), read_number(query, "offset")
        record = RecordPlace(query.get("group", ""), query.get("topic", ""), *place)
    elif not (picked or filter.given):
        raise HTTPException(400, "No message is selected. Go back and tick some, or search for some.")
    change = Change(verb, filter, picked, record, _options(form))
    return await _show(site_of(request).tasks.add(source_of(request), change))


async def confirm(request: Request) -> Response:
    """Only what has been previewed is done, and only once. Anything else is previewed first."""
    task, form = _task_of(request), await request.form()
    if task.confirmed_at:
        return await _show(task)
    if "confirmed" in form and _options(form) == task.change.options and task.can_be_confirmed:
        task.confirm(client_of(request))
        return await _show(task)
    task.stop()
    return await _show(site_of(request).tasks.add(task.source, replace(task.change, options=_options(form))))


async def stop(request: Request) -> Response:
    task = _task_of(request)
    task.stop()
    return await _show(task)


async def task(request: Request) -> Response:
    return render(request, "task", task=_task_of(request))


async def activity(request: Request) -> Response:
    return render(request, "activity", tasks=site_of(request).tasks.worth_listing())


async def pause(request: Request) -> Response:
    source, queue = source_of(request), request.query_params.get("queue", "")
    await source.call(lambda caller: operating.pause(caller, queue))
    logs.event("web.paused", **_who(request, source), queue=queue)
    return _back(request, source)


async def resume(request: Request) -> Response:
    source, queue = source_of(request), request.query_params.get("queue", "")
    await source.call(lambda caller: operating.lift_pause(caller, queue))
    logs.event("web.resumed", **_who(request, source), queue=queue)
    return _back(request, source)


def _options(form: FormData) -> Options:
    return Options(
        str(form.get("to", "")).strip(), "allow_older" in form, "tombstone" in form, str(form.get("versions", ""))
    )


def _task_of(request: Request) -> Task:
    return site_of(request).tasks.get(request.query_params.get("id", ""))


async def _show(task: Task) -> Response:
    await asyncio.to_thread(task.wait, _WAIT_FOR_A_SHORT_TASK)
    return RedirectResponse(link("task", id=task.id), 303)


def _who(request: Request, source: Source) -> dict[str, str]:
    return {"client": client_of(request)} | ({"database": source.name} if source.name else {})


def _back(request: Request, source: Source) -> Response:
    source.forget()
    return RedirectResponse(own_address(request.query_params.get("next", "")), 303)
