"""Held, recorded or both; never neither."""

import asyncio
import re
from datetime import UTC, datetime

import pytest

from aqueue import (
    BackendError,
    FailedJobWriteError,
    Retry,
    Sensitive,
    Worker,
    current_job,
)
from aqueue.runtime.settler import Settler
from tests.harness import ONCE, at_once, drain, events, refusing_store, run_sql, until
from tests.servers import SQL, STATEFUL


def broken_job(app, **options):
    attempts = []

    @app.job(**{"retry": ONCE, **options})
    async def broken(number: int = 0):
        attempts.append(current_job().attempt)
        raise ValueError("it broke")

    return broken, attempts


async def test_a_job_that_is_given_up_on_is_recorded_whole_and_then_gone(app, backend):
    @app.job(queue="mail", retry=at_once(2))
    async def send(user: int, token: Sensitive[str]):
        raise ConnectionError(f"refused {token}")

    before = datetime.now(UTC)
    ref = await send.using(metadata={"trace": "1"}).push(7, "hunter2-secret")
    await drain(app)

    (record,) = await app.failed.list()
    assert re.fullmatch("[0-9a-f]{32}", record.id)
    assert (record.job_id, record.connection, record.queue) == (ref.id, None, "mail")
    assert (record.name, record.status) == ("send", "failed")
    assert (record.attempts, record.max_attempts, record.metadata) == (2, 2, {"trace": "1"})
    assert record.args == {"user": 7, "token": "hunter2-secret"}
    assert (record.exception, record.message) == ("ConnectionError", "refused [redacted]")
    assert before <= record.failed_at <= datetime.now(UTC)
    assert "hunter2" not in repr(record)
    assert not await app.process_next("mail")
    if backend in STATEFUL:
        assert (await app.get(ref.id)).status == "failed"


async def test_the_record_is_committed_before_the_backend_hears_of_it(make_app, monkeypatch):
    app, observer, visible = make_app(), make_app(), []
    backend_class = type(app._connection().backend)
    settle = backend_class.settle

    async def look_then_settle(self, outcomes, **options):
        visible.append(await observer.failed.count())
        return await settle(self, outcomes, **options)

    monkeypatch.setattr(backend_class, "settle", look_then_settle)
    await broken_job(app)[0].push()
    await drain(app)
    assert visible == [1]


async def test_a_refused_write_stops_the_worker_and_keeps_the_job(
    make_app, store_url, backend, caplog
):
    app = make_app(lease=1)
    broken, attempts = broken_job(app)
    ref = await broken.push()
    async with refusing_store(store_url):
        with pytest.raises(FailedJobWriteError, match=ref.id):
            await Worker(app).run()
    assert events(caplog, "Job could not be recorded")[0].context["error"] == "ValueError: it broke"
    if backend in STATEFUL:
        job = await app.get(ref.id)
        assert (job.status, job.attempts) == ("pending", 0)
        assert (job.run_at - job.created_at).total_seconds() >= 1

    async with Worker(app):
        await until(app.failed.count)
    assert attempts == [1, 1]
    assert [record.job_id for record in await app.failed.list()] == [ref.id]


async def test_a_refused_write_keeps_a_job_that_is_failed_by_hand(make_app, store_url):
    app = make_app(lease=1)
    ref = await broken_job(app)[0].push()
    claim = await app.claim()
    async with refusing_store(store_url):
        with pytest.raises(FailedJobWriteError):
            await app.fail(claim, ValueError("by hand"))
    again = await until(app.claim)
    assert (again.id, again.attempt) == (ref.id, 1)


@pytest.mark.backends(*STATEFUL)
async def test_a_refused_write_leaves_maintenances_job_leased(make_app, store_url):
    app = make_app(lease=0.05)
    ref = await broken_job(app)[0].push()
    await app.claim()
    async with refusing_store(store_url):
        with pytest.raises(FailedJobWriteError):
            await Worker(app, maintenance_interval=0.05).run()
        job = await app.get(ref.id)
        assert (job.status, job.attempts) == ("in_progress", 1)

    async def recorded():
        return (await app.maintain()).failed

    await until(recorded)
    assert [record.attempts for record in await app.failed.list()] == [1]


@pytest.mark.backends(*STATEFUL)
async def test_a_delete_that_fails_leaves_both_and_each_give_up_adds_its_record(
    make_app, monkeypatch
):
    app = make_app(lease=0.2)
    ref = await broken_job(app)[0].push()

    async def refuse(self, attempts):
        raise BackendError("no deleting")

    with monkeypatch.context() as patch, pytest.raises(BackendError):
        patch.setattr(Settler, "_store", refuse)
        await drain(app)
    assert (await app.failed.count(), (await app.get(ref.id)).status) == (1, "in_progress")

    async with Worker(app, maintenance_interval=0.05):
        await until(app.history)
    assert [record.job_id for record in await app.failed.list()] == [ref.id, ref.id]


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text for you")


HOSTILE = {
    "nul": lambda: ValueError("a\0b"),
    "surrogate": lambda: ValueError("a\ud800b"),
    "huge": lambda: ValueError("🙂" * 2**18),
    "unprintable": Unprintable,
    "odd class": lambda: type("Ö" * 500, (Exception,), {})("%s :id '\\"),
}


async def test_nothing_in_an_error_can_make_the_write_fail(app):
    @app.job(retry=at_once(2))
    async def raises(kind: str):
        raise HOSTILE[kind]()

    await app.push_many(raises.prepare(kind) for kind in HOSTILE)
    await drain(app)
    messages = {record.args["kind"]: record.message for record in await app.failed.list()}
    assert messages.keys() == HOSTILE.keys()
    assert messages["odd class"] == "%s :id '\\"
    assert 2000 < len(messages["huge"].encode()) <= 2048


@pytest.mark.backends(*SQL)
async def test_a_batch_of_the_largest_payloads_is_recorded(app):
    together = asyncio.Barrier(6)

    @app.job(retry=ONCE)
    async def heavy(text: str):
        await together.wait()
        raise ValueError

    text = "'" * (4 * 2**20 - 100)
    await app.push_many(heavy.prepare(text) for _ in range(6))
    await drain(app)
    assert [record.args == {"text": text} for record in await app.failed.list()] == [True] * 6


@pytest.mark.parametrize("store", SQL)
async def test_any_backend_pairs_with_any_store_and_a_retry_goes_back_to_its_connection(
    make_app, queue_url, new_url, store
):
    store_url = new_url(store)
    app = make_app(
        new_url("sqlite"),
        connections={"ledger": queue_url, "audit": store_url},
        failed_store="audit",
    )
    broken, attempts = broken_job(app, connection="ledger", retry=Retry(1))
    await broken.push()
    await drain(app, connection="ledger")
    (record,) = await app.failed.list(connection="ledger")
    assert await app.failed.count(bound=True) == 0
    assert await run_sql(store_url, "SELECT job_id FROM aqueue_failed_jobs") == [(record.job_id,)]

    await app.failed.retry(record.id)
    assert not await app.process_next()
    assert await app.connection("ledger").process_next()
    assert attempts == [1, 1]
    assert await app.connection("ledger").failed.count() == 1
    assert await app.connection("audit").failed.count() == 0
