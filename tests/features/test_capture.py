import asyncio
import os
from contextlib import asynccontextmanager
from datetime import timedelta
from decimal import Decimal

import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

from aqueue import ConfigurationError, JobQueue, Limit, Retry, Sensitive, current_job
from aqueue.db.sqlite import clock_offsets
from aqueue.testing import capture
from tests.features import jobs


@pytest.fixture
def app():
    return JobQueue()


@pytest.fixture
def charge(app):
    @app.job(retry=Retry(max_attempts=2, base_delay=100, jitter=0))
    async def charge(amount: Decimal, card: Sensitive[str] = "visa") -> Decimal:
        if amount < 0:
            raise ValueError("negative")
        return amount * 2

    return charge


async def test_pushed_lists_real_arguments_and_drain_runs_them(app, charge):
    async with capture(app) as q:
        ref = await charge.push(Decimal("1.5"), card="4242")
        await charge.using(connection="ledger", queue="unlisted", priority=9).push(Decimal(2))
        await app.push("elsewhere", {"n": 1}, delay=60)
        assert [job.args for job in await q.pushed(charge)] == [
            {"amount": Decimal("1.5"), "card": "4242"},
            {"amount": Decimal(2)},
        ]
        assert await q.drain() == 2
        assert await ref.result(0) == Decimal(3)
        assert [(job.name, job.args) for job in await q.pushed()] == [("elsewhere", {"n": 1})]


async def test_drain_raises_a_jobs_error_and_advance_brings_its_retry(app, charge):
    async with capture(app) as q:
        await charge.push(Decimal(-1))
        with pytest.raises(ValueError, match="negative"):
            await q.drain()
        assert await q.drain() == 0
        q.advance(100)
        assert await q.drain(raise_errors=False) == 1
        assert await app.failed.count() == 1


async def test_drain_follows_jobs_from_one_connection_to_another(app):
    @app.job
    async def hop(left: int) -> None:
        if left:
            await hop.using(connection="far" if left % 2 else None).push(left - 1)

    async with capture(app) as q:
        await hop.push(5)
        assert await q.drain() == 6


async def test_advance_passes_cron_ticks_and_rate_windows(app):
    ran = []
    app.job(lambda: ran.append(current_job().scheduled_for.month), name="tick", cron="@yearly")
    limited = app.job(lambda: None, name="limited", limit=Limit(rate=2, per=3600))
    async with capture(app) as q:
        await app.push_many(limited.prepare() for _ in range(3))
        q.advance(timedelta(days=366))
        assert await q.drain() == 3
        assert ran == [1]
        q.advance(3600)
        await q.drain()
        assert await q.pushed() == []


async def test_state_stands_in_for_the_lifespan():
    entered, seen = [], []

    @asynccontextmanager
    async def lifespan():
        entered.append(True)
        yield "real"

    app = JobQueue(lifespan=lifespan)
    look = app.job(lambda: seen.append(app.state), name="look")
    async with capture(app, state="fake") as q:
        look()
        await look.push()
        await q.drain()
    assert (seen, entered) == (["fake", "fake"], [])
    async with capture(app) as q:
        await look.push()
        await q.drain()
    assert (seen[2:], entered) == (["real"], [True])


async def test_the_app_is_left_as_it_was(new_url):
    async with JobQueue(new_url("sqlite")) as app:
        job = app.job(lambda: None, name="job")
        before = await job.push()
        with pytest.raises(KeyError):
            async with capture(app, state=1) as q:
                assert await q.pushed() == []
                await job.push()
                folder = os.path.dirname(app._setup.settings.url(None).path)  # noqa: PTH120
                raise KeyError
        after = await job.push()
        assert [each.id for each in await app.ready()] == [before.id, after.id]
        assert not os.path.exists(folder) and folder not in clock_offsets  # noqa: PTH110
        with pytest.raises(ConfigurationError):
            _ = app.state


async def test_transactions_and_sync_pushes_are_captured(app, charge):
    engine = create_async_engine("sqlite+aiosqlite://")
    for _ in range(2):  # The second finds nothing of the first.
        async with capture(app) as q, engine.begin() as tx:
            await charge.using(tx=tx).push(Decimal(1))
            await app.push_many([charge.prepare(Decimal(2))], tx=tx)
            await asyncio.to_thread(charge.push_sync, Decimal(3))

            def in_transaction():
                with sqlalchemy.create_engine("sqlite://").begin() as sync_tx:
                    charge.using(tx=sync_tx).push_sync(Decimal(4))

            await asyncio.to_thread(in_transaction)
            assert [job.args["amount"] for job in await q.pushed()] == [1, 2, 3, 4]
    await engine.dispose()


async def test_what_a_child_process_pushes_is_captured_too(tmp_path, monkeypatch):
    monkeypatch.setenv("AQUEUE_URL", f"sqlite:///{tmp_path}/real.db")
    async with capture(jobs.app) as q:
        q.advance(1000)
        await jobs.push_another.push()
        assert await q.drain() == 1
        assert [job.args for job in await q.pushed(jobs.alone)] == [{"number": 7}]
    assert not (tmp_path / "real.db").exists()
