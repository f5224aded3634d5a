"""Points an application at temporary SQLite files for a while. All else is the real runtime."""

import copy
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec import UNSET

from aqueue.app.jobs import JobPusher
from aqueue.app.queue import JobQueue
from aqueue.db.sqlite import clock_offsets
from aqueue.model.codec import load_args
from aqueue.model.durations import Duration, to_seconds
from aqueue.model.job import StoredJob
from aqueue.model.records import JobRecord
from aqueue.runtime.attempt import RunningJob
from aqueue.runtime.listeners import Listener
from aqueue.runtime.scheduler import Scheduler
from aqueue.runtime.settings import BOUND_FILE
from aqueue.runtime.setup import Setup
from aqueue.worker import Worker

_ALL = 2**31 - 1


class _Errors(Listener):
    def __init__(self) -> None:
        self.raised: list[BaseException] = []

    def on_failed(self, job: RunningJob, error: BaseException, permanent: bool) -> None:
        self.raised.append(error)


class Capture:
    """What `capture` yields."""

    def __init__(self, app: JobQueue[Any], folder: str) -> None:
        self._app = app
        self._folder = folder

    async def pushed(self, job: JobPusher[..., Any] | str | None = None) -> list[JobRecord]:
        """The waiting jobs, due or not, in push order. `args` is typed, and not redacted."""
        name = job.name if isinstance(job, JobPusher) else job
        if name is not None and not isinstance(name, str):
            raise TypeError(f"pushed() takes a job or its name, not {type(job).__name__}")
        waiting: list[StoredJob] = []
        for each in self._connections():
            connection = self._app._loops.get().connection(each)
            history = connection.require("history").history
            waiting += await connection.call(history, "pending", None, name, _ALL)
        waiting.sort(key=lambda stored: stored.id)
        return [replace(self._app._show(stored), args=self._args(stored)) for stored in waiting]

    async def drain(self, *, raise_errors: bool = True, concurrency: int = 50) -> int:
        """Run what is due, and what that pushes, and count the attempts.

        Then raises the error of the first attempt that failed, even if its job will be retried.
        """
        setup, errors = self._app._setup, _Errors()
        total, ran = 0, -1
        setup.listeners.add(errors)
        try:
            async with setup.running(reuse=True):
                with _replaced(setup, lifespan=None):  # Entered once, not by each worker.
                    while ran:
                        ran = sum([await self._work(at, concurrency) for at in self._connections()])
                        total += ran
        finally:
            setup.listeners.remove(errors)
        if raise_errors and errors.raised:
            raise errors.raised[0]
        return total

    def advance(self, seconds: Duration) -> None:
        """Move the queue's clock forward. `time.time()` and `datetime.now()` stay as they are."""
        clock_offsets[self._folder] += to_seconds(seconds, "seconds")

    async def _work(self, connection: str | None, concurrency: int) -> int:
        queues = await self._app.connection(connection).stats_by_queue()
        worker = Worker(
            self._app,
            queues=queues,
            connection=connection,
            concurrency=concurrency,
            until_empty=True,
        )
        await worker.run()
        return worker.processed

    def _connections(self) -> list[str | None]:
        # From the files, because a job in a child process may have pushed to a new one.
        names = sorted(file.stem for file in Path(self._folder).glob("*.db"))
        return [None, *(name for name in names if name != BOUND_FILE)]

    def _args(self, job: StoredJob) -> dict[str, Any]:
        definition = self._app._setup.definitions.get(job.name)
        return load_args(job.args) if definition is None else definition.codec.decode(job.args)


@asynccontextmanager
async def capture(app: JobQueue[Any], *, state: object = UNSET) -> AsyncIterator[Capture]:
    """Keep all that `app` pushes in temporary files, until the block ends.

    With `state`, that is `app.state` throughout, and the app's lifespan is not entered.
    """
    if not isinstance(app, JobQueue):
        raise TypeError(f"capture takes a JobQueue, not {type(app).__name__}")
    setup = app._setup
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="aqueue-"))
        clock_offsets[folder] = 0.0
        stack.callback(clock_offsets.pop, folder)
        settings = copy.copy(setup.settings)
        settings.captured_in = folder
        stack.enter_context(_replaced(setup, settings=settings, create_tables=True, wakers=[]))
        if state is not UNSET:
            stack.enter_context(
                _replaced(setup, lifespan=lambda: nullcontext(state), states=[state])
            )
        await stack.enter_async_context(app._loops.set_aside())
        # Schedules start now, so that `advance` passes their ticks.
        for name in {each.options.get("connection") for each in setup.definitions.values()}:
            if (scheduler := Scheduler(app._loops.get(), name)).schedules:
                await scheduler.run_once()
        yield Capture(app, folder)


@contextmanager
def _replaced(setup: Setup, **fields: object) -> Iterator[None]:
    before = {name: getattr(setup, name) for name in fields}
    vars(setup).update(fields)
    try:
        yield
    finally:
        vars(setup).update(before)
