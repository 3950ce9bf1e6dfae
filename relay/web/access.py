"""Who gets in: the token, the cookie that stands for it, and the guards against other sites."""

import hmac
import re
import time

from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from relay.telemetry import logs
from relay.web.rendering import STATIC_FILES, render
from relay.web.site import site_of

_SIGNED_IN_FOR = 12 * 3600
_LARGEST_FORM = 256 * 1024
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_OWN_ADDRESS = re.compile(r"\./[a-z-]*(\?[^\r\n]*)?")


class Guard(BaseHTTPMiddleware):
    """Every request passes here, so an address that is added later needs the token too."""

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        request.scope["root_path"], _, page = request.scope["path"].rpartition("/")  # what a proxy has left in front
        request.state.page = page
        request.state.proof = _proof(request)
        response = await _refusal(request, page) or await call_next(request)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response


async def _refusal(request: Request, page: str) -> Response | None:
    is_reading = request.method in ("GET", "HEAD")
    if request.state.proof is None and page not in (*STATIC_FILES, "sign-in"):
        if "authorization" in request.headers:
            _log_refusal(request, "wrong token")
        return _ask_for_token(request, f"./{page}?{request.url.query}".rstrip("?") if is_reading else "./")
    if is_reading:
        return None
    length = request.headers.get("content-length", "0")
    if "transfer-encoding" in request.headers or int(length) > _LARGEST_FORM:
        return render(request, "refusal", 413, text=f"A form must give its length, of at most {_LARGEST_FORM:,} bytes.")
    await request.body()  # kept for whoever reads the form next
    if await _is_from_elsewhere(request, page):
        _log_refusal(request, "not from this page")
        text = (
            "This request did not come from this page, or came from an earlier sign-in. Go back, reload and try again."
        )
        return render(request, "refusal", 403, text=text)
    if site_of(request).is_read_only and page not in ("sign-in", "sign-out"):
        return render(request, "refusal", 403, text="This page was started with --read-only, so it changes nothing.")
    return None


async def _is_from_elsewhere(request: Request, page: str) -> bool:
    """A browser says where a request began. A form also carries a proof that no other site can read."""
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        return True
    # A proxy may add the token to whatever a browser sends. Only a browser names an origin.
    if page == "sign-in" or (_has_bearer_token(request) and "origin" not in request.headers):
        return False
    is_form = request.headers.get("content-type", "").startswith("application/x-www-form-urlencoded")
    return not (is_form and _same(str((await request.form()).get("proof")), request.state.proof))


def _proof(request: Request) -> str | None:
    """What this visitor's forms must carry. None if the visitor has not signed in."""
    expires, _, signature = request.cookies.get(_cookie_name(request), "").partition(".")
    is_signed_in = _same(signature, _sign(request, f"cookie {expires}")) and int(expires) > time.time()
    return _sign(request, f"form {expires}") if is_signed_in or _has_bearer_token(request) else None


async def sign_in(request: Request) -> Response:
    given = await request.form() if request.method == "POST" else request.query_params
    onward = own_address(str(given.get("next")))
    if "token" not in given:
        return _ask_for_token(request, onward)
    if not _same(str(given["token"]).strip(), site_of(request).token):
        _log_refusal(request, "wrong token")
        return _ask_for_token(request, onward, was_wrong=True)
    logs.event("web.signed_in", client=client_of(request))
    expires = int(time.time()) + _SIGNED_IN_FOR
    return _with_cookie(request, onward, f"{expires}.{_sign(request, f'cookie {expires}')}", _SIGNED_IN_FOR)


async def sign_out(request: Request) -> Response:
    response = _with_cookie(request, "./sign-in", "", 0)
    response.delete_cookie(_cookie_name(request))  # one from a sign-in with no prefix would still count
    return response


def own_address(address: str) -> str:
    """Where to send a visitor who asks to go on to `address`: never off this page."""
    return address if _OWN_ADDRESS.fullmatch(address) else "./"


def client_of(request: Request) -> str:
    return request.client.host if request.client else "unknown"


def _with_cookie(request: Request, onward: str, value: str, seconds: int) -> Response:
    """With no path of its own, the cookie gets the page's, prefix and all."""
    response = RedirectResponse(onward, 303)
    is_secure = request.headers.get("x-forwarded-proto", request.url.scheme) == "https"
    response.set_cookie(_cookie_name(request), value, seconds, path=None, secure=is_secure, httponly=True)
    return response


def _ask_for_token(request: Request, onward: str, was_wrong: bool = False) -> Response:
    response = render(request, "sign_in", 401, onward=onward, was_wrong=was_wrong)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _has_bearer_token(request: Request) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and _same(token.strip(), site_of(request).token)


def _cookie_name(request: Request) -> str:
    """Browsers share a host's cookies among its ports, where other pages with other tokens may be."""
    return f"relay-{_sign(request, 'name')[:8]}"


def _sign(request: Request, text: str) -> str:
    return hmac.digest(site_of(request).token.encode(), text.encode(), "sha256").hex()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())


def _log_refusal(request: Request, reason: str) -> None:
    logs.trouble("web.refused", reason, reason=reason, client=client_of(request))
