"""`app.failed`."""

import asyncio
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from aqueue import (
    JobNotFoundError,
    Retry,
    RetryRefusedError,
    UnavailableError,
    current_job,
)
from aqueue.failed.store import FailedStore
from tests.harness import ONCE, at_once, drain
from tests.servers import SQL, STATEFUL

on_each_store = pytest.mark.backends(*SQL)


class Mendable:
    """A job that fails until it is mended."""

    def __init__(self, app, **options):
        self.mended = False
        self.runs = []

        @app.job(**{"retry": ONCE, **options})
        async def task(number: int = 0, amounts: dict[int, tuple[Decimal, int]] | None = None):
            job = current_job()
            if not self.mended:
                raise (KeyError if number % 2 else ValueError)(f"100% broken_{number}")
            self.runs.append((job.id, job.attempt, job.max_attempts, job.metadata, amounts))

        self.job = task


async def give_up_on(app, job, count):
    await app.push_many(job.prepare(number) for number in range(count))
    await drain(app, concurrency=1 if count < 20 else 50)
    return await app.failed.list(count)


@on_each_store
async def test_records_are_listed_oldest_first_a_page_at_a_time(app):
    records = await give_up_on(app, Mendable(app).job, 7)
    assert [record.args["number"] for record in records] == list(range(7))
    assert await app.failed.list(3) == records[:3]
    assert await app.failed.list(3, after=records[2].id) == records[3:6]
    await app.failed.forget(records[5].id)
    assert await app.failed.list(3, after=records[5]) == records[6:]


@on_each_store
async def test_filters(app):
    job = Mendable(app, queue="mail").job
    await job.using(queue="default", expires_in=0).push(10)
    await drain(app)
    between = datetime.now(UTC)
    records = await give_up_on(app, job, 4)

    async def numbers(**filters):
        found = await app.failed.list(**filters)
        assert await app.failed.count(**filters) == len(found)
        return [record.args["number"] for record in found]

    assert await numbers() == await numbers(bound=True, name="task") == [10, 0, 1, 2, 3]
    assert await numbers(queue="mail") == await numbers(since=between) == [0, 1, 2, 3]
    assert await numbers(status=" Expired") == await numbers(until=between) == [10]
    assert await numbers(exception="KeyError") == [1, 3]
    assert await numbers(message_contains="0% BROKEN_2") == [2]
    assert await numbers(job_id=records[1].job_id.upper()) == [0]
    for nothing in ({"message_contains": "1%n"}, {"message_contains": "brok_n"}, {"name": "TASK"}):
        assert await numbers(**nothing) == []
    assert await numbers(name="\0' OR 1=1") == await numbers(connection="other") == []
    groups = [(group.exception, group.count) for group in await app.failed.groups()]
    assert groups == [("KeyError", 2), ("ValueError", 2), ("DeadlinePassedError", 1)]
    with pytest.raises(TypeError, match="did you mean queue"):
        await app.failed.retry_all(queues="mail")


@on_each_store
async def test_get_forget_and_prune(app):
    records = await give_up_on(app, Mendable(app).job, 3)
    assert await app.failed.get(f" {records[0].id.upper()} ") == records[0]
    assert await app.failed.forget(records[0].id) is True
    assert await app.failed.forget(records[0].id) is False
    assert await app.failed.get(records[0].id) is await app.failed.get("nonsense") is None
    with pytest.raises(JobNotFoundError):
        await app.failed.retry(records[0].id)
    assert await app.failed.prune(records[0].failed_at) == 0
    assert await app.failed.prune(datetime.now(UTC) + timedelta(days=1)) == 2
    assert await app.failed.count() == 0


async def test_a_retry_pushes_the_job_as_it_was_with_its_attempts_at_zero(app):
    task = Mendable(app, queue="mail")
    amounts = {1: (Decimal("0.10"), 2**70)}
    ref = await task.job.using(retry=at_once(2), metadata={"a": "b"}).push(0, amounts)
    await drain(app)
    (record,) = await app.failed.list()

    await app.failed.retry(record.id)
    assert await app.failed.count() == 0
    task.mended = True
    await drain(app, queues=["mail"], retry=Retry(9))
    assert task.runs == [(ref.id, 1, 2, {"a": "b"}, amounts)]


@pytest.mark.backends(*STATEFUL)
async def test_a_retry_makes_the_history_row_pending_again(app):
    (record,) = await give_up_on(app, Mendable(app, priority=3).job, 1)
    await app.failed.retry(record.id)
    job, stats = await app.get(record.job_id), await app.stats()
    assert (job.status, job.attempts, job.error, job.priority) == ("pending", 0, None, 3)
    assert (stats.pending, stats.failed) == (1, 0)


async def test_a_retry_that_is_cut_off_before_it_forgets_keeps_the_record(
    app, backend, monkeypatch
):
    task = Mendable(app)
    (record,) = await give_up_on(app, task.job, 1)

    async def cut_off(self, ids):
        raise UnavailableError("gone")

    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        patch.setattr(FailedStore, "forget", cut_off)
        await app.failed.retry(record.id)
    claim = await app.claim()
    assert claim.id == record.job_id
    if backend in STATEFUL:
        with pytest.raises(RetryRefusedError, match="in progress"):
            await app.failed.retry(record.id)
    assert await app.failed.list() == [record]


@pytest.mark.backends("sqlite")
async def test_a_record_that_cannot_be_retried_is_kept(make_app, new_url):
    app = make_app(connections={"ledger": (ledger := new_url("sqlite"))})
    await Mendable(app, connection="ledger").job.push(1)
    await drain(app, connection="ledger")
    (record,) = await app.failed.list()

    unregistered = make_app(connections={"ledger": ledger})
    changed = make_app(connections={"ledger": ledger})
    changed.job(lambda other: None, name="task")
    disconnected = make_app()
    unwritable = make_app(connections={"ledger": "sqlite:////no/such/folder/jobs.db"})
    for each in (disconnected, unwritable):
        Mendable(each)
    for other, reason in (
        (unregistered, "no job named"),
        (changed, "number|other"),
        (disconnected, "no connection named ledger"),
        (unwritable, "unable to open"),
    ):
        with pytest.raises(RetryRefusedError, match=reason):
            await other.failed.retry(record.id)
        report = await other.failed.retry_all()
        assert (report.retried, report.failed) == (0, 1)
    assert await app.failed.list() == [record]


async def test_an_expired_job_needs_a_new_deadline(app):
    task = Mendable(app, expires_in=0)
    (record,) = await give_up_on(app, task.job, 1)
    with pytest.raises(RetryRefusedError, match="expires_in"):
        await app.failed.retry(record.id)
    await app.failed.retry(record.id, expires_in=600)
    task.mended = True
    await drain(app)
    assert len(task.runs) == 1


@pytest.mark.backends(*STATEFUL)
async def test_retry_all_spreads_the_selected_jobs_oldest_first(app):
    records = await give_up_on(app, Mendable(app).job, 8)
    assert (await app.failed.retry_all(dry_run=True)).retried == 8
    report = await app.failed.retry_all(exception="ValueError", spread=400)
    assert (report.retried, report.failed, await app.failed.count()) == (4, 0, 4)
    jobs = [await app.get(record.job_id) for record in records[::2]]
    assert [round((job.run_at - job.created_at).total_seconds()) for job in jobs] == [
        0,
        100,
        200,
        300,
    ]


@on_each_store
async def test_retry_all_leaves_alone_the_records_made_after_it_began(app, monkeypatch):
    await give_up_on(app, Mendable(app).job, 1500)
    forget = FailedStore.forget

    async def forget_and_fail_again(self, ids):
        forgotten = await forget(self, ids)
        await asyncio.shield(drain(app))
        return forgotten

    monkeypatch.setattr(FailedStore, "forget", forget_and_fail_again)
    monkeypatch.setattr("aqueue.support.urls.Url.timeout", 120)
    await app.close()
    assert (await app.failed.retry_all()).retried == 1500
    assert await app.failed.count() == 1500
