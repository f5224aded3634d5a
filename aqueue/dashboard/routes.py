"""The dashboard's addresses, and how an error becomes a page."""

from collections.abc import Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from aqueue import (
    AqueueError,
    BackendError,
    ConfigurationError,
    JobNotFoundError,
    JobQueue,
    UnavailableError,
    UnsupportedError,
)
from aqueue.dashboard import failures, jobs, overview
from aqueue.dashboard.rendering import ASSETS
from aqueue.dashboard.security import Auth, Guard
from aqueue.dashboard.visit import Site, Visit

_Page = Callable[[Visit], Awaitable[Response]]

#: The first that fits gives the status and the heading.
_PROBLEMS: list[tuple[type[Exception], int, str]] = [
    (UnavailableError, 503, "Can't reach the server"),
    (BackendError, 502, "The server refused"),
    (ConfigurationError, 503, "A setting is missing or wrong"),
    (JobNotFoundError, 404, "Not found"),
    (UnsupportedError, 400, "Not on this backend"),
    (Exception, 400, "That can't be done"),
]


def create(app: JobQueue[Any], *, auth: Auth) -> Starlette:
    """The dashboard of `app`. `auth` is asked about every request."""
    if not isinstance(app, JobQueue):
        raise TypeError(f"the dashboard takes a JobQueue, not {type(app).__name__}")
    if not callable(auth):
        raise TypeError("auth must be a function that takes the request and returns True to allow")
    site = Site(app)

    def route(method: str, path: str, page: _Page) -> Route:
        async def endpoint(request: Request) -> Response:
            visit = Visit(site, request)
            try:
                return await page(visit)
            except (AqueueError, ValueError) as error:
                status, heading = next(row[1:] for row in _PROBLEMS if isinstance(error, row[0]))
                return visit.problem(status, heading, str(error))

        return Route(path, endpoint, methods=[method])

    async def no_such_page(request: Request, error: Exception) -> Response:
        return Visit(site, request).problem(404, "Not found", "there is no such page")

    routes = [
        route("GET", "/", overview.queues),
        route("POST", "/queues/{queue}/pause", overview.pause),
        route("POST", "/queues/{queue}/resume", overview.resume),
        route("GET", "/schedules", overview.schedules),
        route("GET", "/search", jobs.search),
        route("GET", "/jobs", jobs.listing),
        route("GET", "/jobs/{id}", jobs.detail),
        route("GET", "/jobs/{id}/cancel", jobs.confirm_cancel),
        route("POST", "/jobs/{id}/cancel", jobs.cancel),
        route("GET", "/failures", failures.groups),
        route("GET", "/failures/group", failures.group),
        route("GET", "/failures/group/{action}", failures.confirm_group),
        route("POST", "/failures/group/{action}", failures.change_group),
        route("GET", "/failures/{id}", failures.record),
        route("GET", "/failures/{id}/{action}", failures.confirm_record),
        route("POST", "/failures/{id}/{action}", failures.change_record),
        Route("/static/{name}", _asset),
    ]
    return Starlette(
        routes=routes, middleware=[Middleware(Guard, auth)], exception_handlers={404: no_such_page}
    )


async def _asset(request: Request) -> Response:
    if (asset := ASSETS.get(request.path_params["name"])) is None:
        raise HTTPException(404)
    # Pages name an asset with its digest, so a new version has a new address.
    return Response(asset.body, 200, {"Cache-Control": "private, max-age=86400"}, asset.kind)
