"""Turns a template into a response. Whatever is put into one is escaped, with its control characters spelt out."""

import re
import time
from datetime import datetime
from functools import cache
from hashlib import sha256
from importlib.resources import files
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from relay.admin import words
from relay.admin.problems import aimed_at
from relay.store.browsing import Line
from relay.telemetry.logs import printable
from relay.web import fixes, trends
from relay.web.changes import VERBS
from relay.web.selecting import only
from relay.web.site import link, site_of

STATIC_FILES = {"style.css": "text/css", "live.js": "text/javascript", "icon.svg": "image/svg+xml"}
_CODE = re.compile(r"""`((?:'[^']*'|"[^"]*"|[^`'"])*+)`""")  # a backtick within quotes is part of a name


def render(request: Request, template: str, status_code: int = 200, /, **values: object) -> Response:
    site = site_of(request)
    shared = {
        "request": request,
        "proof": request.state.proof,
        "sources": list(site.sources.values()),
        "is_read_only": site.is_read_only,
        "has_names": list(site.sources) != [""],
    }
    return HTMLResponse(_environment.get_template(f"{template}.html").render(shared | values), status_code)


async def static_file(request: Request) -> Response:
    name = request.state.page
    return Response(_content(name), media_type=STATIC_FILES[name], headers={"Cache-Control": "max-age=86400"})


@cache
def _content(name: str) -> bytes:
    return files("relay.web").joinpath("static", name).read_bytes()


@cache
def _static_link(name: str) -> str:
    return link(name, v=sha256(_content(name)).hexdigest()[:8])


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _lines(text: str) -> Markup:
    return Markup("\n").join(map(printable, text.split("\n")))


def _sentence(text: str) -> Markup:
    """With a capital and a full stop, and what stands between backticks as code."""
    text = text[:1].upper() + text[1:] + ("" if text.endswith((".", "`")) else ".")
    parts = [printable(part) for part in _CODE.split(text)]
    return Markup().join(Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts))


def _time(value: str | datetime) -> datetime:
    return datetime.fromisoformat(value) if isinstance(value, str) else value


def _relative(value: str | datetime) -> str:
    seconds = time.time() - _time(value).timestamp()
    if abs(seconds) < 1:
        return "now"
    return f"{_span(seconds)} ago" if seconds > 0 else f"in {_span(-seconds)}"


def _span(seconds: float) -> str:
    return words.span(round(seconds) if seconds >= 10 else seconds).replace(".0s", "s")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}".removesuffix(".0")


def _reference(message: Line) -> dict[str, object]:
    """See selecting.Reference. A message in a preview's sample has no number."""
    return {"id": message["id"], "queue": message["queue"]} | ({"seq": message["seq"]} if "seq" in message else {})


_environment = Environment(
    loader=PackageLoader("relay.web"),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.globals |= {
    "link": link,
    "static_link": _static_link,
    "buttons": fixes.buttons,
    "only": only,
    "verbs": VERBS,
    "chart_box": f"0 0 {trends.WIDTH} {trends.HEIGHT}",
}
_environment.tests["mild"] = fixes.is_mild
_environment.filters |= {
    "count_of": words.count,
    "fingerprint": lambda value: sha256(repr(value).encode()).hexdigest()[:12],
    "lines": _lines,
    "moment": lambda value: words.moment(_time(value)),
    "number": _number,
    "query": urlencode,
    "reference": _reference,
    "relative": _relative,
    "sentence": _sentence,
    "size": words.size,
    "aimed_at": lambda advice, database: aimed_at(database, advice),
    "span": _span,
}
