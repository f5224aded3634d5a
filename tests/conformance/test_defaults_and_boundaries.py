"""Defaults that users rely on, and what each operation leaves alone."""

import inspect
from dataclasses import astuple
from datetime import UTC, datetime, timedelta

import pytest

from aqueue import FailedJobWriteError, JobQueue, Listener, Retry, Sensitive, Worker
from aqueue.failed.store import FailedStore
from aqueue.runtime.settler import RECORD_SECONDS
from tests.backends.brokers import rig  # noqa: F401
from tests.harness import ONCE, Recorder, drain, events, refusing_store, run_sql, until
from tests.servers import BROKERS, STATEFUL

pytestmark = pytest.mark.backends("sqlite")


def defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name: each.default for each in parameters}


def test_the_documented_defaults(app):
    for function, expected in (
        (JobQueue, {"lease": 60, "delete_on_success": False, "retention": None}),
        (JobQueue, {"create_tables": True}),
        (Worker, {"concurrency": 50, "grace": 25, "maintenance_interval": 60, "retry": Retry()}),
        (app.failed.list, {"limit": 50, "after": None}),
        (app.failed.retry_all, {"expires_in": None, "spread": 0}),
        (app.ready, {"limit": 10}),
        (app.history, {"status": "failed", "limit": 50}),
        (app.prune, {"statuses": ("completed",)}),
        (app.process_jobs, {"limit": 10}),
    ):
        assert expected.items() <= defaults(function).items()
    assert astuple(Retry()) == (10, 10, 3600, 0.1)
    assert RECORD_SECONDS == 10


async def test_a_record_has_no_stack_trace_and_no_policy_of_its_workers(app, store_url, caplog):
    @app.job
    async def job():
        raise ValueError("it broke")

    await job.push()
    await drain(app, retry=ONCE)
    (record,) = await app.failed.list()
    assert (record.attempts, record.max_attempts) == (1, None)
    assert __file__ in caplog.text
    assert __file__ not in repr(await run_sql(store_url, "SELECT * FROM aqueue_failed_jobs"))


async def test_the_stores_link_opens_at_the_first_give_up_and_closes_with_the_worker(
    app, monkeypatch
):
    calls = []

    def watch(name):
        original = getattr(FailedStore, name)
        monkeypatch.setattr(FailedStore, name, lambda self: calls.append(name) or original(self))

    watch("open"), watch("close")
    async with Worker(app):
        await (await app.job(lambda: None, name="fine").push()).result(60)
        assert calls == []
        await app.push("unknown", retry=ONCE)
        await until(app.history)
        assert calls == ["open"]
    assert calls == ["open", "close"]


async def test_after_a_refused_write_no_listener_hears_of_a_failure(make_app, store_url):
    listener = Recorder()
    app = make_app(listeners=[listener])
    await app.job(lambda: 1 / 0, name="broken", retry=ONCE).push()
    async with refusing_store(store_url):
        with pytest.raises(FailedJobWriteError):
            await drain(app)
    assert listener.names() == ["claimed", "released"]


@pytest.mark.backends(*STATEFUL)
async def test_on_failed_permanently_finds_the_job_deleted_and_its_record(make_app):
    seen = []

    class Looks(Listener):
        async def on_failed_permanently(self, job, failed_job_id):
            record = await app.failed.get(failed_job_id)
            seen.append((record.job_id, (await app.get(job.id)).status))

    app = make_app(listeners=[Looks()])
    ref = await app.push("unknown", retry=ONCE)
    await drain(app)
    assert seen == [(ref.id, "failed")]


async def test_maintenance_with_nothing_to_recover_reports_no_reclaim(make_app, caplog):
    listener = Recorder()
    app = make_app(listeners=[listener])
    await app.push("job", expires_in=0)
    assert (await app.maintain()).expired == 1
    assert listener.names() == ["failed_permanently"]
    assert not events(caplog, "Reclaimed stuck jobs")


async def test_a_workers_success_leaves_the_jobs_older_record(app, monkeypatch):
    runs = []

    @app.job(retry=ONCE)
    async def job():
        runs.append(True)
        assert len(runs) > 1

    async def forget_nothing(self, ids):
        return 0

    ref = await job.push()
    await drain(app)
    records = await app.failed.list()
    with monkeypatch.context() as patch:
        patch.setattr(FailedStore, "forget", forget_nothing)
        await app.failed.retry_all()
    await drain(app)
    assert (await app.get(ref.id)).status == "completed"
    assert await app.failed.list() == records


async def test_a_named_connection_acts_on_its_own_jobs_and_records(make_app, new_url):
    app = make_app(connections={"ledger": new_url("sqlite")})
    ledger, tomorrow = app.connection("ledger"), datetime.now(UTC) + timedelta(days=1)
    for each in (app, ledger):
        await each.push("job", retry=ONCE)
        assert await each.fail(await each.claim(), ValueError())
    (bound,) = await app.failed.list(bound=True)

    assert await ledger.failed.get(bound.id) is None
    assert await ledger.failed.forget(bound.id) is False
    assert await ledger.failed.prune(tomorrow) == await ledger.prune(tomorrow, ["failed"]) == 1
    assert await app.failed.list() == [bound]
    assert [job.id for job in await app.history()] == [bound.job_id]


async def test_an_error_without_a_secret_is_logged_as_it_is(app, caplog):
    error = ValueError("nothing private")

    @app.job(retry=ONCE)
    async def job(token: Sensitive[str]):
        raise error

    await job.push("open" + "sesame")
    await drain(app)
    assert events(caplog, "Job permanently failed")[0].exc_info[1] is error


@pytest.mark.backends(*BROKERS)
async def test_a_broker_without_a_store_makes_up_no_figures(make_app):
    stats = await make_app(failed_store="").stats()
    assert (stats.failed, stats.expired, stats.completed) == (None, None, None)


@pytest.mark.backends(*BROKERS)
async def test_no_timeout_shrinks_to_fit_a_broker_and_the_worker_says_so(make_app, caplog):
    caplog.set_level("INFO", "aqueue")
    limits = []

    class Looks(Listener):
        def on_claimed(self, job):
            limits.append(job._attempt.timeout)

    app = make_app(listeners=[Looks()])
    await app.job(lambda: None, name="job", timeout=None).push()
    await Worker(app, queues=["default"], max_jobs=1).run()
    (said,) = events(caplog, "Timeouts shortened to fit the backend")
    assert limits == [said.context["seconds"]]
    assert 0 < limits[0] <= 12 * 3600


@pytest.mark.backends(*BROKERS)
async def test_a_message_that_is_no_job_is_logged_as_a_warning(rig, make_app, caplog):  # noqa: F811
    await rig.broker()
    await rig.send_raw(b"plain text")
    app = make_app(rig.url)
    async with Worker(app):
        (warning,) = await until(lambda: events(caplog, "Message is not a job"))
    (record,) = await app.failed.list()
    assert (warning.levelname, warning.context["failed_job_id"]) == ("WARNING", record.id)
