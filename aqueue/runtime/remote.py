"""Calls to a backend or to the failed store: opened on first use, repeated, under a deadline."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, ParamSpec, Protocol, TypeVar

from aqueue.model.errors import TransientError, UnavailableError
from aqueue.support.calls import persist
from aqueue.support.urls import Url

P = ParamSpec("P")
T = TypeVar("T")


class Service(Protocol):
    url: Url

    async def open(self) -> None: ...

    async def close(self) -> None: ...


S = TypeVar("S", bound=Service)


class Remote(Generic[S]):
    def __init__(self, service: S) -> None:
        self.service = service
        self.timeout = service.url.timeout
        #: False from a call that found the server away until one that goes through.
        self.reachable = True
        self.is_open = False
        self._opening = asyncio.Lock()

    async def open(self) -> None:
        await self.call(asyncio.sleep, 0)

    def call(
        self, method: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Awaitable[T]:
        return self.persist(lambda _: method(*args, **kwargs))

    async def persist(
        self,
        call: Callable[[bool], Awaitable[T]],
        *,
        seconds: float | None = None,
        repeat_on: type[UnavailableError] | tuple[()] = TransientError,
    ) -> T:
        """`call` is told whether it is being repeated."""

        async def open_and_call(repeated: bool) -> T:
            async with self._opening:
                if not self.is_open:
                    await self.service.open()
                    self.is_open = True
            return await call(repeated)

        first = call if self.is_open else open_and_call
        try:
            result = await persist(first, seconds or self.timeout, self.service.url, repeat_on)
        except UnavailableError:
            self.reachable = False
            raise
        self.reachable = True
        return result
