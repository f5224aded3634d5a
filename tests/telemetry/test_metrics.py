import asyncio
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from aqueue import JobQueue, Sensitive, Snooze, current_job
from aqueue.support.readings import Reading
from aqueue.telemetry import enable_metrics
from aqueue.telemetry.metrics import MAX_QUEUES
from tests.harness import ONCE, at_once, drain, until
from tests.servers import BROKERS, STATEFUL

on_sqlite = pytest.mark.backends("sqlite")


class Scrape:
    def __init__(self, text):
        self.text = text
        families = text_string_to_metric_families(text)
        self.samples = [sample for family in families for sample in family.samples]

    def values(self, metric, by, **labels):
        return {
            sample.labels[by]: sample.value
            for sample in self.samples
            if sample.name == metric and labels.items() <= sample.labels.items()
        }

    def outcomes(self, name):
        counts = self.values("aqueue_jobs_total", "outcome", name=name)
        return {outcome: count for outcome, count in counts.items() if count}


@pytest.fixture
def scrape(app):
    metrics = enable_metrics(app, CollectorRegistry())

    async def scrape(*, depth=False):
        async def read():
            scraped = Scrape((await metrics.render()).decode())
            return (not depth or "aqueue_queue_pending_jobs{" in scraped.text) and scraped

        return await until(read)

    return scrape


async def test_outcomes_and_depth(app, scrape, backend):
    @app.job(retry=at_once(2))
    async def flaky(failures: int, token: Sensitive[str]):
        if current_job().attempt <= failures:
            raise ValueError(token)
        ran.append(failures)

    async def finished():
        await drain(app)
        return await app.failed.count() == 1 and len(ran) == 2

    ran = []
    await app.push_many(flaky.prepare(failures, "hunter2") for failures in (0, 1, 2))
    await until(finished)
    await app.push_many(flaky.prepare(0, "hunter2") for _ in range(4))
    scraped = await scrape(depth=True)
    assert scraped.outcomes("flaky") == {"completed": 2, "retried": 2, "failed": 1}
    assert scraped.values("aqueue_job_run_seconds_count", "name") == {"flaky": 5}
    assert scraped.values("aqueue_job_wait_seconds_count", "name") == {"flaky": 3}
    assert scraped.values("aqueue_queue_ready_jobs", "queue") == {"default": 4}
    ages = scraped.values("aqueue_queue_oldest_ready_age_seconds", "queue")
    assert bool(ages) == (backend not in BROKERS)
    assert "hunter2" not in scraped.text


@on_sqlite
async def test_times_fall_in_their_buckets(app, scrape):
    @app.job
    async def slow():
        await asyncio.sleep(0.03)

    await slow.using(run_at=datetime.now(UTC) - timedelta(seconds=100)).push()
    await drain(app)
    scraped = await scrape()
    runs = scraped.values("aqueue_job_run_seconds_bucket", "le")
    waits = scraped.values("aqueue_job_wait_seconds_bucket", "le")
    assert (runs["0.025"], runs["60.0"], runs["+Inf"]) == (0, 1, 1)
    assert (waits["60.0"], waits["300.0"]) == (0, 1)
    assert 100 <= scraped.values("aqueue_job_wait_seconds_sum", "name")["slow"] < 300


@on_sqlite
async def test_snoozes_expiries_and_manual_claims_count(app, scrape):
    @app.job
    async def sleepy():
        raise Snooze(600)

    assert (await scrape()).values("aqueue_jobs_total", "outcome")["failed"] == 0
    await sleepy.push()
    await app.complete(await app.claim())
    await sleepy.push()
    await sleepy.using(expires_at=datetime.now(UTC)).push()
    await drain(app)
    assert (await scrape()).outcomes("sleepy") == {"completed": 1, "released": 1, "expired": 1}


@on_sqlite
async def test_labels_are_bounded(app, scrape):
    queues = [f"tenant-{number:03}" for number in range(MAX_QUEUES + 20)]
    await asyncio.gather(*(app.push(f"job-{queue}", queue=queue, retry=ONCE) for queue in queues))
    await drain(app, queues=queues)
    await asyncio.gather(*(app.push("waits", queue=queue) for queue in queues))
    scraped = await scrape(depth=True)
    assert {sample.labels.get("name") for sample in scraped.samples} == {None, "(unknown)"}
    for counts in (
        scraped.values("aqueue_jobs_total", "queue", outcome="failed"),
        scraped.values("aqueue_queue_pending_jobs", "queue"),
    ):
        counts.pop("default", None)
        assert (len(counts), counts["(other)"]) == (MAX_QUEUES + 1, 20)


@pytest.mark.backends(*STATEFUL)
async def test_depth_is_read_once_for_many_scrapes(app, scrape, monkeypatch):
    monkeypatch.setattr("aqueue.telemetry.metrics.DEPTH_SECONDS", 600)
    await app.push("waits", queue="mail")
    await app.pause("low")
    first = await scrape(depth=True)
    assert first.values("aqueue_queue_pending_jobs", "queue") == {"default": 0, "low": 0, "mail": 1}
    assert first.values("aqueue_queue_paused", "queue") == {"default": 0, "low": 1, "mail": 0}
    await app.push("waits", queue="mail")
    assert (await scrape()).values("aqueue_queue_pending_jobs", "queue")["mail"] == 1
    backlog = (await app.backlog())["mail"]
    assert (backlog.pending, backlog.completed) == (2, None)


async def test_a_slow_reading_is_shared_and_not_waited_for():
    reads, finish = [], asyncio.Event()

    async def read():
        reads.append(1)
        await finish.wait()
        return len(reads)

    reading = Reading(read, 600)
    assert await asyncio.gather(*(reading.get(0.01) for _ in range(5))) == [None] * 5
    finish.set()
    assert [await reading.get(60), await reading.get(60)] == [1, 1]


def test_enabling_twice_counts_once():
    app, registry = JobQueue(), CollectorRegistry()
    assert enable_metrics(app, registry) is enable_metrics(app)
    with pytest.raises(ValueError, match="another registry"):
        enable_metrics(app, CollectorRegistry())


@pytest.mark.parametrize(
    ("package", "statement", "extra"),
    [
        ("prometheus_client", "telemetry.enable_metrics(JobQueue())", "prometheus"),
        ("opentelemetry", "telemetry.enable_tracing(JobQueue())", "otel"),
        ("starlette", "import aqueue.dashboard", "dashboard"),
    ],
)
def test_a_missing_extra_is_named(package, statement, extra):
    script = (
        f"import sys; sys.modules[{package!r}] = None; from aqueue import JobQueue, telemetry;"
        + statement
    )
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ConfigurationError" in error and f'".[{extra}]"' in error
