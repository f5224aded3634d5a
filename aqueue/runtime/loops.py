"""One application, many event loops: each gets links of its own, closed when it ends."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress

from aqueue.runtime.resources import Resources
from aqueue.runtime.setup import Setup
from aqueue.support.threads import run_blocking

_Entry = tuple[Resources, AsyncGenerator[None, None]]

_CLOSE_SECONDS = 5.0


class PerLoop:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._entries: dict[asyncio.AbstractEventLoop, _Entry] = {}
        _instances.add(self)

    def get(self) -> Resources:
        loop = asyncio.get_running_loop()
        entry = self._entries.get(loop)
        if entry is None:
            for other in list(self._entries):
                if other.is_closed():
                    self._entries.pop(other, None)
            resources = Resources(self._setup)
            entry = self._entries[loop] = resources, self._close_with_loop(loop, resources)
            run_blocking(entry[1].asend(None))  # type: ignore[arg-type, unused-ignore]
        return entry[0]

    async def close(self) -> None:
        if (entry := self._entries.get(asyncio.get_running_loop())) is not None:
            await entry[1].aclose()

    @asynccontextmanager
    async def set_aside(self) -> AsyncIterator[None]:
        """For a while, every loop gets new links. Then those are closed and the old ones return."""
        before, self._entries = self._entries, {}
        try:
            yield
        finally:
            try:
                await self.close()
                for loop, (_, closer) in list(self._entries.items()):
                    if loop.is_running():
                        closing = asyncio.run_coroutine_threadsafe(_finish(closer), loop)
                        with suppress(TimeoutError):  # That loop is blocked, perhaps by our caller.
                            await asyncio.wait_for(asyncio.wrap_future(closing), _CLOSE_SECONDS)
            finally:
                self._entries = before

    async def _close_with_loop(
        self, loop: asyncio.AbstractEventLoop, resources: Resources
    ) -> AsyncGenerator[None, None]:
        # A loop has no hook for its end, but `asyncio.run` does finish its async generators.
        try:
            yield
        finally:
            self._entries.pop(loop, None)
            await resources.close()

    def disown(self) -> None:
        """In a forked child: forget the parent's links, and see that they are never finalised.

        A driver's finaliser would say goodbye on a socket that the parent is still using.
        """
        if self._entries:
            import ctypes

            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._entries))
            self._entries = {}


async def _finish(closer: AsyncGenerator[None, None]) -> None:
    await closer.aclose()


_instances: weakref.WeakSet[PerLoop] = weakref.WeakSet()


def _after_fork() -> None:
    for instance in _instances:
        instance.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
