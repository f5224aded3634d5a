"""A small pool. The drivers' own run a reset query on each release, or lose their waiters."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, Protocol, TypeVar


class Pooled(Protocol):
    def is_open(self) -> bool: ...

    def abort(self) -> None:
        """Close without waiting for the server, which rolls back what is uncommitted."""


C = TypeVar("C", bound=Pooled)
T = TypeVar("T")


class Pool(Generic[C]):
    def __init__(self, size: int, connect: Callable[[], Awaitable[C]]) -> None:
        self._connect = connect
        self._places = asyncio.Semaphore(size)
        self._idle: list[C] = []
        self._closed = False

    async def use(self, work: Callable[[C], Awaitable[T]]) -> T:
        async with self._places:
            connection = self._take_idle() or await self._connect()
            try:
                result = await work(connection)
            except BaseException:
                # Its state is unknown. After a failover or a silent cut the idle ones are bad too.
                connection.abort()
                self._abort_idle()
                raise
            if self._closed:
                connection.abort()
            else:
                self._idle.append(connection)
            return result

    def close(self) -> None:
        self._closed = True
        self._abort_idle()

    def _take_idle(self) -> C | None:
        while self._idle:
            connection = self._idle.pop()
            if connection.is_open():
                return connection
            connection.abort()
        return None

    def _abort_idle(self) -> None:
        while self._idle:
            self._idle.pop().abort()
