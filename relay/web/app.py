"""Puts the page together: its addresses, its guard, and what becomes of an error."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from relay.config.model import Database
from relay.web import access, acting, messages, overviews
from relay.web.rendering import STATIC_FILES, render, static_file
from relay.web.site import Site
from relay.web.source import NoAnswerError, Source
from relay.web.tasks import Tasks

# Every address is one step below the page's root, and every link is relative. So a proxy may put it under any prefix.
_FOR_LOOKING = [
    Route("/", overviews.overview),
    Route("/queue", overviews.queue),
    Route("/processes", overviews.processes),
    Route("/schedules", overviews.schedules),
    Route("/captures", overviews.captures),
    Route("/messages", messages.search),
    Route("/message", messages.message),
    Route("/payload", messages.download),
    Route("/sign-in", access.sign_in, methods=["GET", "POST"]),
    Route("/sign-out", access.sign_out, methods=["POST"]),
    *(Route(f"/{name}", static_file) for name in STATIC_FILES),
]
_FOR_CHANGING = [
    Route("/activity", acting.activity),
    Route("/task", acting.task),
    Route("/preview", acting.preview, methods=["POST"]),
    Route("/confirm", acting.confirm, methods=["POST"]),
    Route("/stop", acting.stop, methods=["POST"]),
    Route("/pause", acting.pause, methods=["POST"]),
    Route("/resume", acting.resume, methods=["POST"]),
]


def create_app(databases: Mapping[str, Database], token: str, is_read_only: bool = False) -> Starlette:
    """A single database may have the name "", and then no name is shown."""
    site = Site({name: Source(name, database) for name, database in databases.items()}, Tasks(), token, is_read_only)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        watching = [asyncio.create_task(source.watch()) for source in site.sources.values()]
        yield
        for each in watching:
            each.cancel()
        await asyncio.to_thread(site.tasks.stop_all)

    app = Starlette(
        routes=_FOR_LOOKING if is_read_only else _FOR_LOOKING + _FOR_CHANGING,
        middleware=[Middleware(access.Guard)],
        exception_handlers={HTTPException: _refusal, NoAnswerError: _no_answer},
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False
    app.state.site = site
    return app


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return render(request, "refusal", error.status_code, text=error.detail)


async def _no_answer(request: Request, error: Exception) -> Response:
    assert isinstance(error, NoAnswerError)
    return render(request, "no_answer", 503, source=error.source, trouble=error.trouble)
