"""Who may see the dashboard, and what a browser may do with it."""

import hashlib
import hmac
import secrets
from collections.abc import Awaitable, Callable
from inspect import isawaitable
from urllib.parse import quote, urlencode

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

#: True lets the request in and False refuses it. A response is sent in the page's place.
Auth = Callable[[Request], bool | Response | Awaitable[bool | Response]]

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    # Not no-referrer, under which a browser sends our own forms with "Origin: null".
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_SHORTEST_TOKEN = 16


class TokenAuth:
    """Lets in a browser that has once opened the dashboard with `?token=`. Random by default."""

    def __init__(self, token: str | None = None) -> None:
        self.token = secrets.token_urlsafe(24) if token is None else token
        if len(self.token) < _SHORTEST_TOKEN:
            raise ValueError(f"a token needs at least {_SHORTEST_TOKEN} characters")
        digest = hashlib.sha512(self.token.encode()).hexdigest()
        # Cookies ignore ports, so two dashboards on one host need two names.
        self._cookie, self._session = f"aqueue_{digest[:8]}", digest[64:]

    def __call__(self, request: Request) -> bool | Response:
        known = _equal(request.cookies.get(self._cookie, ""), self._session)
        if (given := request.query_params.get("token")) is None:
            return known or self._refusal()
        rest = urlencode(
            [pair for pair in request.query_params.multi_items() if pair[0] != "token"]
        )
        request.scope["query_string"] = rest.encode()  # The server logs the request from this.
        if not known and not _equal(given.strip(), self.token):
            return self._refusal()
        path = "/" + quote(request.scope["path"].lstrip("/"))  # "//host" would leave the site.
        response = RedirectResponse(f"{path}?{rest}" if rest else path, 303)
        response.set_cookie(
            self._cookie,
            self._session,
            path=quote(request.scope.get("root_path", "")) or "/",
            secure=request.scope["scheme"] == "https",
            httponly=True,
            samesite="lax",
        )
        return response

    def _refusal(self) -> Response:
        return PlainTextResponse("Open the dashboard's full address, which ends in ?token=…", 403)


def _equal(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class Guard:
    """Stands before every route, the assets too."""

    def __init__(self, app: ASGIApp, auth: Auth) -> None:
        self._app = app
        self._auth = auth

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        else:
            refusal = await self._check(Request(scope))
            await (refusal or self._app)(scope, receive, send_with_headers)

    async def _check(self, request: Request) -> Response | None:
        try:
            answer = self._auth(request)
            verdict = await answer if isawaitable(answer) else answer
        except HTTPException as error:
            return PlainTextResponse(str(error.detail), error.status_code, error.headers)
        if isinstance(verdict, Response):
            return verdict
        if not verdict:
            return PlainTextResponse("You aren't allowed to see this dashboard.", 403)
        if verdict is not True:  # An anonymous user's object is truthy too.
            raise TypeError(f"auth returns True, False or a Response, not {type(verdict).__name__}")
        if request.method not in ("GET", "HEAD") and not _is_same_origin(request):
            return PlainTextResponse("Changes are taken only from the dashboard's own pages.", 403)
        return None


def _is_same_origin(request: Request) -> bool:
    headers = request.headers
    if (site := headers.get("sec-fetch-site")) is not None:
        return site == "same-origin"
    # Browsers leave that header out on plain HTTP to another machine.
    host = headers.get("host")
    return host is not None and headers.get("origin") in (f"http://{host}", f"https://{host}")
