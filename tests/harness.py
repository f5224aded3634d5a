"""Fixtures and helpers for testing through the public API, on any backend."""

import asyncio
import inspect
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from aqueue import JobQueue, Listener, Retry, Worker
from aqueue.db import create_link
from aqueue.support.calls import persist
from aqueue.support.urls import parse_url

ROOT = Path(__file__).parent.parent
#: The queues that tests may use. On SQS they have to be made beforehand.
QUEUES = ("default", "mail", "high", "low")
ONCE = Retry(max_attempts=1)


def at_once(max_attempts):
    return Retry(max_attempts, base_delay=0)


def with_options(url, **options):
    query = "&".join(f"{name}={value}" for name, value in options.items())
    return f"{url}{'&' if '?' in url else '?'}{query}"


async def until(condition, seconds=60):
    """Wait for a plain or async condition to be true, and return its value."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        await asyncio.sleep(0.02)


async def drain(app, **options):
    await Worker(app, until_empty=True, **options).run()


async def usable(url):
    """The URL as tests should use it: on SQS with short polls, and with its queues made."""
    if not url.startswith("sqs:"):
        return url
    app = JobQueue(url, failed_store="")
    for queue in QUEUES:
        app.job(lambda: None, name=queue, queue=queue)
    await app.migrate()
    await app.close()
    return url if "wait=" in url else with_options(url, wait=1)


@pytest.fixture
async def queue_url(url):
    return await usable(url)


@pytest.fixture
async def make_app(queue_url, failed_url):
    """`make_app(lease=1)` gives another JobQueue on this test's backend."""
    apps = []

    def make(url=queue_url, **options):
        apps.append(JobQueue(url, **{"failed_store": failed_url, **options}))
        return apps[-1]

    yield make
    for app in apps:
        await app.close()


@pytest.fixture
def app(make_app):
    return make_app()


async def run_sql(url, statement, **values):
    """Reach behind the product's back, on any of the SQL databases."""
    link = create_link(parse_url(url))
    try:
        if statement.startswith("SELECT"):
            return [tuple(row) for row in await link.fetch(statement, **values)]
        return await persist(lambda _: link.execute(statement, **values), 30, "the test's database")
    finally:
        await link.close()


@pytest.fixture
def store_url(queue_url, failed_url):
    return failed_url or queue_url


@asynccontextmanager
async def refusing_store(store_url):
    """Inside, every write to the failed-jobs table is refused."""
    async with JobQueue("inline://", failed_store=store_url) as app:
        await app.failed.count()
    await run_sql(store_url, "ALTER TABLE aqueue_failed_jobs RENAME TO out_of_reach")
    yield
    await run_sql(store_url, "ALTER TABLE out_of_reach RENAME TO aqueue_failed_jobs")


class Recorder(Listener):
    """Keeps what a listener is told, as tuples."""

    def __init__(self):
        self.calls = []

    def names(self):
        return [call[0] for call in self.calls]

    def on_claimed(self, job):
        self.calls.append(("claimed", job.id))

    def on_completed(self, job):
        self.calls.append(("completed", job.id))

    def on_failed(self, job, error, permanent):
        self.calls.append(("failed", job.id, type(error).__name__, permanent))

    def on_released(self, job):
        self.calls.append(("released", job.id))

    def on_failed_permanently(self, job, failed_job_id):
        self.calls.append(("failed_permanently", job.id, failed_job_id))

    def on_reclaimed(self, requeued, failed):
        self.calls.append(("reclaimed", requeued, failed))


def events(caplog, text):
    return [record for record in caplog.records if getattr(record, "event", None) == text]


class Fleet:
    """Real worker processes that run `tests.sample_jobs`, and the ledger that its jobs write."""

    def __init__(self, folder, url, failed_url):
        self.folder = folder
        self.ledger = folder / "ledger"
        self.ledger.touch()
        self.env = {
            **os.environ,
            "AQUEUE_URL": url,
            "AQUEUE_FAILED_STORE": failed_url or "",
            "TEST_LEDGER": str(self.ledger),
        }
        self._logs = {}

    def start(self, *arguments, lease=2, module="tests.sample_jobs", **env):
        log = self.folder / f"worker-{len(self._logs)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "aqueue.worker", module, *map(str, arguments)],
                cwd=ROOT,
                env={**self.env, "TEST_LEASE": str(lease), **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._logs[process] = log
        return process

    def log(self, process):
        return self._logs[process].read_text(errors="replace")

    async def exit_code(self, process, seconds=60):
        await until(lambda: process.poll() is not None, seconds)
        return process.returncode

    def count(self, event):
        """How often each job's number was written with `event`: "start" or "done"."""
        lines = (line.split() for line in self.ledger.read_text().splitlines())
        return Counter(int(line[1]) for line in lines if len(line) == 2 and line[0] == event)

    def close(self):
        for process in self._logs:
            process.kill()
            process.wait()


@pytest.fixture
def fleet(tmp_path, queue_url, failed_url):
    fleet = Fleet(tmp_path, queue_url, failed_url)
    yield fleet
    fleet.close()
