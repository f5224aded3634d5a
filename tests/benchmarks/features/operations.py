"""What an operator waits for, and what a worker costs."""

import asyncio
import statistics
import subprocess
import sys
import time

from tests.benchmarks.features.bench import SERVED, milliseconds
from tests.benchmarks.features.registry import SQL, STATEFUL, Figure, feature
from tests.benchmarks.tally import check

DRIVERS = {"asyncpg", "aiomysql", "redis", "aio_pika", "aiormq", "aiobotocore", "sqlite3"}
FLAT = 1.2  # How much more memory ten times the work may take.


@feature(STATEFUL)
async def listings(bench):
    await bench.add_history(bench.jobs)
    await bench.add_records(bench.scaled(2000))
    async for figure in _time_listings(bench):
        yield figure


@feature()
async def stats(bench):
    await bench.fill(bench.noop, bench.jobs)
    yield Figure("stats()", await milliseconds(bench.app.stats), "ms", at_most=1000)
    yield Figure("aqueue stats", bench.run_command("stats")[0] * 1000, "ms")


@feature(STATEFUL, versus="embedded")
async def million_finished(bench):
    """One feature for three targets, because filling the history takes most of the time."""
    finished, records = bench.scaled(1_000_000), bench.scaled(100_000)
    await bench.add_history(finished)
    drained = await bench.fill_and_drain(bench.noop)
    yield Figure(f"drain after {finished:,}", drained, at_least=0.8)
    await bench.add_records(records)
    async for figure in _time_listings(bench):
        yield figure
    yield Figure("stats()", await milliseconds(bench.app.stats), "ms", at_most=1000)


async def _time_listings(bench):
    app = bench.app
    await bench.fill(bench.noop, bench.jobs)
    pages = {
        "ready": (lambda: app.ready(limit=50), 50),
        "completed history": (lambda: app.history("completed"), 50),
        "failed history": (lambda: app.history("failed"), 50),
        "history of an empty queue": (lambda: app.history("completed", queue="other"), 0),
        "history by name, no match": (lambda: app.history("completed", name="other"), 0),
        "records": (app.failed.list, 50),
        "records by queue, no match": (lambda: app.failed.list(queue="other"), 0),
        "records by message, no match": (lambda: app.failed.list(message_contains="other"), 0),
    }
    for label, (page, length) in pages.items():
        if bench.backend in SQL or label != "completed history":  # Redis may have dropped those.
            check(f"rows of {label}", len(await page()), length)
        yield Figure(label, await milliseconds(page), "ms", at_most=100)


@feature()
async def retry_all(bench):
    peaks = []
    for records in (bench.scaled(10_000), bench.scaled(100_000)):
        await bench.add_records(records)
        seconds, megabytes = bench.run_command("retry", "--all")
        check("records kept", await bench.app.failed.count(), 0)
        await bench.check_left(records)
        await bench.app.clear("default")
        for figure in _streaming(f"{records:,} records", records / seconds, megabytes, peaks):
            yield figure


@feature(SQL)
async def prune(bench):
    peaks = []
    for rows in (bench.jobs, 10 * bench.jobs):
        await bench.add_history(rows)
        seconds, megabytes = bench.run_command("prune", "history", "--hours", 0)
        check("rows kept", (await bench.app.stats()).completed, 0)
        for figure in _streaming(f"{rows:,} rows", rows / seconds, megabytes, peaks):
            yield figure


def _streaming(label, rate, megabytes, peaks):
    yield Figure(f"{label}, start-up included", rate, "rows/s")
    yield Figure(f"{label}, memory", megabytes, "MB", at_most=FLAT * peaks[0] if peaks else None)
    peaks.append(megabytes)


@feature()
async def worker_memory(bench):
    small = (await bench.drain_by_command(bench.jobs)).megabytes
    large = (await bench.drain_by_command(10 * bench.jobs)).megabytes
    yield Figure(f"{bench.jobs:,} jobs", small, "MB", at_most=60)
    yield Figure(f"{10 * bench.jobs:,} jobs", large, "MB", at_most=min(60, FLAT * small))


@feature()
async def idle_cpu(bench):
    await bench.fill(bench.noop, 1)
    with bench.command("aqueue.worker", SERVED, JOBS=1) as worker:
        while worker.poll() is None and (await bench.app.stats()).pending:
            await asyncio.sleep(0.05)
        time.sleep(1)
        percent = worker.cpu_percent(interval=max(2, 10 * bench.scale))
    yield Figure("worker command", percent, "% of a core", at_most=1)


@feature()
async def start_up(bench):
    seconds = [(await bench.drain_by_command(2)).start_up for _ in range(3)]
    yield Figure("worker command, to its first job", statistics.median(seconds) * 1000, "ms")


@feature(["sqlite"], needs_peers=True)
async def import_time(bench):
    theirs, _ = _time_import(bench.peers_python, "saq")
    ours, modules = _time_import(sys.executable, "aqueue")
    yield Figure("import saq", theirs, "ms")
    yield Figure("import aqueue", ours, "ms", at_most=theirs)
    yield Figure("drivers loaded", len(DRIVERS & modules), "modules", at_most=0)


def _time_import(python, package):
    script = (
        f"import sys, time; start = time.perf_counter(); import {package};"
        "print(time.perf_counter() - start, *sys.modules)"
    )
    runs = [subprocess.check_output([python, "-c", script], text=True).split() for _ in range(7)]
    return statistics.median(float(run[0]) for run in runs) * 1000, set(runs[0][1:])
