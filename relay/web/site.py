"""What all requests share, and how they name things."""

from dataclasses import dataclass
from urllib.parse import urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request

from relay.web.source import Source
from relay.web.tasks import Tasks


@dataclass(frozen=True, repr=False)
class Site:
    sources: dict[str, Source]
    tasks: Tasks
    token: str
    is_read_only: bool


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def source_of(request: Request) -> Source:
    """A request that only looks may leave the database out, and gets the first."""
    sources = site_of(request).sources
    may_assume = request.method != "POST" or len(sources) == 1
    name = request.query_params.get("database", next(iter(sources)) if may_assume else "")
    if name not in sources:
        raise HTTPException(404, f"This page serves no database named {name!r}.")
    return sources[name]


def is_refresh(request: Request) -> bool:
    """Whether a page's script is asking, and not a person."""
    return "relay-refresh" in request.headers


def link(page: str, /, **parameters: object) -> str:
    query = urlencode({name: value for name, value in parameters.items() if value not in (None, "")})
    return f"./{page}?{query}" if query else f"./{page}"
