"""Messages that were received and are neither claimed nor passed on yet."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress

from aqueue.backends.brokers.messages import Message
from aqueue.model.errors import AqueueError
from aqueue.support.calls import cancel_and_wait, persist


class Inbox:
    def __init__(
        self,
        pass_on: Callable[[Sequence[Message]], Awaitable[None]],
        on_room: Callable[[], None],
        timeout: float,
    ) -> None:
        #: By queue, in order of arrival.
        self.ready: defaultdict[str, deque[Message]] = defaultdict(deque)
        #: To be given back to the broker.
        self.leaving: list[Message] = []
        self._pass_on = pass_on
        self._on_room = on_room
        self._timeout = timeout
        self._mover: asyncio.Task[None] | None = None

    def __iter__(self) -> Iterator[Message]:
        yield from self.leaving
        for waiting in self.ready.values():
            yield from waiting

    def count(self, queue: str) -> int:
        return len(self.ready[queue]) + len(self.leaving)

    def give_back(self, which: Callable[[Message], bool] = lambda message: True) -> None:
        for waiting in self.ready.values():
            for _ in range(len(waiting)):
                message = waiting.popleft()
                (self.leaving if which(message) else waiting).append(message)
        self.move()

    def has_older_than(self, moment: float) -> bool:
        return any(waiting and waiting[0].received_at < moment for waiting in self.ready.values())

    def move(self) -> None:
        """Start passing on what is leaving. What the broker won't take stays for the next call."""
        if self.leaving and (self._mover is None or self._mover.done()):
            # In a task of its own: cut short, a move would leave two copies.
            self._mover = asyncio.create_task(self._move_all())

    async def flush(self) -> None:
        self.move()
        if self._mover is not None and not self._mover.done():
            await asyncio.wait([self._mover])

    async def close(self) -> None:
        await cancel_and_wait(self._mover)

    async def _move_all(self) -> None:
        with suppress(AqueueError):
            while self.leaving:
                await persist(self._move_some, self._timeout, "the broker")

    async def _move_some(self, repeated: bool) -> None:
        batch = self.leaving[:200]
        await self._pass_on(batch)
        del self.leaving[: len(batch)]
        self._on_room()
