"""One entrant's part in one workload. Each runs in a fresh process and prints its figures."""

import asyncio
import itertools
import json
import logging
import os
import random
import statistics
import sys
import time
import traceback
from pathlib import Path

import uvloop

from tests.benchmarks import entrants
from tests.benchmarks.tally import TEXT, Tally, check

WARM_UP_JOBS = 10


async def bulk_push(entrant, jobs):
    await entrant.push(0, TEXT)  # Opens connections and declares queues before the clock starts.
    start = time.monotonic()
    await entrant.push_many(range(1, jobs + 1))
    seconds = time.monotonic() - start
    await entrant.check_waiting(jobs + 1)
    return {"rate": jobs / seconds, "jobs": jobs + 1}


async def single_pushes(entrant, tasks, seconds):
    push = entrant.push if tasks == 1 else entrant.push_beside_others
    numbers = itertools.count()

    async def keep_pushing():
        while time.monotonic() - start < seconds:
            await push(next(numbers), TEXT)

    await asyncio.gather(*(push(next(numbers), TEXT) for _ in range(tasks)))  # Fills any pool.
    start = time.monotonic()
    await asyncio.gather(*(keep_pushing() for _ in range(tasks)))
    elapsed, pushed = time.monotonic() - start, next(numbers)
    await entrant.check_waiting(pushed)
    return {"rate": (pushed - tasks) / elapsed, "jobs": pushed}


async def drain(entrant, jobs, concurrency):
    tally = Tally(jobs)
    entrant.handle = tally.ran
    return {"rate": jobs / await _work_through(entrant, tally, concurrency)}


async def paced_pushes(entrant, jobs):
    gaps = random.Random(1)  # Uneven, so that no poll interval is in step with them.
    due = time.monotonic()
    for number in range(WARM_UP_JOBS + jobs):
        due += gaps.uniform(0.01, 0.03)
        await asyncio.sleep(max(0, due - time.monotonic()))
        await entrant.push(number, repr(time.monotonic()))  # That clock is the machine's.
    return {}


async def idle_worker(entrant, jobs):
    tally, waits = Tally(WARM_UP_JOBS + jobs), []

    def handle(number, pushed_at):
        if number >= WARM_UP_JOBS:
            waits.append((time.monotonic() - float(pushed_at)) * 1000)
        tally.ran(number)

    entrant.handle = handle
    print("ready", flush=True)
    await _work_through(entrant, tally, entrant.usual_concurrency)
    percentiles = statistics.quantiles(waits, n=100, method="inclusive")
    return {"p50": percentiles[49], "p99": percentiles[98]}


async def requests(entrant, jobs, bulk, log):
    """Count what moto logs from the first push until the last delete, the worker's start too."""

    def served():
        return Path(log).read_text().count("POST /")

    tally, before = Tally(jobs), served()
    entrant.handle = tally.ran
    await (entrant.push_many if bulk else entrant.push_from_many_tasks)(range(jobs))
    worker = asyncio.create_task(entrant.work(100))
    await tally.wait(worker)
    while True:  # Stopping the worker would wait out its long polls.
        await asyncio.sleep(1)
        count = served() - before
        if not await entrant.unsettled():
            break
    tally.check()
    await entrant.check_settled(jobs)
    return {"a job": count / jobs}


async def _work_through(entrant, tally, concurrency):
    """Return the seconds from the first handler call until the last outcome is stored."""
    worker = asyncio.create_task(entrant.work(concurrency))
    await tally.wait(worker)
    await entrant.settle(worker)
    seconds = time.monotonic() - tally.first
    tally.check()
    await entrant.check_settled(len(tally.runs))
    check("the worker's error", worker.exception() if worker.done() else None, None)
    return seconds


ROLES = {
    role.__name__: role
    for role in (bulk_push, single_pushes, drain, paced_pushes, idle_worker, requests)
}


async def main(role, entrant, url, failed_store, **arguments):
    status = 1
    try:
        entrant = entrants.load(entrant)(url, failed_store)
        await entrant.open()
        print(json.dumps(await ROLES[role](entrant, **arguments)), flush=True)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)  # Some peers take seconds to shut down, and everything is checked.


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    uvloop.run(main(**json.loads(sys.argv[1])))
