"""What every page is given: the request, the chosen connection, and ways to answer."""

from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from aqueue import JobQueue, QueueConnection
from aqueue.dashboard.rendering import templates
from aqueue.support.readings import Reading

T = TypeVar("T")

PAGE = 50
MOST_ROWS = 1000

#: How long a page waits for costly figures before it goes out without them.
_PATIENCE = 0.15
_READING_SECONDS = 1.0
_STALE_SECONDS = 10.0
_MOST_READINGS = 64
_MOST_FORM_BYTES = 4096

#: An address carries only the key and a number, so a link can't put words on the page.
_NOTICES = {
    "retried": "Retried {count:,} {jobs}.",
    "forgot": "Forgot {count:,} {records}.",
    "cancelled": "Cancelled. A running job stops when its worker hears of it.",
    "finished": "The job had already finished.",
}


@dataclass
class Site:
    app: JobQueue[Any]
    readings: dict[Hashable, Reading[Any]] = field(default_factory=dict)


class Visit:
    def __init__(self, site: Site, request: Request) -> None:
        self.app = site.app
        self.request = request
        self.query = request.query_params
        self.path = request.path_params
        self.connection_name = self.text("connection")
        self._readings = site.readings

    @property
    def connection(self) -> QueueConnection:
        if self.connection_name not in (None, *self.app.connection_names):
            name, self.connection_name = self.connection_name, None
            raise ValueError(f"there is no connection named {name!r:.80}")
        return self.app.connection(self.connection_name)

    def text(self, name: str) -> str | None:
        return self.query.get(name, "").strip() or None

    def number(self, name: str, default: int | None = None) -> int:
        text = self.text(name) or str(default)
        if not (text.isdecimal() and len(text) < 10):
            raise ValueError(f"{name} must be a whole number")
        return int(text)

    @property
    def limit(self) -> int:
        return min(max(self.number("limit", PAGE), 1), MOST_ROWS)

    async def form(self) -> QueryParams:
        body = b""
        async for chunk in self.request.stream():
            if len(body := body + chunk) > _MOST_FORM_BYTES:
                raise ValueError("the form is too large")
        return QueryParams(body)

    async def costly(self, key: Hashable, read: Callable[[], Coroutine[Any, Any, T]]) -> T | None:
        """What `read` gives, shared among all who look. None while the first read is under way."""
        key = (self.connection_name, key)
        if key not in self._readings:
            if len(self._readings) >= _MOST_READINGS:
                del self._readings[next(iter(self._readings))]
            self._readings[key] = Reading(read, _READING_SECONDS)
        reading: Reading[T] = self._readings[key]
        return await reading.get(_PATIENCE, _STALE_SECONDS)

    def url(self, path: str, **query: object) -> str:
        """An address under the dashboard's prefix, on the same connection unless told."""
        query = {"connection": self.connection_name, **query}
        pairs = urlencode({name: value for name, value in query.items() if value is not None})
        address = quote(self.request.scope.get("root_path", "").rstrip("/") + path)
        return f"{address}?{pairs}" if pairs else address

    def redirect(self, path: str, **query: object) -> Response:
        self._note_changes()
        return RedirectResponse(self.url(path, **query), 303)

    def render(self, template: str, status_code: int = 200, /, **context: Any) -> Response:
        self._note_changes()
        page = templates.get_template(f"{template}.html").render(
            visit=self, url=self.url, notice=self._notice(), **context
        )
        return HTMLResponse(page, status_code)

    def problem(self, status: int, heading: str, reason: str) -> Response:
        return self.render("problem", status, heading=heading, reason=reason, status=status)

    def _note_changes(self) -> None:
        if self.request.method == "POST":
            self._readings.clear()

    def _notice(self) -> str | None:
        text, digits = _NOTICES.get(self.query.get("done", "")), self.query.get("n", "")[:9]
        count = int(digits) if digits.isdecimal() else 0
        plural = "" if count == 1 else "s"
        return text and text.format(count=count, jobs=f"job{plural}", records=f"record{plural}")
