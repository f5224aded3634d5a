"""`Worker`: runs an application's jobs, in the foreground or in the background of a service."""

import asyncio
from collections.abc import Coroutine, Iterable
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

from aqueue.app.queue import JobQueue
from aqueue.model.durations import Duration, to_seconds
from aqueue.model.errors import AqueueError
from aqueue.model.names import check_connection, check_count, check_queue
from aqueue.model.retry import Retry
from aqueue.runtime.resources import Resources
from aqueue.support.calls import finish
from aqueue.worker.shift import Orders, Shift, Terms


class Worker:
    """Claims jobs and runs up to `concurrency` of them at once. It never touches signals.

    `queues` is a strict order. Without it, `default` and every queue that a registered job names
    take turns.
    """

    def __init__(
        self,
        app: JobQueue[Any],
        *,
        queues: Iterable[str] | str | None = None,
        connection: str | None = None,
        concurrency: int = 50,
        retry: Retry = Retry(),  # noqa: B008
        grace: Duration = 25,
        maintenance_interval: Duration | None = 60,
        max_jobs: int | None = None,
        max_runtime: Duration | None = None,
        max_memory_mb: float | None = None,
        until_empty: bool = False,
    ) -> None:
        if not isinstance(app, JobQueue):
            raise TypeError(f"a Worker takes a JobQueue, not {type(app).__name__}")
        if not isinstance(retry, Retry):
            raise TypeError("retry must be a Retry, such as Retry(max_attempts=3)")
        if max_memory_mb is not None and not max_memory_mb > 0:
            raise ValueError(f"max_memory_mb must be more than 0, not {max_memory_mb}")
        self.app = app
        self._terms = Terms(
            queues=None if queues is None else _queue_list(queues),
            connection=None if connection is None else check_connection(connection),
            concurrency=check_count(concurrency, "concurrency"),
            retry=retry,
            grace=to_seconds(grace, "grace"),
            maintenance_interval=_positive(maintenance_interval, "maintenance_interval"),
            max_jobs=None if max_jobs is None else check_count(max_jobs, "max_jobs"),
            max_runtime=_positive(max_runtime, "max_runtime"),
            max_memory_mb=max_memory_mb,
            until_empty=until_empty,
        )
        self._orders = Orders()
        self._task: asyncio.Task[None] | None = None
        self._shift: Shift | None = None

    @property
    def healthy(self) -> bool:
        """It is running, has met no error, and reached its backend when it last tried."""
        shift = self._shift
        if self._task is None or self._task.done() or shift is None or shift.crew is None:
            return False
        return shift.crew.error is None and shift.connection.reachable

    @property
    def processed(self) -> int:
        """How many attempts it has started."""
        return self._shift.crew.slots.started if self._shift and self._shift.crew else 0

    async def run(self) -> None:
        """Work until `stop`, a limit or an error. Cancelling this stops it with no grace."""
        await self._join(self._start(asyncio.Event()))

    def stop(self) -> None:
        """Claim no more, and give running jobs the grace. A second call cuts that short.

        Returns at once, and may be called from any thread.
        """
        orders = self._orders
        orders.stops += 1
        give = orders.stop.set if orders.stops == 1 else orders.stop_now
        if self._task is None:
            give()
        else:
            with suppress(RuntimeError):  # The loop is closed.
                self._task.get_loop().call_soon_threadsafe(give)

    async def __aenter__(self) -> Self:
        started = asyncio.Event()
        task = self._start(started)
        try:
            await started.wait()
        except asyncio.CancelledError:
            self._orders.stop_now()
            await self._join(task)
            raise
        if self._shift is None or self._shift.crew is None:
            await self._join(task)  # Raises what kept it from starting.
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._task is not None:
            self._orders.stops += 1
            self._orders.stop.set()
            await self._join(self._task)

    def _start(self, started: asyncio.Event) -> "asyncio.Task[None]":
        if self._task is not None:
            raise AqueueError("this worker is already running")
        self._shift = None
        # A task of its own, so that cancelling the caller can't cut off the storing of outcomes.
        self._task = asyncio.create_task(self._work(started), name="aqueue-worker")
        self._task.add_done_callback(lambda _: started.set())
        return self._task

    async def _join(self, task: "asyncio.Task[None]") -> None:
        try:
            await finish(task, on_cancel=self._orders.stop_now)
        finally:
            self._task, self._orders = None, Orders()

    async def _work(self, started: asyncio.Event) -> None:
        setup = self.app._setup
        async with Resources(setup) as resources, AsyncExitStack() as stack:
            shift = self._shift = Shift(resources, self._terms, self._orders)

            async def start() -> None:
                await shift.prepare()
                await stack.enter_async_context(setup.running())

            if await _unless(self._orders.skip_grace, start()):
                started.set()
                await shift.run()


async def _unless(event: asyncio.Event, work: Coroutine[Any, Any, None]) -> bool:
    """Await `work` in this task, but cancel it if `event` is set. Returns whether it finished."""
    deadline = asyncio.timeout(None)

    async def watch() -> None:
        await event.wait()
        deadline.reschedule(0)

    watcher = asyncio.create_task(watch())
    try:
        async with deadline:
            await work
    except TimeoutError:
        if not deadline.expired():
            raise
    finally:
        watcher.cancel()
    return not deadline.expired()


def _queue_list(queues: Iterable[str] | str) -> tuple[str, ...]:
    given = [queues] if isinstance(queues, str) else list(queues)
    if not all(isinstance(each, str) for each in given):
        raise TypeError(f"queues takes the names of queues, not {given!r:.80}")
    names = [name.strip() for each in given for name in each.split(",") if name.strip()]
    if not names:
        raise ValueError("queues is empty; leave it out to serve every queue that a job names")
    return tuple(dict.fromkeys(map(check_queue, names)))


def _positive(duration: Duration | None, name: str) -> float | None:
    return None if duration is None else to_seconds(duration, name, positive=True)
