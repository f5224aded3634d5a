import asyncio
import contextvars
import threading
from contextlib import asynccontextmanager

import pytest

from aqueue import AqueueError, Worker, WorkerStuckError, current_job
from aqueue.runtime import slots
from tests.harness import ONCE, at_once, drain, until

one_backend = pytest.mark.backends("sqlite")

ERRORS = {
    "CancelledError": asyncio.CancelledError,
    "TimeoutError": TimeoutError,
    "SystemExit": SystemExit,
    "KeyboardInterrupt": KeyboardInterrupt,
    "ExceptionGroup": lambda: ExceptionGroup("several", [ValueError(1), OSError(2)]),
    "RuntimeError": StopIteration,
}


async def test_whatever_a_handler_raises_fails_only_that_attempt(app):
    done = []

    @app.job(retry=ONCE)
    async def in_task(error: str):
        raise ERRORS[error]()

    @app.job(retry=ONCE)
    def in_thread(error: str):
        raise ERRORS[error]()

    @app.job
    async def healthy():
        await asyncio.sleep(0.05)
        done.append(True)

    await healthy.push()
    await app.push_many(job.prepare(error) for job in (in_task, in_thread) for error in ERRORS)
    await drain(app)
    records = await app.failed.list()
    assert done == [True]
    assert len(records) == 2 * len(ERRORS)
    assert all(record.exception == record.args["error"] for record in records)


@one_backend
async def test_a_handler_that_cancels_its_own_task_fails(app):
    @app.job(retry=ONCE)
    async def quits():
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

    await quits.push()
    await drain(app)
    assert [record.exception for record in await app.failed.list()] == ["CancelledError"]


@one_backend
async def test_each_attempt_has_its_own_task_and_context(app):
    variable, seen = contextvars.ContextVar("variable", default=None), []
    together = asyncio.Barrier(3)

    @app.job
    async def isolated(number: int):
        before = variable.get()
        variable.set(number)
        await together.wait()
        seen.append((before, variable.get() == number, asyncio.current_task()))

    await app.push_many(isolated.prepare(number) for number in range(6))
    await drain(app, concurrency=3)
    assert [each[:2] for each in seen] == [(None, True)] * 6
    assert len({each[2] for each in seen}) == 6


@one_backend
async def test_every_slot_can_hold_a_thread(app):
    together, ids = threading.Barrier(50, timeout=30), []

    @app.job(retry=ONCE)
    def blocking():
        together.wait()
        ids.append(current_job().id)

    refs = await app.push_many(blocking.prepare() for _ in range(50))
    await drain(app)
    assert sorted(ids) == [ref.id for ref in refs]


@one_backend
async def test_calling_a_job_just_calls_its_function(app):
    @app.job
    async def double(number: int) -> int:
        """Twice as much."""
        return 2 * number

    assert await double(2) == 4
    assert double.__doc__ == "Twice as much."
    assert not callable(double.using(delay=1))
    assert (await app.stats()).pending == 0
    with pytest.raises(AqueueError, match="only while a job"):
        current_job()


@one_backend
async def test_a_plain_decorator_around_an_async_handler_is_awaited(app):
    async def inner():
        return "ran"

    ref = await app.job(lambda: inner(), name="wrapped").push()
    await drain(app)
    assert await ref.result() == "ran"


async def test_a_timeout_cancels_the_handler_and_lets_it_clean_up(app):
    cleaned = []

    @app.job(timeout=0.05, retry=at_once(2))
    async def hangs():
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(current_job().cancel_requested)

    @app.job(timeout=None)
    async def unhurried():
        await asyncio.sleep(0.2)

    await app.push_many([unhurried.prepare(), hangs.prepare()])
    await drain(app)
    (record,) = await app.failed.list()
    assert (record.exception, record.attempts, cleaned) == ("JobTimeoutError", 2, [True, True])


async def test_a_thread_that_outlives_its_timeout_never_overlaps_its_retry(make_app):
    app, let_go, log = make_app(lease=1), threading.Event(), []

    @app.job(timeout=0.05, retry=at_once(2))
    def stubborn():
        job = current_job()
        log.append(("start", job))
        let_go.wait(60)
        log.append(("end", job))

    await stubborn.push()
    async with Worker(app, maintenance_interval=0.1), Worker(app, maintenance_interval=0.1):
        await until(lambda: log and log[0][1].cancel_requested)
        await asyncio.sleep(2)  # Two leases, in which no second run may start.
        let_go.set()
        await until(lambda: len(log) == 4)
    assert [(event, job.attempt) for event, job in log] == [
        ("start", 1),
        ("end", 1),
        ("start", 2),
        ("end", 2),
    ]


@one_backend
async def test_a_worker_whose_every_slot_is_stuck_stops_with_an_error(app, monkeypatch):
    monkeypatch.setattr(slots, "STUCK_SECONDS", 0.1)
    let_go = threading.Event()

    @app.job(timeout=0.01)
    def stubborn():
        let_go.wait(60)

    await app.push_many(stubborn.prepare() for _ in range(2))
    try:
        with pytest.raises(WorkerStuckError, match="stubborn"):
            await Worker(app, concurrency=2, grace=0).run()
        assert (await app.stats()).in_progress == 2  # Left to their leases.
    finally:
        let_go.set()


@one_backend
async def test_lifespan_is_entered_once_a_worker_and_middleware_around_each_attempt(make_app):
    log = []

    @asynccontextmanager
    async def lifespan():
        log.append("open")
        yield {"pool": 1}
        log.append("close")

    def layer(name):
        @asynccontextmanager
        async def middleware(job):
            log.append(f"enter {name} {job.attempt}")
            try:
                yield
            except ValueError:
                log.append(f"error {name}")
                raise

        return middleware

    app = make_app(lifespan=lifespan, middleware=[layer("outer"), layer("inner")])

    @app.job(retry=at_once(2))
    def uses_state():
        log.append(app.state["pool"])
        if current_job().attempt == 1:
            raise ValueError

    await uses_state.push()
    await drain(app)
    assert log == [
        "open",
        *["enter outer 1", "enter inner 1", 1, "error inner", "error outer"],
        *["enter outer 2", "enter inner 2", 1],
        "close",
    ]
    with pytest.raises(AqueueError, match="lifespan"):
        _ = app.state
