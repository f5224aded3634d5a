import asyncio
import logging
import signal

import pytest

from aqueue import ConfigurationError, JobQueue, Listener, Worker, current_job
from tests.harness import ONCE, Recorder, drain, events, until
from tests.servers import BROKERS, STATEFUL

one_backend = pytest.mark.backends("sqlite")


def gated(app, **options):
    """A job that runs until the gate is opened."""
    gate, started, finished = asyncio.Event(), [], []

    @app.job(**options)
    async def wait(number: int = 0):
        started.append((number, current_job().attempt))
        await gate.wait()
        finished.append(number)

    return wait, gate, started, finished


async def test_a_worker_runs_as_many_jobs_as_it_has_slots_and_no_more(app, backend):
    wait, gate, started, finished = gated(app)
    await app.push_many(wait.prepare(number) for number in range(12))
    async with Worker(app, concurrency=5) as worker:
        await until(lambda: len(started) >= 5)
        await asyncio.sleep(0.1)
        assert len(started) == 5
        assert worker.healthy
        if backend in STATEFUL:
            assert (await app.stats()).in_progress == 5
        gate.set()
        await until(lambda: len(finished) == 12)
    assert not worker.healthy
    assert sorted(finished) == list(range(12))


async def test_queues_are_a_strict_order(app, backend):
    order = []

    @app.job
    async def note():
        order.append(current_job().queue)

    for queue in ("low", "high", "mail"):
        await app.push_many(note.using(queue=queue).prepare() for _ in range(4))
    if backend in STATEFUL:
        await drain(app, queues=" high, low ", concurrency=1)
        assert order == ["high"] * 4 + ["low"] * 4
    else:  # Among what has arrived, that is.
        await drain(app, queues=["high", "low"], concurrency=1)
        assert sorted(order) == ["high"] * 4 + ["low"] * 4


@pytest.mark.backends(*STATEFUL)
async def test_without_queues_each_named_queue_gets_its_turn(app):
    order = []

    async def note():
        order.append(current_job().queue)

    jobs = [app.job(note, name=queue, queue=queue) for queue in ("high", "mail", "low")]
    await app.push_many(job.prepare() for job in jobs[:2] for _ in range(5))
    await app.push("low", queue="default")
    await drain(app, concurrency=1)
    assert order == ["default", *["high", "mail"] * 5]


async def test_a_push_from_elsewhere_reaches_an_idle_worker(make_app):
    app = make_app()
    _, gate, started, _ = gated(app)
    gate.set()
    async with Worker(app):
        await asyncio.sleep(0.1)
        await make_app().push("wait")
        await until(lambda: started)


@pytest.mark.backends("sqlite", "postgres", "redis", "rabbitmq")
async def test_wake_ups_do_not_depend_on_polling(make_app, queue_url):
    slow_poll = f"{queue_url}{'&' if '?' in queue_url else '?'}poll_interval=600"
    app = make_app(slow_poll)
    _, gate, started, _ = gated(app)
    gate.set()
    async with Worker(app):
        for count, delay in enumerate((0, 0, 0.3), start=1):
            await asyncio.sleep(0.1)
            await make_app().push("wait", delay=delay)
            await until(lambda: len(started) == count, 30)  # noqa: B023


async def test_stopping_lets_running_jobs_finish_and_claims_no_more(app):
    wait, gate, started, finished = gated(app, retry=ONCE)
    await app.push_many(wait.prepare(number) for number in range(3))
    worker = Worker(app, concurrency=1)
    running = asyncio.create_task(worker.run())
    await until(lambda: started)
    worker.stop()
    await asyncio.sleep(0.1)
    gate.set()
    await running
    assert len(finished) == len(started) == 1
    await drain(app)
    assert sorted(started) == [(0, 1), (1, 1), (2, 1)]


@pytest.mark.parametrize("how", ["grace ends", "second stop", "host cancels"])
async def test_jobs_that_are_cut_off_go_back_with_the_attempt_unspent(make_app, how):
    listener = Recorder()
    app = make_app(listeners=[listener])
    wait, gate, started, finished = gated(app, retry=ONCE)
    await wait.push()
    worker = Worker(app, grace=0.05 if how == "grace ends" else 600)
    running = asyncio.create_task(worker.run())
    await until(lambda: started)
    if how == "host cancels":
        running.cancel()
    else:
        worker.stop()
        if how == "second stop":
            worker.stop()
    await asyncio.wait([running])
    assert running.cancelled() == (how == "host cancels")
    assert listener.names() == ["claimed", "released"]
    gate.set()
    await drain(app)
    assert (started, finished) == ([(0, 1), (0, 1)], [0])


async def test_a_job_that_runs_for_many_leases_runs_once_even_while_its_worker_drains(
    make_app, backend
):
    lease = 3 if backend == "sqs" else 1
    app = make_app(lease=lease)
    wait, gate, started, finished = gated(app)
    await wait.push()
    async with Worker(app, grace=600) as first:
        await until(lambda: started)
        async with Worker(app, maintenance_interval=0.05):
            await asyncio.sleep(1.3 * lease)
            first.stop()
            await asyncio.sleep(1.3 * lease)
            gate.set()
            await until(lambda: finished)
    assert started == [(0, 1)]


async def test_max_jobs_only_stops_the_claiming(app, caplog):
    caplog.set_level(logging.INFO, "aqueue")
    ran = []

    @app.job(retry=ONCE)
    async def slow(number: int):
        await asyncio.sleep(0.1)
        ran.append(number)

    await app.push_many(slow.prepare(number) for number in range(5))
    await Worker(app, max_jobs=3, grace=0).run()
    assert len(ran) == 3
    assert events(caplog, "Worker stopped")[0].context == {"reason": "max_jobs", "processed": 3}
    await drain(app)
    assert sorted(ran) == list(range(5))


@one_backend
@pytest.mark.parametrize("limit", [{"max_runtime": 0.05}, {"max_memory_mb": 1}])
async def test_other_limits_end_the_worker_without_cutting_jobs_off(app, caplog, limit):
    caplog.set_level(logging.INFO, "aqueue")
    app.job(asyncio.sleep, name="sleep")
    await app.push("sleep", {"delay": 0.3})
    await Worker(app, grace=0, **limit).run()
    assert [events(caplog, "Worker stopped")[0].context["reason"]] == list(limit)
    assert not events(caplog, "Job released")


@one_backend
async def test_an_embedded_workers_error_is_logged_at_once_and_raised_on_exit(make_app, caplog):
    class Faulty(Listener):
        def on_completed(self, job):
            raise LookupError("listener broke")

    app = make_app(listeners=[Faulty()])
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    host_went_on = False
    with pytest.raises(LookupError, match="listener broke"):
        async with Worker(app) as worker:
            assert [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)] == handlers
            await app.job(lambda: None, name="quick").push()
            await until(lambda: not worker.healthy)
            assert "listener broke" in events(caplog, "Worker failed")[0].message
            await asyncio.sleep(0.1)
            host_went_on = True
    assert host_went_on


@pytest.mark.backends("redis", *BROKERS)
async def test_without_a_failed_store_jobs_can_be_pushed_but_no_worker_starts(make_app):
    app = make_app(failed_store=" ")
    await app.push("anything")
    for refused in (Worker(app).run(), Worker(app).__aenter__(), app.claim(), app.process_next()):
        with pytest.raises(ConfigurationError, match="AQUEUE_FAILED_STORE"):
            await refused


@one_backend
async def test_the_stores_settings_are_checked_before_the_worker_says_it_started(queue_url, caplog):
    caplog.set_level(logging.INFO, "aqueue")
    for store in ("postgres://host:port/db", "ledger", "redis://localhost", "sqlite://"):
        with pytest.raises(ConfigurationError):
            await Worker(JobQueue(queue_url, failed_store=store)).run()
    assert not events(caplog, "Worker started")
