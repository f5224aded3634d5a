"""What features are timed with: an app, checked drains, and aqueue's commands."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

import aqueue
from tests.benchmarks.features.registry import SQL
from tests.benchmarks.tally import TEXT, Tally, check

SERVED = "tests.benchmarks.features.served"


class Bench:
    def __init__(self, backend, url, failed_store, scale, peers_python=None):
        self.backend, self.url, self.peers_python = backend, url, peers_python
        self._failed_store, self.scale = failed_store, scale
        self.jobs = self.scaled(20_000)
        self.tally = None

    async def __aenter__(self):
        self._stack = AsyncExitStack()
        self._directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        await self.new_app()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    def scaled(self, count):
        return max(100, round(count * self.scale))

    async def new_app(self, **settings):
        """Replace `app`, and its jobs `noop` and `hopeless`."""
        self.app = aqueue.JobQueue(self.url, failed_store=self._failed_store, **settings)
        await self._stack.enter_async_context(self.app)

        @self.app.job()
        async def noop(number: int, text: str) -> None:
            self.tally.ran(number)

        @self.app.job(retry=aqueue.Retry(max_attempts=1))
        async def hopeless(number: int, text: str) -> None:
            self.tally.ran(number)
            raise ValueError("no such customer")

        self.noop, self.hopeless = noop, hopeless
        await self.app.stats()

    async def fill(self, job, jobs, text=TEXT):
        """Push jobs numbered from zero, and return the rate."""
        return await rate(jobs, self.app.push_many(job.prepare(n, text) for n in range(jobs)))

    async def drain(self, jobs, *, runs_each=1, records=0, left=0, concurrency=100, **options):
        """Return the jobs a second, from the first handler call until the worker has stopped."""
        self.tally = Tally(jobs, runs_each)
        before = await self.app.failed.count()
        worker = aqueue.Worker(self.app, concurrency=concurrency, **options)
        running = asyncio.create_task(worker.run())
        await self.tally.wait(running)
        worker.stop()
        await running
        seconds = time.monotonic() - self.tally.first
        self.tally.check()
        check("records", await self.app.failed.count() - before, records)
        await self.check_left(left)
        return jobs / seconds

    async def fill_and_drain(self, job, jobs=None, **options):
        await self.fill(job, jobs or self.jobs)
        return await self.drain(jobs or self.jobs, **options)

    async def add_records(self, count):
        return await self.fill_and_drain(self.hopeless, count, records=count)

    async def add_history(self, count):
        for done in range(0, count, 100_000):
            await self.fill_and_drain(self.noop, min(100_000, count - done), concurrency=1000)
        if self.backend in SQL:
            check("completed jobs", (await self.app.stats()).completed, count)

    async def check_left(self, jobs):
        stats = await self.app.stats()
        check("jobs left", stats.pending + (stats.in_progress or 0), jobs)

    @contextmanager
    def command(self, *arguments, **environment):
        """Start `python -m ...` on the served app, logging to a file."""
        settings = {
            "AQUEUE_APP": SERVED,
            "AQUEUE_URL": self.url,
            "AQUEUE_FAILED_STORE": self._failed_store or "",
        }
        with tempfile.NamedTemporaryFile("w+", dir=self._directory) as log:
            process = psutil.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                env=os.environ | settings | {k: str(v) for k, v in environment.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                yield process
            finally:
                if process.poll() is None:
                    process.terminate()
                if status := process.wait(60):
                    ending = Path(log.name).read_text()[-1500:]
                    raise RuntimeError(f"{arguments} exited with {status}:\n{ending}")

    def run_command(self, *arguments):
        """Run `aqueue ...`, and return its seconds and peak megabytes."""
        start = time.monotonic()
        with self.command("aqueue", *arguments) as process:
            megabytes = peak_megabytes([process])
        return time.monotonic() - start, megabytes

    async def drain_by_command(self, jobs, workers=1):
        """Fill the queue, and drain it with worker commands at their default log level."""
        await self.fill(self.noop, jobs)
        ending = ["--max-jobs", jobs] if workers == 1 else ["--until-empty"]
        paths = [self._directory / f"tally-{n}" for n in range(workers)]
        launched = time.monotonic()
        async with AsyncExitStack() as stack:
            arguments = ["aqueue.worker", SERVED, "--concurrency", 100, *ending]
            commands = [self.command(*arguments, TALLY=path, JOBS=jobs) for path in paths]
            megabytes = peak_megabytes([stack.enter_context(command) for command in commands])
        tallies = [json.loads(path.read_text()) for path in paths]
        runs = map(
            sum, zip(*(path.with_suffix(".runs").read_bytes() for path in paths), strict=True)
        )
        check("jobs that ran once", list(runs).count(1), jobs)
        await self.check_left(0)
        tallies = [tally for tally in tallies if tally["first"]]
        first = min(tally["first"] for tally in tallies)
        return SimpleNamespace(
            rate=jobs / (max(tally["ended"] for tally in tallies) - first),
            handling_rate=jobs / (max(tally["last"] for tally in tallies) - first),
            start_up=first - launched,
            megabytes=megabytes,
        )


def peak_megabytes(processes):
    """Wait for the processes to end, and return the most memory that one of them held."""
    peak = 0
    while running := [process for process in processes if process.poll() is None]:
        for process in running:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    return peak / 1e6


async def rate(count, work):
    start = time.monotonic()
    await work
    return count / (time.monotonic() - start)


async def milliseconds(call):
    """The median of five calls."""
    return statistics.median([1000 / await rate(1, call()) for _ in range(5)])
