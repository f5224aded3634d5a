"""Calls a job's handler, inside its middleware."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from contextvars import copy_context
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from aqueue.model.errors import UnknownJobError
from aqueue.runtime.attempt import Attempt, RunningJob
from aqueue.runtime.definition import Definition
from aqueue.runtime.setup import Setup
from aqueue.support.threads import Threads

if TYPE_CHECKING:
    from aqueue.runtime.processes.pool import ProcessPool


def decode(attempt: Attempt) -> tuple[Definition, dict[str, Any]]:
    definition, delivery = attempt.definition, attempt.delivery
    if delivery.problem is not None:
        raise delivery.problem
    if definition is None:
        raise UnknownJobError(f"no job named {delivery.name!r} is registered in this process")
    return definition, definition.codec.decode(delivery.args)


class Handlers:
    def __init__(
        self, setup: Setup, slots: int, start_timeout: Callable[[Attempt], None] = lambda _: None
    ) -> None:
        self._setup = setup
        self._threads = Threads(slots, "aqueue-job")
        self._start_timeout = start_timeout
        self._processes: ProcessPool | None = None

    def close(self) -> None:
        self._threads.close()
        if self._processes is not None:
            self._processes.close()

    def call(
        self, attempt: Attempt, definition: Definition, kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        if self._setup.middleware:
            return self._call_in_middleware(attempt, definition, kwargs)
        return self._call(attempt, definition, kwargs)

    def _call(
        self, attempt: Attempt, definition: Definition, kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        if definition.is_async:
            running: Awaitable[Any] = definition.function(**kwargs)
            return running
        if definition.location is not None:
            return self._pool().run(attempt, definition)
        return self._call_in_thread(attempt, definition, kwargs)

    def _pool(self) -> "ProcessPool":
        if self._processes is None:
            from aqueue.runtime.processes.pool import ProcessPool

            self._processes = ProcessPool(self._setup.settings, self._start_timeout)
        return self._processes

    async def _call_in_middleware(
        self, attempt: Attempt, definition: Definition, kwargs: dict[str, Any]
    ) -> Any:
        async with AsyncExitStack() as stack:
            for middleware in self._setup.middleware:
                await stack.enter_async_context(middleware(RunningJob(attempt)))
            return await self._call(attempt, definition, kwargs)

    async def _call_in_thread(
        self, attempt: Attempt, definition: Definition, kwargs: dict[str, Any]
    ) -> Any:
        # A thread can't be stopped, so its task must stay, and with it the slot and the lease.
        attempt.cancellable = False
        context = copy_context()
        result = await self._threads.run(lambda: context.run(definition.function, **kwargs))
        attempt.cancellable = True
        # A plain decorator around an `async def` looks like a `def`.
        return await result if result is not None and isawaitable(result) else result
