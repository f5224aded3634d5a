"""An event loop for callers that have none: one daemon thread a process, started on first use."""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, TypeVar

from aqueue.support.threads import run_blocking

T = TypeVar("T")

_EXIT_SECONDS = 3.0

# inline:// runs handlers on the loop. One that pushes in turn may be blocking it, so gets another.
_depth = ContextVar("aqueue_sync_depth", default=0)
_loops: dict[int, asyncio.AbstractEventLoop] = {}
_loops_lock = threading.Lock()
_inherited: list[asyncio.AbstractEventLoop] = []


class Caller:
    """A thread that waits for the loop, and meanwhile runs what has to run on that very thread."""

    def __init__(self) -> None:
        self._mail: SimpleQueue[Callable[[], None] | tuple[Any, BaseException | None]]
        self._mail = SimpleQueue()
        self._task: asyncio.Task[None] | None = None

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """From the loop: have the waiting thread run `work`, an async function that only blocks."""
        done: Future[T] = Future()
        self._mail.put(lambda: _perform(done, lambda: run_blocking(work())))
        return await asyncio.wrap_future(done)

    def wait_for(self, call: Callable[[], Awaitable[T]]) -> T:
        """Run `call` on the loop, in a copy of this thread's context."""
        depth = _depth.get()
        loop = _loop_at(depth)
        loop.call_soon_threadsafe(self._start, call, depth)
        try:
            while not isinstance(mail := self._mail.get(), tuple):
                mail()
        except BaseException:  # Ctrl-C, or a server's signal handler.
            loop.call_soon_threadsafe(self._cancel)
            raise
        result: T = mail[0]
        if mail[1] is not None:
            raise mail[1]
        return result

    def _start(self, call: Callable[[], Awaitable[Any]], depth: int) -> None:
        _depth.set(depth + 1)
        self._task = asyncio.create_task(self._answer(call))

    def _cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()

    async def _answer(self, call: Callable[[], Awaitable[Any]]) -> None:
        try:
            self._mail.put((await call(), None))
        except BaseException as error:  # Even SystemExit is the caller's, and mustn't end the loop.
            self._mail.put((None, error))


def _perform(done: "Future[T]", work: Callable[[], T]) -> None:
    if done.set_running_or_notify_cancel():
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)


class _DaemonExecutor(ThreadPoolExecutor):
    """For host names. The usual one refuses work once the main thread has ended."""

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        done: Future[T] = Future()
        arguments = (done, lambda: work(*args, **kwargs))
        threading.Thread(target=_perform, args=arguments, name="aqueue-sync", daemon=True).start()
        return done


def _loop_at(depth: int) -> asyncio.AbstractEventLoop:
    with _loops_lock:
        if depth not in _loops:
            loop = asyncio.new_event_loop()
            loop.set_default_executor(_DaemonExecutor())
            threading.Thread(target=loop.run_forever, name="aqueue-sync", daemon=True).start()
            _loops[depth] = loop
        return _loops[depth]


@atexit.register
def _close_links() -> None:
    """Links close with a loop's async generators, and send their last wake-ups as they do."""
    while _loops:
        _, loop = _loops.popitem()
        loop.set_exception_handler(lambda *_: None)
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(loop.shutdown_asyncgens(), loop).result(_EXIT_SECONDS)


def _after_fork() -> None:
    """The parent's loops have no thread here. They are kept, so that nothing finalises them."""
    global _loops_lock
    _inherited.extend(_loops.values())
    _loops.clear()
    _loops_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Lent:
    """An object of a waiting thread's, to be used only through `caller.run`."""

    def __init__(self, value: object, caller: Caller) -> None:
        self.value = value
        self.caller = caller
