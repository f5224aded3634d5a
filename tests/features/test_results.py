"""Results, progress and checkpoints, cancel and pause."""

import asyncio
import threading
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from aqueue import (
    JobFailedError,
    JobNotFoundError,
    Progress,
    Sensitive,
    Snooze,
    UnsupportedError,
    Worker,
    current_job,
)
from tests.features.jobs import Invoice, double
from tests.harness import ONCE, Recorder, at_once, drain, until
from tests.servers import BROKERS, STATEFUL

pytestmark = pytest.mark.backends(*STATEFUL, "pgbouncer")


async def test_a_result_is_typed_and_found_from_another_app(app, make_app):
    await app.migrate()
    other = make_app()
    ref = await app.job(double).push(Invoice(Decimal("0.10"), (1,)))
    waiting = asyncio.gather(ref.result(), ref.result(), other.job(double).ref(ref.id).result())
    await drain(app)
    assert await waiting == [Invoice(Decimal("0.20"), (1, 1))] * 3


async def test_each_of_many_waiters_gets_its_own_result(app):
    values = [None, 0, False, "", [], *range(1, 200)]
    echo = app.job(lambda value: value, name="echo")
    async with Worker(app):
        refs = await app.push_many(echo.prepare(value) for value in values)
        results = await asyncio.gather(*(ref.result(60) for ref in refs))
    assert repr(results) == repr(values)


async def test_a_result_waits_through_retries_and_then_says_why_there_is_none(app):
    @app.job(retry=at_once(2))
    async def flaky(failures: int, token: Sensitive[str]) -> int:
        if current_job().attempt <= failures:
            raise ValueError(f"{token} was refused")
        return current_job().attempt

    async with Worker(app):
        assert await (await flaky.push(1, "hunter22")).result(30) == 2
        with pytest.raises(JobFailedError, match=r"failed: ValueError: \[redacted\] was refused"):
            await (await flaky.push(2, "hunter22")).result(30)
    overdue = await flaky.using(expires_in=0).push(0, "t")
    await app.maintain()
    with pytest.raises(JobFailedError, match="expired"):
        await overdue.result()


async def test_a_result_times_out_or_is_gone(app, make_app):
    job = app.job(lambda: 1, name="job")
    ref = await job.push()
    for timeout in (0, timedelta(milliseconds=30)):
        with pytest.raises(TimeoutError):
            await ref.result(timeout)
    await drain(app)
    assert await job.ref(f" {ref.id.upper()}\n").result(0) == 1
    await app.prune(datetime.now(UTC) + timedelta(hours=1))
    with pytest.raises(JobNotFoundError):
        await ref.result()
    forgetful, ref = make_app(delete_on_success=True), await job.push()
    await forgetful.complete(await forgetful.claim())
    with pytest.raises(JobNotFoundError):
        await ref.result()


async def test_a_result_that_cannot_be_stored_does_not_rerun_the_job(app):
    @app.job(retry=at_once(3))
    async def report(kind: str, token: Sensitive[str] = "") -> dict[str, str]:
        values = {"object": object(), "wrong": {token: 1}, "huge": {"a": "x" * 5_000_000}}
        return values[kind]

    causes = {"object": "object", "wrong": "annotation", "huge": "bytes"}
    refs = {kind: await report.push(kind, "hunter22") for kind in causes}
    await drain(app)
    for kind, ref in refs.items():
        with pytest.raises(JobFailedError, match=f"not stored.*{causes[kind]}") as raised:
            await ref.result()
        record = await app.get(ref.id)
        assert (record.status, record.attempts) == ("completed", 1)
        assert "hunter22" not in str(raised.value)


async def test_progress_shows_while_a_thread_runs(app):
    release = threading.Event()

    @app.job
    def export() -> None:
        current_job().progress(3, 10)
        release.wait(60)
        current_job().progress(10, 10)

    async def shows_three():
        return (await app.get(ref.id)).progress == Progress(3, 10)

    ref = await export.push()
    assert (await app.get(ref.id)).progress is None
    async with Worker(app):
        try:
            await until(shows_three, 20)
        finally:
            release.set()
        await ref.result(30)
    assert (await app.get(ref.id)).progress == Progress(10, 10)


@pytest.mark.parametrize("ending", [OSError(), Snooze(0)], ids=["error", "snooze"])
async def test_the_next_attempt_reads_the_checkpoint(app, ending):
    seen = []

    @app.job(retry=at_once(3))
    async def export() -> None:
        job = current_job()
        seen.append(job.checkpoint)
        if len(seen) == 1:
            job.progress(1, None, checkpoint={"page": 2})
            job.progress(2, None)
        if len(seen) < 3:
            raise ending

    await export.push()
    await drain(app)
    assert seen == [None, {"page": 2}, {"page": 2}]


async def test_a_checkpoint_outlives_its_worker_and_a_late_one_changes_nothing(make_app):
    app = make_app(lease=0.2)
    await app.push("export", retry=at_once(3))
    first = await app.claim()
    first.progress(1, 9, checkpoint="saved")
    await app.renew(first)

    async def reclaimed():
        return (await app.maintain()).requeued

    await until(reclaimed)
    first.progress(2, 9, checkpoint="late")
    assert await app.renew(first) is None
    assert (await app.claim()).checkpoint == "saved"


@pytest.mark.parametrize("delay", [0, 3600])
async def test_a_waiting_job_is_cancelled_at_once(app, delay):
    ref = await app.job(lambda: None, name="job").using(delay=delay).push()
    assert await ref.cancel()
    assert not await ref.cancel()
    assert not await app.cancel("0" * 32)
    assert await app.claim() is None
    with pytest.raises(JobFailedError, match="cancelled"):
        await ref.result()
    assert (await app.stats()).cancelled == 1


@pytest.mark.parametrize("kind", ["async", "thread"])
async def test_a_running_job_is_stopped_and_neither_retried_nor_recorded(make_app, kind):
    recorder, started = Recorder(), threading.Event()
    app = make_app(listeners=[recorder])

    async def wait() -> None:
        started.set()
        await asyncio.Event().wait()

    def poll() -> None:
        started.set()
        while not current_job().cancel_requested:
            time.sleep(0.01)

    ref = await app.job(wait if kind == "async" else poll, retry=at_once(5)).push()
    async with Worker(app):
        await until(started.is_set)
        assert await ref.cancel()
        with pytest.raises(JobFailedError, match="cancelled"):
            await ref.result(30)
    assert recorder.names() == ["claimed", "released"]
    assert await app.failed.count() == 0


@pytest.mark.parametrize("ending", ["fails", "dies"])
async def test_a_cancel_holds_if_the_attempt_ends_before_hearing_of_it(make_app, ending):
    app = make_app(lease=0.2)
    ref = await app.push("job", retry=at_once(5))
    claim = await app.claim()
    assert await ref.cancel()
    if ending == "fails":
        await app.fail(claim, "broken")

    async def is_cancelled():
        await app.maintain()
        return (await app.get(ref.id)).status == "cancelled"

    await until(is_cancelled, 20)
    assert await app.failed.count() == 0


async def test_a_finished_job_is_not_cancelled(app):
    ref = await app.job(lambda: 5, name="job").push()
    await drain(app)
    assert not await ref.cancel()
    assert await ref.result() == 5


async def test_a_paused_queue_takes_pushes_and_gives_no_jobs(app, make_app):
    operator, job = make_app(), app.job(lambda: 1, name="job", queue="mail")
    await operator.pause("mail")
    await operator.pause("mail")
    async with Worker(app):
        waiting = await job.push()
        await (await job.using(queue="default").push()).result(30)
        assert await app.claim() is None
        stats = await app.stats("mail")
        assert (await app.paused(), stats.pending, stats.ready) == (["mail"], 1, 0)
        await operator.resume("mail")
        assert await waiting.result(30) == 1
    await operator.resume("mail")
    assert await app.paused() == []


async def test_a_pause_lets_running_jobs_finish(app):
    await app.push("job")
    claim = await app.claim()
    await app.pause("default")
    assert await app.renew(claim) and await app.complete(claim)


@pytest.mark.backends(*BROKERS)
async def test_a_broker_refuses_each_of_these(app):
    ref = await app.job(lambda: current_job().progress(1, 2), name="job", retry=ONCE).push()
    for call in (ref.result(), ref.cancel(), app.pause("default"), app.resume("default")):
        with pytest.raises(UnsupportedError):
            await call
    await drain(app)
    assert [record.exception for record in await app.failed.list()] == ["UnsupportedError"]
