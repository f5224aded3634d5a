"""Deadlines and repeats for calls to a server."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from aqueue.model.errors import TransientError, UnavailableError

T = TypeVar("T")


def pauses(first: float, longest: float) -> Iterator[float]:
    """Growing, jittered pauses, so that a fleet doesn't come back all at once."""
    pause = first
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(pause * 2, longest)


async def persist(
    call: Callable[[bool], Awaitable[T]],
    seconds: float,
    server: object,
    repeat_on: type[UnavailableError] | tuple[()] = TransientError,
) -> T:
    """Await `call(repeated)` until it goes through, for at most `seconds`."""
    last: UnavailableError | None = None
    waits = None
    try:
        async with asyncio.timeout(seconds) as deadline:
            while True:
                try:
                    return await call(last is not None)
                except repeat_on as error:
                    last = error
                waits = waits or pauses(0.002, 0.5)
                await asyncio.sleep(next(waits))
    except TimeoutError:
        if not deadline.expired():
            raise
    if last is None:
        raise UnavailableError(f"{server} did not answer within {seconds:g} s")
    raise type(last)(f"{last} (tried for {seconds:g} s)")


async def finish(task: "asyncio.Future[T]", on_cancel: Callable[[], None]) -> T:
    """Await `task` to its end even if the caller is cancelled, and only then pass that on."""
    cancelled: asyncio.CancelledError | None = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
            on_cancel()
    result = task.result()
    if cancelled is not None:
        raise cancelled
    return result


async def cancel_and_wait(*tasks: "asyncio.Future[Any] | None") -> None:
    """End tasks whose errors have been, or needn't be, dealt with."""
    pending = {task for task in tasks if task is not None}
    while pending:  # Asked again, because some drivers swallow a cancellation.
        for task in pending:
            task.cancel()
        done, pending = await asyncio.wait(pending, timeout=0.5)
        for task in done:
            if not task.cancelled():
                task.exception()


class Signal:
    """An event that can be waited for with a time limit, and that is reset by waking a waiter."""

    def __init__(self) -> None:
        self._is_set = False
        self._waiters: list[asyncio.Future[None]] = []

    def set(self) -> None:
        self._is_set = True
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)

    def clear(self) -> None:
        self._is_set = False

    async def wait(self, seconds: float | None = None) -> None:
        if not self._is_set:
            loop = asyncio.get_running_loop()
            self._waiters.append(waiter := loop.create_future())
            timer = None if seconds is None else loop.call_later(seconds, self.set)
            try:
                await waiter
            finally:
                if timer is not None:
                    timer.cancel()
        self._is_set = False
