"""What watching costs: the dashboard's pages over a long history, metrics and traces."""

import asyncio
import statistics
import time

import httpx

from aqueue import dashboard, telemetry
from aqueue.db import create_link
from aqueue.support.urls import parse_url
from tests.benchmarks.features.bench import milliseconds
from tests.benchmarks.features.registry import Figure, feature
from tests.benchmarks.tally import check

NUMBERS = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {})"
ARGS = b'{"number":1,"text":"' + b"x" * 100 + b'"}'
WEEK = 7 * 86400
GROUP = "name=job0&exception=Error0"
PAGES = {
    "jobs": "/jobs",
    "completed jobs": "/jobs?status=completed",
    "jobs by queue, no match": "/jobs?queue=other",
    "jobs by name, no match": "/jobs?name=other",
    "a job": f"/jobs/{10**31 + 7}",
    "failures": "/failures",
    "failures by queue": "/failures?queue=queue1",
    "search for error text": "/search?q=customer+77",
    "search for an id": f"/search?q={10**31 + 7}",
    "a group": f"/failures/group?{GROUP}",
    "a group's confirmation": f"/failures/group/retry?{GROUP}",
    "a record": f"/failures/{2 * 10**31 + 7}",
    "schedules": "/schedules",
}


@feature(("sqlite", "postgres"))
async def dashboard_pages(bench):
    finished, records = bench.scaled(1_000_000), bench.scaled(100_000)
    await bench.app.failed.count()
    await _fill(bench, finished, records)
    check("completed jobs", (await bench.app.stats()).completed, finished)
    check("records", await bench.app.failed.count(), records)

    for label, path in PAGES.items():
        async with _client(bench.app) as client:
            taken = await milliseconds(lambda: _get(client, path))  # noqa: B023
        yield Figure(label, taken, "ms", at_most=300)

    for span in ("hour", "week"):
        firsts, wholes = [], []
        for _ in range(3):
            async with _client(bench.app) as client:  # A new dashboard has counted nothing yet.
                start = time.monotonic()
                page = await _get(client, f"/?span={span}")
                firsts.append(time.monotonic() - start)
                while "Counting…" in page:
                    await asyncio.sleep(0.01)
                    page = await _get(client, f"/?span={span}")
                wholes.append(time.monotonic() - start)
        yield Figure(f"queues, {span}", 1000 * statistics.median(firsts), "ms", at_most=300)
        yield Figure(f"queues, {span}, counts loaded", 1000 * statistics.median(wholes), "ms")
    yield Figure("depth for a scrape", await milliseconds(bench.app.backlog), "ms", at_most=100)


@feature()
async def metrics(bench):
    """In pairs, since the machine's speed drifts by more than the cost."""
    from prometheus_client import CollectorRegistry

    ratios = []
    for _ in range(7):
        await bench.new_app()
        plain = await bench.fill_and_drain(bench.noop)
        await bench.new_app()
        registry = CollectorRegistry()
        telemetry.enable_metrics(bench.app, registry)
        ratios.append(await bench.fill_and_drain(bench.noop) / plain)
        labels = {"connection": "", "queue": "default", "name": "noop", "outcome": "completed"}
        check("jobs counted", registry.get_sample_value("aqueue_jobs_total", labels), bench.jobs)
    yield Figure("drain rate lost", 100 * (1 - statistics.median(ratios)), "%", at_most=10)


@feature(versus="embedded")
async def traces(bench):
    from opentelemetry.sdk.trace import TracerProvider

    telemetry.enable_tracing(bench.app, TracerProvider())
    yield Figure("every job sampled, none exported", await bench.fill_and_drain(bench.noop))


def _client(app):
    transport = httpx.ASGITransport(dashboard.create(app, auth=lambda _: True))
    return httpx.AsyncClient(transport=transport, base_url="http://bench", follow_redirects=True)


async def _get(client, path):
    return (await client.get(path)).raise_for_status().text


async def _fill(bench, finished, records):
    """A week of history, in 4 queues, and records in 30 groups, each with a failed job."""
    now, jobs = time.time(), finished + records

    def hex_id(first_digit):
        return f"'{first_digit}' || substr('{'0' * 31}' || n, length('' || n) + 1)"

    def moment(count):
        return f"{now - WEEK} + n * {WEEK / count}"

    statements = [
        f"""{NUMBERS.format(jobs)} INSERT INTO aqueue_jobs (
            id, name, queue, state, run_at, scheduled_for, created_at, finished_at,
            priority, attempts, unique_waiting, options, args
        ) SELECT {hex_id(1)}, 'job' || n % 10, 'queue' || n % 4,
            CASE WHEN n <= {records} THEN 'failed' ELSE 'completed' END,
            {", ".join([moment(jobs)] * 4)}, 0, 1, false, :options, :args
        FROM numbers""",
        f"""{NUMBERS.format(records)} INSERT INTO aqueue_failed_jobs (
            id, job_id, name, queue, exception, message, failed_at, scheduled_for,
            attempts, status, options, args
        ) SELECT {hex_id(2)}, {hex_id(1)}, 'job' || n % 10, 'queue' || n % 4, 'Error' || n % 3,
            'the payment gateway knows no customer ' || n, {", ".join([moment(records)] * 2)},
            1, 'failed', :options, :args
        FROM numbers""",
    ]
    link = create_link(parse_url(f"{bench.url}{'&' if '?' in bench.url else '?'}timeout=600"))
    try:
        for statement in statements:
            await link.execute(statement, options=b"", args=ARGS)
        if bench.backend == "postgres":  # Autovacuum would have been by within a week.
            await link.run(lambda session: session.execute("VACUUM ANALYZE"))
    finally:
        await link.close()
