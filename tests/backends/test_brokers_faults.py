# ruff: noqa: F811
"""The brokers' faults as users meet them: through the public API, with real processes."""

import asyncio
import os
import sys
import time

import pytest

from aqueue import JobQueue, Retry, Worker, current_job
from aqueue.backends.brokers.base import Broker
from aqueue.model.errors import BackendError
from tests.backends.brokers import eventually, rig  # noqa: F401

pytestmark = pytest.mark.backends("rabbitmq", "sqs")

PROGRAM = """
import asyncio, os
from aqueue import JobQueue, Retry

app = JobQueue(lease=1)

@app.job(retry=Retry(max_attempts=int(os.environ["ATTEMPTS"]), base_delay=0))
async def work(n: int):
    if n < 0:
        await asyncio.sleep(0.3)
        os._exit(9)
    await asyncio.sleep(float(os.environ["SECONDS_EACH"]))
    print(n, flush=True)
"""


@pytest.fixture
async def app(rig, failed_url):
    await rig.broker()
    async with JobQueue(rig.url, failed_store=failed_url, lease=1) as app:
        yield app


async def restart_worker_until(done, rig, failed_url, folder, *flags, attempts, seconds_each):
    """Returns the jobs that completed. A worker that dies is replaced."""
    (folder / "jobs.py").write_text(PROGRAM)
    settings = {"AQUEUE_URL": rig.url, "AQUEUE_FAILED_STORE": failed_url}
    settings |= {"ATTEMPTS": str(attempts), "SECONDS_EACH": str(seconds_each)}
    output, worker = folder / "completed", None

    def completed():
        return {int(line) for line in output.read_text().split()}

    async def step():
        nonlocal worker
        if worker is None or worker.returncode is not None:
            worker = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "aqueue.worker", "jobs", *flags),
                cwd=folder,
                env=os.environ | settings,
                stdout=sink,
            )
        return await done(completed())

    with output.open("a") as sink:
        try:
            await eventually(step, timeout=90)
        finally:
            if worker.returncode is None:
                worker.kill()
            await worker.wait()
    return completed()


async def test_foreign_messages_between_jobs_are_recorded_and_deleted(app, rig):
    ran, foreign = [], [b"plain text", b"[]", b'{"task": "tasks.add", "args": [1, 2]}']

    @app.job
    async def work(n: int):
        ran.append(n)

    for n, body in enumerate(foreign):
        await work.push(n)
        await rig.send_raw(body)
    await Worker(app, until_empty=True).run()
    assert sorted(ran) == [0, 1, 2]
    assert [record.exception for record in await app.failed.list()] == ["ForeignMessageError"] * 3
    stats = await app.stats()
    assert (stats.pending, stats.in_progress or 0, stats.failed) == (0, 0, 3)


async def test_a_refused_retry_is_kept_and_holds_up_no_completion(app, rig, monkeypatch):
    ran = []

    @app.job(retry=Retry(max_attempts=2, base_delay=0))
    async def work(n: int):
        ran.append((n, current_job().attempt))
        if ran[-1] == (0, 1):
            raise ValueError

    async def refuse(self, parcels):
        for parcel in parcels:
            parcel.refusal = BackendError("no room")

    await work.push(0)
    await app.push_many(work.prepare(n) for n in range(1, 30))
    with monkeypatch.context() as patch:
        patch.setattr(Broker, "_send_unstored", refuse)
        async with Worker(app, concurrency=2):
            await eventually(lambda: len(ran) == 30)
            patch.undo()
            await eventually(lambda: (0, 2) in ran)
    assert len(ran) == 31


async def test_prefetched_jobs_with_one_attempt_outlive_a_killed_worker(
    app, rig, failed_url, tmp_path
):
    for n in [-1, *range(5)]:
        await app.push("work", {"n": n}, retry=Retry(max_attempts=1))

    async def done(completed):
        failed = await app.failed.count()
        return failed and len(completed) + failed >= 6

    completed = await restart_worker_until(
        done, rig, failed_url, tmp_path, "--concurrency", "1", attempts=1, seconds_each=0
    )
    assert completed == set(range(5))
    [record] = await app.failed.list()
    assert (record.args, record.exception) == ({"n": -1}, "LeaseExpiredError")


async def test_a_job_that_kills_its_worker_takes_no_neighbour_along(app, rig, failed_url, tmp_path):
    for n in [-1, *range(6)]:
        await app.push("work", {"n": n}, retry=Retry(max_attempts=2, base_delay=0))

    async def done(completed):
        failed = await app.failed.count()
        return failed and len(completed) + failed >= 7

    completed = await restart_worker_until(
        done, rig, failed_url, tmp_path, attempts=2, seconds_each=0.4
    )
    assert completed == set(range(6))
    assert [record.args for record in await app.failed.list()] == [{"n": -1}]


async def test_a_delay_of_many_leases_runs_once_through_restarts(rig, failed_url):
    await rig.broker()
    app, ran = JobQueue(rig.url, failed_store=failed_url, lease=0.3), []

    @app.job
    async def work():
        ran.append((time.time(), current_job().attempt))

    async with app:
        due = time.time() + 3
        await work.using(delay=3).push()
        while not ran:
            await Worker(app, max_runtime=0.4).run()
        await Worker(app, until_empty=True).run()
    [(started, attempt)] = ran
    assert started >= due
    assert attempt == 1
