"""Ten minutes of mixed jobs and cut links leave a worker no larger than it was."""

import asyncio
import random
import statistics
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

import psutil
import pytest

from tests.faults.chaos.jobs import Mix
from tests.harness import Fleet, until, with_options
from tests.proxy import Proxy
from tests.servers import ALL, SQL, STATEFUL

SECONDS = 600
#: The second of these is compared with the last. In the first, pools and caches fill.
PERIODS = 10


class Sample(NamedTuple):
    megabytes: float
    tasks: float
    threads: float
    connections: float
    files: float


#: A pool may be a connection or a thread fuller, and more jobs may be running.
LEEWAY = Sample(megabytes=5, tasks=4, threads=3, connections=3, files=4)


class Soak:
    def __init__(self, stack, backend, url, failed_url, folder):
        folder.mkdir()
        url = with_options(url, wait=1) if backend == "sqs" else url
        self.backend, self.pushed = backend, 0
        self.mix = Mix(url, failed_url, stateful=backend in STATEFUL)
        self._link = stack.enter_context(Proxy())
        worker_url = url if backend == "sqlite" else self._link.through(url)
        self._fleet = stack.enter_context(closing(Fleet(folder, worker_url, failed_url)))
        self._rng = random.Random(1)

    async def run(self):
        """Returns the median sample of each period."""
        async with self.mix.app as app:
            await app.migrate()
            worker = self._fleet.start(
                *("--maintenance-interval", 1),
                module="tests.faults.chaos.child",
                CHAOS_BUG="",
                CHAOS_STATEFUL="1" if self.backend in STATEFUL else "",
                CHAOS_LEDGER=str(self._fleet.folder / "jobs.ledger"),
                CHAOS_TASKS=str(self._fleet.folder / "tasks"),
            )
            await until((self._fleet.folder / "tasks").exists)
            medians = [await self._period(worker) for _ in range(PERIODS)]
            await until(self._is_drained)
        return medians

    async def _period(self, worker):
        self._link.cut()
        samples, ends_at = [], time.monotonic() + SECONDS / PERIODS
        while time.monotonic() < ends_at:
            count = 2 if self.backend == "sqs" else 20  # moto is slow.
            draws = [self.mix.draw(self._rng) for _ in range(count)]
            await self.mix.app.push_many(job.prepare(*values) for _, job, values in draws)
            self.pushed += count
            await asyncio.sleep(0.5)
            assert worker.poll() is None, self._fleet.log(worker)[-2000:]
            samples.append(self._sample(psutil.Process(worker.pid)))
        return Sample(*map(statistics.median, zip(*samples, strict=True)))

    def _sample(self, process):
        return Sample(
            megabytes=round(process.memory_info().rss / 2**20, 1),
            tasks=int((self._fleet.folder / "tasks").read_text()),
            threads=process.num_threads(),
            connections=len(process.net_connections()),
            files=process.num_fds(),
        )

    async def _is_drained(self):
        stats = await self.mix.app.stats()
        return not stats.pending and not stats.in_progress


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 300)
async def test_workers_stay_flat_under_load(new_url, tmp_path):
    """All backends side by side, so that it takes ten minutes and not an hour."""
    with ExitStack() as stack:
        soaks = [
            Soak(stack, name, new_url(name), None if name in SQL else new_url("sqlite"), folder)
            for name in ALL
            for folder in [tmp_path / name]
        ]
        async with asyncio.TaskGroup() as group:
            runs = [group.create_task(soak.run()) for soak in soaks]
    grown = []
    for soak, run in zip(soaks, runs, strict=True):
        _, first, *_, last = run.result()
        figures = list(zip(Sample._fields, first, last, LEEWAY, strict=True))
        changes = ", ".join(f"{name} {old:g} -> {new:g}" for name, old, new, _ in figures)
        print(f"{soak.backend}, {soak.pushed} jobs: {changes}")
        grown += [(soak.backend, name) for name, old, new, leeway in figures if new > old + leeway]
    assert not grown
