"""Figures that are costly to read, shared by all who ask for them."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any, Generic, TypeVar

T = TypeVar("T")

#: A reading lasts at least this many times as long as it took, which bounds the server's load.
_REST = 10


class Reading(Generic[T]):
    """The latest result of `read`, which is called at most once in `lifetime` seconds."""

    def __init__(self, read: Callable[[], Coroutine[Any, Any, T]], lifetime: float) -> None:
        self._read = read
        self._lifetime = lifetime
        self._task: asyncio.Task[None] | None = None
        self._value: T | None = None
        self._error: Exception | None = None
        self._good_until = 0.0

    async def get(self, patience: float, stale_for: float = math.inf) -> T | None:
        """Wait that long for a fresh result, then settle for the one before, or None.

        One that lapsed over `stale_for` seconds ago is dropped. If the latest read failed, raises
        its error.
        """
        task = self._task
        idle = task is None or task.done() or task.get_loop() is not asyncio.get_running_loop()
        if task is None or (idle and monotonic() >= self._good_until):
            task = self._task = asyncio.create_task(self._renew())
            idle = False
            if monotonic() - self._good_until > stale_for:
                self._value = None
        if not idle:
            await asyncio.wait([task], timeout=patience)
        return self.latest()

    def latest(self) -> T | None:
        if self._error is not None:
            raise self._error.with_traceback(None)
        return self._value

    async def _renew(self) -> None:
        began = monotonic()
        try:
            self._value, self._error = await self._read(), None
        except Exception as error:
            self._value, self._error = None, error
        else:
            self._good_until = monotonic() + max(self._lifetime, _REST * (monotonic() - began))
