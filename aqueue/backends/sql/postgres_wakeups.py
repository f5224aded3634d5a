"""Wake-ups through LISTEN and NOTIFY."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import Context

from aqueue.db.postgres import PostgresLink
from aqueue.model.errors import AqueueError, TransientError
from aqueue.support.calls import Signal, cancel_and_wait, persist
from aqueue.support.urls import parse_url

_CHANNEL = "aqueue"
_ALL_QUEUES = "*"
_SPACING_SECONDS = 0.005
_PING_SECONDS = 10.0


class Wakeups:
    """A commit that notifies holds a server-wide lock, so pushes notify afterwards, and rarely."""

    def __init__(self, link: PostgresLink) -> None:
        self._link = link
        direct = link.url.options.get("direct_url")
        self._direct = PostgresLink(parse_url(direct, "direct_url")) if direct else link
        self._unsent: set[str] = set()
        self._sender: asyncio.Task[None] | None = None

    def send(self, queues: Iterable[str] | None) -> None:
        self._unsent.update([_ALL_QUEUES] if queues is None else queues)
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_all(), context=Context())

    async def close(self) -> None:
        await cancel_and_wait(self._sender)
        if self._unsent:
            await self._notify()

    async def listen(self, queues: Sequence[str], wake: Callable[[], None]) -> None:
        link, wanted, lost = self._direct, {*queues, _ALL_QUEUES}, Signal()

        def notified(_connection: object, _process: int, _channel: str, queue: str) -> None:
            if queue in wanted:
                wake()

        with link.errors():
            session = await persist(lambda _: link.connect(), link.url.timeout, link.url)
            connection = session.connection
            try:
                if link.pooled:  # A pooler would drop the LISTEN; the worker polls instead.
                    session.abort()
                    await asyncio.Event().wait()
                connection.add_termination_listener(lambda _: lost.set())
                async with asyncio.timeout(link.url.timeout):
                    await connection.add_listener(_CHANNEL, notified)
                wake()
                while session.is_open():  # A link that went silent never says so: ask it.
                    await connection.execute("SELECT 1", timeout=link.url.timeout)
                    await lost.wait(_PING_SECONDS)
                raise TransientError(f"{link.url}: the listening session ended")
            finally:
                session.abort()

    async def _send_all(self) -> None:
        while self._unsent:
            await self._notify()
            await asyncio.sleep(_SPACING_SECONDS)

    async def _notify(self) -> None:
        queues, self._unsent = self._unsent, set()
        try:
            with suppress(AqueueError, TimeoutError):  # Workers also poll.
                async with asyncio.timeout(1):
                    await self._link.fetch(
                        f"SELECT pg_notify('{_CHANNEL}', queue) FROM unnest(:queues::text[]) queue",
                        queues=list(queues),
                    )
        except asyncio.CancelledError:
            self._unsent |= queues
            raise
