"""A worker as a process: its event loop, its signals, and an exit that no handler can hold up."""

import asyncio
import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
#: How long what is left over may take to end, once the worker has stopped.
_LEFTOVER_SECONDS = 1.0


def on_stop_signal(action: Callable[[], object]) -> None:
    """Not the loop's own signal handlers: a forked child's signals would reach them too."""
    own_pid = os.getpid()

    def handle(number: int, _: FrameType | None) -> None:
        if os.getpid() == own_pid:
            action()
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in _STOP_SIGNALS:
        signal.signal(number, handle)
        atexit.register(signal.signal, number, signal.SIG_IGN)  # A late one keeps the exit code.


def run_and_exit(main: Coroutine[Any, Any, int]) -> NoReturn:
    """Run `main` and exit with its code. `asyncio.run` would wait for handlers that won't stop."""
    loop = _new_loop()
    asyncio.set_event_loop(loop)
    code = loop.run_until_complete(main)
    if not loop.run_until_complete(_end_leftovers()):
        _exit_now(code)
    asyncio.set_event_loop(None)
    loop.close()
    _bound_wait_for_threads(code)
    sys.exit(code)


def exit_soon(code: int) -> None:
    """Unless the process ends by itself first."""
    timer = threading.Timer(_LEFTOVER_SECONDS, _exit_now, [code])
    timer.daemon = True
    timer.start()
    atexit.register(timer.cancel)


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


async def _end_leftovers() -> bool:
    """False if a task won't end."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    if tasks and (await asyncio.wait(tasks, timeout=_LEFTOVER_SECONDS))[1]:
        return False
    closing = asyncio.create_task(asyncio.get_running_loop().shutdown_asyncgens())
    return not (await asyncio.wait([closing], timeout=_LEFTOVER_SECONDS))[1]


def _bound_wait_for_threads(code: int) -> None:
    """Python joins executors' threads before it exits, and a handler may have left one busy."""
    joining, joined = threading.Event(), threading.Event()

    def watch() -> None:
        joining.wait()
        if not joined.wait(_LEFTOVER_SECONDS):
            _exit_now(code)

    threading.Thread(target=watch, name="aqueue-exit", daemon=True).start()
    threading._register_atexit(joining.set)  # type: ignore[attr-defined]
    atexit.register(joined.set)


def _exit_now(code: int) -> NoReturn:
    if threading.current_thread() is not threading.main_thread():
        atexit.unregister(signal.signal)  # Only the main thread may call it.
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
