import asyncio
import json
import signal
import sys
import time
from contextlib import suppress

import pytest

from aqueue import Retry, UnavailableError
from tests.harness import ONCE, ROOT, at_once, until, with_options
from tests.servers import STATEFUL

pytestmark = pytest.mark.backends(*STATEFUL)


async def status_is(app, ref, status):
    async def matches():
        job = await app.get(ref.id)
        return job.status == status and job

    return await until(matches)


async def test_a_third_worker_recovers_from_kills_mid_job_and_mid_maintenance(app, fleet):
    lease, interval = 2, 0.5
    again = await app.push("work", {"number": 1, "seconds": 600}, retry=Retry(base_delay=600))
    last = await app.push("work", {"number": 2, "seconds": 600}, retry=ONCE)
    first = fleet.start(lease=lease)
    await until(lambda: len(fleet.count("start")) == 2)
    first.kill()
    second = fleet.start(
        *("--maintenance-interval", 0.1),
        module="tests.faults.rigged_jobs",
        lease=lease,
        TEST_RIG="die before record",
    )
    assert await fleet.exit_code(second) == 9
    died = time.time()
    third = fleet.start("--maintenance-interval", interval)
    await until(lambda: "Worker started" in fleet.log(third))
    started = time.time()

    recorded = await status_is(app, last, "failed")
    assert (await status_is(app, again, "pending")).attempts == recorded.attempts == 1
    slack = 2  # For a busy machine; a second lease would still be too long.
    assert recorded.finished_at.timestamp() < max(died + lease, started) + interval + slack


async def test_a_worker_that_was_paused_alone_completes_its_job(app, fleet):
    ref = await app.push("work", {"number": 1, "seconds": 2}, retry=ONCE)
    worker = fleet.start("--maintenance-interval", 0.05, lease=0.5)
    await until(lambda: fleet.count("start"))
    worker.send_signal(signal.SIGSTOP)
    await asyncio.sleep(1.5)
    worker.send_signal(signal.SIGCONT)
    assert (await status_is(app, ref, "completed")).attempts == 1


@pytest.mark.parametrize("how", ["paused", "blocked"])
async def test_a_late_outcome_changes_nothing_once_the_job_was_reclaimed(
    app, make_app, url, fleet, how
):
    name, seconds = ("work", 600) if how == "paused" else ("block_loop", 5)
    ref = await app.push(name, {"number": 1, "seconds": seconds}, retry=Retry(base_delay=600))
    worker = fleet.start("--maintenance-interval", "none", lease=0.5)
    await until(lambda: fleet.count("start"))
    rival = make_app(with_options(url, timeout=1))

    async def reclaimed():
        if how == "paused":  # Anew each time: it may be stopped inside a renewal, holding a lock.
            worker.send_signal(signal.SIGCONT)
            await asyncio.sleep(0.01)
            worker.send_signal(signal.SIGSTOP)
        await asyncio.sleep(1.5)
        with suppress(UnavailableError):
            return (await rival.maintain()).requeued

    await until(reclaimed)
    worker.send_signal(signal.SIGCONT)
    await until(lambda: f"Job ownership lost before completion id={ref.id}" in fleet.log(worker))
    await until(lambda: "Event loop blocked" in fleet.log(worker))
    job = await app.get(ref.id)
    assert (job.status, job.attempts, job.error) == ("pending", 1, "Worker lease expired")


@pytest.mark.backends("postgres", "mysql", "redis")
@pytest.mark.parametrize("skew", [300, -300])
async def test_a_process_whose_clock_is_off_runs_nothing_early_and_reclaims_nothing(
    app, fleet, skew
):
    held = await app.push("work", {"number": 1})
    claim = await app.claim()
    await app.push("work", {"number": 2}, delay=200)
    await app.push("work", {"number": 3}, expires_in=200, delay=0.2)
    worker = fleet.start(
        "--maintenance-interval", 0.05, module="tests.faults.rigged_jobs", TEST_RIG=str(skew)
    )
    await until(lambda: fleet.count("done"))
    worker.terminate()
    assert await fleet.exit_code(worker) == 0
    assert fleet.count("start") == {3: 1}
    assert (await app.get(held.id)).status == "in_progress"
    assert await app.complete(claim)


MAINTAINER = """
import asyncio, dataclasses, json, sys
from aqueue import JobQueue

async def main():
    async with JobQueue() as app:
        print(flush=True)
        sys.stdin.readline()
        print(json.dumps([dataclasses.astuple(await app.maintain()) for _ in range(3)]))

asyncio.run(main())
"""


async def test_four_processes_maintain_at_once_and_count_each_job_once(make_app, fleet):
    app, brief = make_app(), make_app(lease=0.001)
    job = app.job(lambda: None, name="job")
    for retry in (ONCE, at_once(2)):
        await app.push_many(job.using(retry=retry).prepare() for _ in range(101))
    claims = [await brief.claim() for _ in range(202)]
    await app.push_many(job.using(expires_in=0).prepare() for _ in range(500))
    pipe = asyncio.subprocess.PIPE
    processes = [
        await asyncio.create_subprocess_exec(
            sys.executable, "-c", MAINTAINER, cwd=ROOT, env=fleet.env, stdin=pipe, stdout=pipe
        )
        for _ in range(4)
    ]
    for process in processes:
        await process.stdout.readline()
    assert await app.renew(claims[0])
    assert await app.complete(claims[-1])

    outputs = await asyncio.gather(*(process.communicate(b"\n") for process in processes))
    reports = [report for output, _ in outputs for report in json.loads(output)]
    assert [sum(counts) for counts in zip(*reports, strict=True)] == [100, 100, 500]
    records = await app.failed.list(2000)
    assert len(records) == len({record.job_id for record in records}) == 600
    spared = [await app.get(claim.id) for claim in (claims[0], claims[-1])]
    assert [job.status for job in spared] == ["in_progress", "completed"]
