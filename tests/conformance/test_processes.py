"""Real worker processes, and real kills."""

import asyncio
import os
import random
import sys

import pytest

from aqueue import Retry
from tests.harness import ONCE, at_once, refusing_store, until
from tests.servers import STATEFUL


async def test_the_command_exits_1_on_a_refused_write_and_records_once_it_is_mended(
    app, fleet, store_url
):
    ref = await app.push("work", {"number": 1, "fails": True}, retry=ONCE)
    async with refusing_store(store_url):
        worker = fleet.start(lease=1)
        assert await fleet.exit_code(worker) == 1
    assert "job 1 is broken" in fleet.log(worker)
    assert "could not be recorded" in fleet.log(worker)

    fleet.start()
    (record,) = await until(app.failed.list)
    assert (record.job_id, record.attempts, record.exception) == (ref.id, 1, "ValueError")


async def test_workers_killed_at_random_moments_lose_no_job(app, fleet, backend):
    total, kills = (200, 3) if backend == "sqs" else (3000, 6)
    rng = random.Random(1)

    @app.job(retry=at_once(2))
    async def work(number: int, seconds: float, fails: bool): ...

    await app.push_many(
        work.prepare(number, rng.uniform(0, 0.02), number % 7 == 0) for number in range(total)
    )

    def start():
        return fleet.start("--concurrency", 20, "--maintenance-interval", 0.2, lease=2)

    def started():
        return fleet.count("start").total()

    workers = [start(), start()]
    for moment in sorted(rng.sample(range(1, total * 9 // 10), kills)):
        await until(lambda: started() >= moment, 120)  # noqa: B023
        await asyncio.sleep(rng.uniform(0, 0.02))
        workers.pop(0).kill()
        workers.append(start())

    async def accounted_for():
        recorded = {record.args["number"] for record in await app.failed.list(2 * total)}
        return recorded | fleet.count("done").keys() == set(range(total))

    await until(accounted_for, 120)
    if backend in STATEFUL:

        async def finished():
            stats = await app.stats()
            return stats.completed + stats.failed == total

        await until(finished)


async def test_a_job_that_kills_its_process_is_recorded_and_its_neighbours_complete(app, fleet):
    retry = Retry(3, base_delay=0)
    for number in range(20):
        await app.push("work", {"number": number, "seconds": 0.15}, retry=retry)
        if number == 9:
            poison = await app.push("kill_process", {"number": 99, "seconds": 0.05}, retry=retry)
    worker = None

    async def settled():
        nonlocal worker
        if worker is None or worker.poll() is not None:
            worker = fleet.start("--maintenance-interval", 0.1, lease=1)
        records = await app.failed.list()
        return len(records) + len(fleet.count("done")) >= 21 and records

    records = await until(settled, 150)
    assert [(each.job_id, each.message) for each in records] == [
        (poison.id, "Worker lease expired")
    ]
    assert fleet.count("done").keys() == set(range(20))


SECRETIVE_JOBS = """
import asyncio
from contextlib import asynccontextmanager

from aqueue import JobQueue, Listener, Sensitive

class Faulty(Listener):
    def on_failed(self, job, error, permanent):
        raise LookupError(f"could not report {error}")

@asynccontextmanager
async def lifespan():
    async with asyncio.TaskGroup():
        yield

app = JobQueue(listeners=[Faulty()], lifespan=lifespan)

@app.job
async def login(password: Sensitive[str]):
    raise ValueError(password)
"""


@pytest.mark.backends("sqlite")
async def test_a_listeners_error_is_masked_also_when_the_lifespan_wraps_it(app, fleet, tmp_path):
    (tmp_path / "secretive.py").write_text(SECRETIVE_JOBS)
    await app.push("login", {"password": "opensesame"})
    path = os.pathsep.join([str(tmp_path), *sys.path])
    worker = fleet.start("--log-level", "debug", module="secretive", PYTHONPATH=path)
    assert await fleet.exit_code(worker) == 1
    assert "opensesame" not in fleet.log(worker)
    assert "could not report [redacted]" in fleet.log(worker).splitlines()[-1]
