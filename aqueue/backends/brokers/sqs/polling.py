"""Long polls that keep a little of one queue at hand."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import Context

from aqueue.backends.brokers.sqs.queues import MOST_ENTRIES

_MOST_POLLS = 16
#: A poll that stays open this long has found its queue empty.
_PROMPT = 0.5


class Poller:
    """One poll while the queue is quiet; more, as far as there is room, while it has a backlog."""

    def __init__(
        self,
        poll: Callable[[int], Awaitable[int]],
        is_wanted: Callable[[], bool],
        waiting: Callable[[], int],
        slots: int,
        on_error: Callable[[], None],
    ) -> None:
        self.polls: set[asyncio.Task[None]] = set()
        self.error: BaseException | None = None
        self._is_wanted = is_wanted
        self._poll = poll
        self._waiting = waiting
        self._on_error = on_error
        self._size = min(2 * slots, MOST_ENTRIES)
        self._room = max(slots, self._size)
        self._was_full = False
        self._answered = False
        self._polled_at = 0.0

    @property
    def is_behind(self) -> bool:
        if self._answered and not self._was_full:
            return False
        return not self.polls or time.monotonic() - self._polled_at < _PROMPT

    def fill(self) -> None:
        """Open as many polls as are wanted now."""
        most = _MOST_POLLS if self._was_full else 1
        while self._is_wanted() and self.error is None and len(self.polls) < most:
            if self._waiting() + (len(self.polls) + 1) * self._size > self._room:
                break
            self._polled_at = time.monotonic()
            task = asyncio.get_running_loop().create_task(self._poll_once(), context=Context())
            self.polls.add(task)
            task.add_done_callback(self._ended)

    async def _poll_once(self) -> None:
        self._was_full = await self._poll(self._size) == self._size
        self._answered = True

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self.polls.discard(task)
        if task.cancelled():
            return
        if error := task.exception():
            self.error = error
            self._on_error()
        self.fill()
