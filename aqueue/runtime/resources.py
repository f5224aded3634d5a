"""The links that one event loop, or one worker, has open."""

import asyncio
from contextlib import suppress
from typing import Any, Self

from aqueue.backends.base import Marks
from aqueue.backends.sql.marks import SqlMarks
from aqueue.failed.store import FailedStore
from aqueue.model.errors import AqueueError
from aqueue.runtime.connection import Connection
from aqueue.runtime.processes.locating import refuse_while_loading_script
from aqueue.runtime.pushing import InlinePusher, Pusher, StoringPusher
from aqueue.runtime.remote import Remote, Service
from aqueue.runtime.results import Results
from aqueue.runtime.setup import Setup

_CLOSE_SECONDS = 5.0


class Resources:
    """Each is made when first asked for, and connects when first called."""

    def __init__(self, setup: Setup) -> None:
        refuse_while_loading_script()
        self.setup = setup
        self._connections: dict[str | None, Connection] = {}
        self._pushers: dict[str | None, Pusher] = {}
        self._results: dict[str | None, Results] = {}
        self._store: Remote[FailedStore] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def connection(self, name: str | None) -> Connection:
        if name not in self._connections:
            self._connections[name] = Connection(self.setup, name)
        return self._connections[name]

    def pusher(self, name: str | None) -> Pusher:
        if name not in self._pushers:
            inline = self.setup.settings.url(name).kind == "inline"
            self._pushers[name] = (
                InlinePusher(self.setup) if inline else StoringPusher(self.connection(name))
            )
        wrap = self.setup.wrap_pusher
        return self._pushers[name] if wrap is None else wrap(self._pushers[name])

    def results(self, name: str | None) -> Results:
        if name not in self._results:
            self._results[name] = Results(self.connection(name))
        return self._results[name]

    def store(self) -> Remote[FailedStore]:
        """Raises `ConfigurationError` if no failed store is set, or its URL is wrong."""
        if self._store is None:
            url = self.setup.settings.failed_url()
            self._store = Remote(FailedStore(url, create=self.setup.create_tables))
        return self._store

    def marks(self, name: str | None) -> tuple[Remote[Any], Marks]:
        """A connection's marks, and the way to call them. The failed store keeps a broker's."""
        connection = self.connection(name)
        if connection.stateful is not None:
            return connection, connection.stateful.marks
        store = self.store()
        return store, SqlMarks(store.service.link, create=self.setup.create_tables)

    async def close(self) -> None:
        for pusher in list(self._pushers.values()):
            await pusher.close()
        services: list[Service] = [each.backend for each in self._connections.values()]
        if self._store is not None:
            services.append(self._store.service)
        for service in services:
            with suppress(AqueueError, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await service.close()
