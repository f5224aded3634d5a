"""`aqueue migrate`: makes what each connection and the failed store need, and no more."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import TypeVar

from aqueue.db import schema
from aqueue.runtime.resources import Resources
from aqueue.support.calls import persist
from aqueue.support.urls import Url

T = TypeVar("T")

#: Only for a server that has just answered: changing a large table takes long.
_MIGRATION_SECONDS = 600.0


async def migrate(resources: Resources, names: Iterable[str | None] | None) -> list[str]:
    """With no `names`, every connection that is set, unless it only serves as the failed store."""
    settings, done = resources.setup.settings, []
    chosen = settings.queue_connections() if names is None else list(names)
    has_store = settings.has_failed_store()
    if not chosen and not has_store:
        settings.url(None)  # Raises, and says what to set.
    parts: list[schema.Part] = ["failed_jobs"]
    for name in chosen:
        connection = resources.connection(name)
        backend, queues = connection.backend, resources.setup.queues()
        seconds = backend.url.timeout * (2 + len(queues))
        if connection.stateful is not None:
            seconds = _MIGRATION_SECONDS
            await _within(backend.url.timeout, connection.stateful.now, backend.url)
        done += await _within(seconds, partial(backend.migrate, queues), backend.url)
        if connection.stateful is None and "marks" not in parts:
            parts.append("marks")
    if has_store:
        link = resources.store().service.link
        await _within(link.url.timeout, resources.store().service.now, link.url)
        for part in parts:
            step = partial(schema.migrate, link, part)
            done.append(await _within(_MIGRATION_SECONDS, step, link.url))
    return done


async def _within(seconds: float, step: Callable[[], Awaitable[T]], url: Url) -> T:
    return await persist(lambda _: step(), seconds, url)
