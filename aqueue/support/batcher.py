"""Group commit with no timers: what arrives while one batch is in flight leaves as the next."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextvars import Context
from typing import Generic, TypeVar

from aqueue.support.calls import cancel_and_wait

T = TypeVar("T")

BATCH_ITEMS = 1000
BATCH_BYTES = 4 * 1024 * 1024


def chunks(
    items: Iterable[T], weigh: Callable[[T], int], most_bytes: int = BATCH_BYTES
) -> Iterator[list[T]]:
    """Lists within both limits. An item heavier than `most_bytes` goes alone."""
    chunk: list[T] = []
    total = 0
    for item in items:
        weight = weigh(item)
        if chunk and (total + weight > most_bytes or len(chunk) == BATCH_ITEMS):
            yield chunk
            chunk, total = [], 0
        chunk.append(item)
        total += weight
    if chunk:
        yield chunk


class Batcher(Generic[T]):
    """Hands everything that is waiting to `send`, one call at a time. `send` must not raise."""

    def __init__(self, send: Callable[[list[T]], Awaitable[None]]) -> None:
        self._send = send
        self._waiting: list[T] = []
        self._task: asyncio.Task[None] | None = None

    def add(self, item: T) -> None:
        self._waiting.append(item)
        if self._task is None:
            self._start()

    async def flush(self) -> None:
        while self._task is not None:
            await asyncio.wait([self._task])

    async def abandon(self) -> list[T]:
        """Stop at once, and return the items that were never sent."""
        unsent, self._waiting = self._waiting, []
        await cancel_and_wait(self._task)
        return unsent

    def _start(self) -> None:
        # A task of its own and an empty context: the batch belongs to no one caller.
        self._task = asyncio.get_running_loop().create_task(self._drain(), context=Context())
        self._task.add_done_callback(self._ended)

    async def _drain(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            await self._send(batch)

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._task = None
        if self._waiting:
            self._start()
