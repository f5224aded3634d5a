"""Stops and cancels that come at awkward moments."""

import asyncio
import logging
import threading
from contextlib import asynccontextmanager

import pytest

from aqueue import Listener, UnavailableError, Worker
from aqueue.backends.sql.leases import SqlLeases
from aqueue.runtime import slots
from tests.harness import ONCE, drain, until

pytestmark = pytest.mark.backends("sqlite")


async def ends(task):
    return bool((await asyncio.wait([task], timeout=20))[0])


async def test_one_stop_and_then_leaving_the_block_keeps_the_grace(app):
    steps = []

    @app.job
    async def slow():
        steps.append("started")
        await asyncio.sleep(0.3)
        steps.append("finished")

    await slow.push()
    async with Worker(app, grace=600) as worker:
        await until(lambda: steps)
        worker.stop()
    assert steps == ["started", "finished"]


@pytest.mark.parametrize("how", ["run is cancelled", "entering is cancelled", "second stop"])
async def test_a_worker_that_hangs_while_starting_can_be_ended(make_app, how):
    entered, let_go = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def lifespan():
        entered.set()
        await let_go.wait()
        yield

    worker = Worker(make_app(lifespan=lifespan))
    task = asyncio.create_task(worker.__aenter__() if "entering" in how else worker.run())
    await entered.wait()
    if how == "second stop":
        worker.stop(), worker.stop()
    else:
        task.cancel()
    try:
        assert await ends(task)
    finally:
        let_go.set()
    assert task.result() is None if how == "second stop" else task.cancelled()


async def test_a_handler_that_will_not_stop_does_not_hold_a_worker_past_its_limit(app, monkeypatch):
    monkeypatch.setattr(slots, "STUCK_SECONDS", 0.1)
    let_go = threading.Event()

    @app.job(timeout=0.01)
    def stubborn():
        let_go.wait(120)

    await stubborn.push()
    try:
        assert await ends(asyncio.create_task(Worker(app, max_jobs=1, grace=0).run()))
        assert (await app.stats()).in_progress == 1
    finally:
        let_go.set()


async def test_a_stop_ends_maintenance_after_its_current_batch(make_app):
    class Stopper(Listener):
        stopped = False

        def on_failed_permanently(self, job, failed_job_id):
            if not self.stopped:
                self.stopped = True
                worker.stop()

    app = make_app(listeners=[Stopper()])
    job = app.job(lambda: None, name="job", expires_in=0)
    await app.push_many(job.prepare() for _ in range(1000))
    worker = Worker(app)
    await worker.run()
    stats = await app.stats()
    assert (stats.pending >= 800, stats.in_progress) == (True, 0)


@pytest.mark.parametrize("call", ["process_next", "claim"])
async def test_a_call_that_is_cancelled_as_it_claims_hands_the_job_back(app, monkeypatch, call):
    claim, leased = SqlLeases.claim, asyncio.Event()

    async def slow_reply(self, request):
        claimed = await claim(self, request)
        leased.set()
        await asyncio.sleep(0.1)
        return claimed

    monkeypatch.setattr(SqlLeases, "claim", slow_reply)
    ref = await app.job(lambda: None, name="job", retry=ONCE).push()
    task = asyncio.create_task(getattr(app, call)())
    await leased.wait()
    task.cancel()
    assert await ends(task) and task.cancelled()
    job = await app.get(ref.id)
    assert (job.status, job.attempts) == ("pending", 0)


@pytest.mark.parametrize("call", ["process_next", "claim"])
async def test_a_claim_that_fails_does_not_swallow_a_cancel(app, monkeypatch, call):
    async def cancel_and_fail(self, request):
        task.cancel()
        await asyncio.sleep(0.01)
        raise UnavailableError("the server is away")

    monkeypatch.setattr(SqlLeases, "claim", cancel_and_fail)
    task = asyncio.create_task(getattr(app, call)())
    assert await ends(task) and task.cancelled()


async def test_cancelling_process_next_hands_back_its_running_job(app):
    started = asyncio.Event()

    @app.job(retry=ONCE)
    async def slow():
        started.set()
        await asyncio.sleep(600)

    ref, before = await slow.push(), asyncio.all_tasks()
    task = asyncio.create_task(app.process_next())
    await started.wait()
    task.cancel()
    assert await ends(task) and task.cancelled()
    job = await app.get(ref.id)
    assert (job.status, job.attempts, asyncio.all_tasks() - before) == ("pending", 0, set())


async def test_a_log_filter_that_raises_is_reported_and_costs_no_job(app, caplog, capsys):
    def broken(record):
        return record.request_id

    caplog.set_level(logging.INFO, "aqueue")
    logging.getLogger("aqueue").addFilter(broken)
    try:
        await app.job(lambda: None, name="job", retry=ONCE).push()
        await drain(app)
    finally:
        logging.getLogger("aqueue").removeFilter(broken)
    assert (await app.stats()).completed == 1
    assert "no attribute 'request_id'" in capsys.readouterr().err
