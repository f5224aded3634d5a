"""Blocking work for an event loop.

The standard executors join their threads at exit, so a handler that never returns would keep its
process alive. These threads are daemons.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_Work = tuple[Callable[[], Any], "asyncio.Future[Any]"]
_Done = tuple["asyncio.Future[Any]", Any, BaseException | None]

#: How often an idle thread looks whether its loop was closed with no word to it.
_IDLE_SECONDS = 5.0


class Threads:
    """Up to `size` threads, started as needed, that serve the loop they were made in."""

    def __init__(self, size: int, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._size = size
        self._name = name
        self._started = 0
        self._unfinished = 0
        self._work: SimpleQueue[_Work | None] = SimpleQueue()
        self._done: SimpleQueue[_Done] = SimpleQueue()
        self._collecting = False

    def run(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        """Cancelling the future skips work that hasn't started, and abandons work that has."""
        future: asyncio.Future[T] = self._loop.create_future()
        if self._started <= self._unfinished and self._started < self._size:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            self._started += 1
        self._unfinished += 1
        self._work.put((work, future))
        return future

    def close(self) -> None:
        for _ in range(self._started):
            self._work.put(None)
        self._started = 0

    def _next(self) -> _Work | None:
        while not self._loop.is_closed():
            try:
                return self._work.get(timeout=_IDLE_SECONDS)
            except Empty:
                continue
        return None

    def _serve(self) -> None:
        while (item := self._next()) is not None:
            self._done.put(_perform(*item))
            del item
            if not self._collecting:  # One wake-up of the loop serves all that finish meanwhile.
                self._collecting = True
                with suppress(RuntimeError):  # The loop is closed.
                    self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._collecting = False
        while not self._done.empty():
            future, result, error = self._done.get()
            self._unfinished -= 1
            if future.cancelled():
                continue
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)


def _perform(work: Callable[[], Any], future: "asyncio.Future[Any]") -> _Done:
    try:
        return future, None if future.cancelled() else work(), None
    except StopIteration as error:  # The one exception that a future refuses to carry.
        wrapper = RuntimeError("the function raised StopIteration")
        wrapper.__cause__ = error
        return future, None, wrapper
    except BaseException as error:
        return future, None, error


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine whose awaits all block and never suspend, with no event loop.

    This lets logic that is written once, as async code, serve blocking drivers too.
    """
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("a blocking call tried to wait for an event loop")
