import asyncio
import logging
import threading
from dataclasses import astuple

import pytest

from aqueue import Retry, Worker, current_job
from aqueue.backends.sql.leases import SqlLeases
from aqueue.runtime import leases
from tests.harness import ONCE, Recorder, at_once, drain, events, until
from tests.servers import BROKERS, STATEFUL

pytestmark = pytest.mark.backends(*STATEFUL)


async def abandon(make_app, count):
    """Claim jobs under a lease that has ended by the time this returns."""
    app = make_app(lease=0.001)
    claims = [await app.claim() for _ in range(count)]
    await asyncio.sleep(0.01)
    return claims


@pytest.fixture
def renewals(monkeypatch):
    """Workers can't renew their leases until this event is set."""
    allowed, renew = asyncio.Event(), leases.renew

    async def renew_when_allowed(*arguments):
        await allowed.wait()
        return await renew(*arguments)

    monkeypatch.setattr(leases, "renew", renew_when_allowed)
    return allowed


async def test_each_abandoned_attempt_is_decided_like_a_failed_one(make_app, caplog):
    listener = Recorder()
    app = make_app(listeners=[listener])
    again = await app.push("job", retry=Retry(2, base_delay=100, jitter=0))
    last = await app.push("job", retry=ONCE)
    late = await app.push("job", retry=Retry(2, base_delay=900), expires_in=600)
    await abandon(make_app, 3)
    overdue = await app.push("job", expires_in=0)
    await app.push("job", expires_in=0, delay=600)
    assert (await app.stats()).pending == 2

    assert astuple(await app.maintain()) == (1, 1, 3)
    assert astuple(await app.maintain()) == (0, 0, 0)

    jobs = [await app.get(ref.id) for ref in (again, last, late, overdue)]
    assert [(job.status, job.attempts, job.error) for job in jobs] == [
        ("pending", 1, "Worker lease expired"),
        ("failed", 1, "Worker lease expired"),
        ("expired", 1, "Worker lease expired"),
        ("expired", 0, "Job execution deadline passed"),
    ]
    assert (jobs[0].run_at - jobs[0].created_at).total_seconds() >= 100
    assert await app.failed.count() == 4
    assert listener.calls.count(("reclaimed", 1, 2)) == listener.names().count("reclaimed") == 1
    assert listener.names().count("failed_permanently") == 4
    (reclaimed,), (expired,) = (
        events(caplog, text) for text in ("Reclaimed stuck jobs", "Pending jobs expired")
    )
    assert reclaimed.context == {"requeued": 1, "failed": 1, "expired": 1}
    assert expired.context == {"count": 2}
    assert reclaimed.levelno == expired.levelno == logging.WARNING


async def test_a_run_recovers_the_oldest_hundred_and_expires_every_overdue_job(make_app):
    app = make_app()
    job = app.job(lambda: None, name="job", retry=Retry(base_delay=600))
    await app.push_many(job.prepare() for _ in range(103))
    claims = await abandon(make_app, 103)
    await app.push_many(job.using(expires_in=0).prepare() for _ in range(250))
    assert astuple(await app.maintain()) == (100, 0, 250)
    left = {job.id for job in await app.history("in_progress")}
    assert left == {claim.id for claim in claims[100:]}


async def test_a_worker_maintains_at_start_and_again_at_once_after_a_full_batch(make_app):
    app = make_app()
    job = app.job(lambda: None, name="job", retry=at_once(5))
    await app.push_many(job.prepare() for _ in range(130))
    await abandon(make_app, 130)
    await drain(app, maintenance_interval=None)
    assert (await app.stats()).in_progress == 130
    await drain(app, maintenance_interval=3600)
    assert (await app.stats()).completed == 130


async def test_recovery_decides_by_the_policy_of_the_worker_that_claimed(make_app, renewals):
    app, rival, gate = make_app(lease=0.1), make_app(), asyncio.Event()
    app.job(gate.wait, name="wait")
    ref = await app.push("wait")
    async with Worker(app, retry=ONCE, maintenance_interval=None, grace=0):

        async def recovered():
            return (await rival.maintain()).failed

        await until(recovered)
    assert (await app.get(ref.id)).max_attempts == 1


async def test_a_job_that_was_renewed_or_completed_after_its_lease_ended_is_left_alone(make_app):
    app = make_app()
    await app.push("job"), await app.push("job")
    renewed, completed = await abandon(make_app, 2)
    assert await app.renew(renewed) is not None
    assert await app.complete(completed)
    assert astuple(await app.maintain()) == (0, 0, 0)
    assert await app.complete(renewed)


async def test_maintainers_at_once_count_and_record_each_job_once(make_app):
    app = make_app()
    job = app.job(lambda: None, name="job", retry=ONCE)
    await app.push_many(job.prepare() for _ in range(60))
    await abandon(make_app, 60)
    await app.push_many(job.using(expires_in=0).prepare() for _ in range(400))
    reports = await asyncio.gather(*(make_app().maintain() for _ in range(4)))
    assert [sum(counts) for counts in zip(*map(astuple, reports), strict=True)] == [0, 60, 400]
    records = await app.failed.list(1000)
    assert len(records) == len({record.job_id for record in records}) == 460


async def test_a_worker_that_lost_its_job_cancels_the_handler_and_changes_nothing(
    make_app, caplog, renewals
):
    app, runs = make_app(lease=0.1), []

    @app.job(retry=Retry(5, base_delay=600))
    async def slow():
        runs.append(current_job())
        await asyncio.sleep(600)

    ref = await slow.push()
    rival = make_app()
    async with Worker(app, maintenance_interval=None, grace=0):
        await until(lambda: runs)

        async def reclaimed():
            return (await rival.maintain()).requeued

        await until(reclaimed)
        renewals.set()
        await until(lambda: runs[0].cancel_requested)
    assert events(caplog, "Job ownership lost before completion")[0].context == {"id": ref.id}
    job = await app.get(ref.id)
    assert (job.status, job.attempts, job.error) == ("pending", 1, "Worker lease expired")


async def test_a_worker_never_reclaims_from_itself(make_app, renewals):
    app = make_app(lease=0.01)

    @app.job(retry=ONCE)
    async def slow() -> str:
        await asyncio.sleep(0.3)
        return "done"

    async with Worker(app, maintenance_interval=0.02):
        assert await (await slow.push()).result(60) == "done"


@pytest.mark.backends("sqlite")
async def test_slow_maintenance_spares_a_job_that_its_worker_claims_meanwhile(
    make_app, renewals, monkeypatch
):
    app, take = make_app(lease=0.01), SqlLeases.take_abandoned
    taking, taken = asyncio.Event(), asyncio.Event()

    async def take_late(*arguments):
        taking.set()
        await asyncio.sleep(0.3)
        abandoned = await take(*arguments)
        taken.set()
        return abandoned

    @app.job(retry=ONCE)
    async def slow() -> str:
        await taken.wait()
        return "done"

    monkeypatch.setattr(SqlLeases, "take_abandoned", take_late)
    async with Worker(app):
        await taking.wait()
        await asyncio.sleep(0.05)  # Past the claim that a worker starts with.
        assert await (await slow.push()).result(60) == "done"


async def test_retention_prunes_history_but_never_records(make_app):
    app = make_app(retention=600)
    await app.job(lambda: None, name="good").push()
    await app.push("unknown", retry=ONCE)
    await app.push("good", delay=600)
    await drain(app)
    await app.maintain()
    assert (await app.stats()).completed == (await app.stats()).failed == 1
    await make_app(retention=0).maintain()
    stats = await app.stats()
    assert (stats.pending, stats.completed, stats.failed, await app.failed.count()) == (1, 0, 0, 1)


@pytest.mark.backends(*BROKERS)
async def test_on_a_broker_a_redelivery_is_a_dead_attempt_with_one_reprieve(make_app):
    app = make_app(lease=1)
    await app.push("job", retry=ONCE)
    assert astuple(await app.maintain()) == (0, 0, 0)
    for _ in range(2):
        assert (await until(app.claim)).attempt == 1
        await app.close()

    async def recorded():
        assert await app.claim() is None
        return await app.failed.list()

    (record,) = await until(recorded)
    assert (record.message, record.attempts) == ("Worker lease expired", 1)


async def test_a_job_that_timed_out_and_was_then_lost_is_recorded_once(make_app, caplog, renewals):
    app, let_go, runs = make_app(lease=0.1), threading.Event(), []

    @app.job(retry=ONCE, timeout=0.01)
    def stubborn():
        runs.append(current_job())
        let_go.wait(60)

    await stubborn.push()
    async with Worker(app, maintenance_interval=None):
        await until(lambda: runs and runs[0].cancel_requested)

        async def reclaimed():
            return (await make_app().maintain()).failed

        await until(reclaimed)
        renewals.set()
        await until(lambda: events(caplog, "Job ownership lost before completion"))
        let_go.set()
    assert [record.exception for record in await app.failed.list()] == ["LeaseExpiredError"]
