import asyncio
from urllib.parse import quote

import asyncpg
import pytest

from aqueue import BackendError, ConfigurationError, JobQueue, Worker
from aqueue.backends.sql import postgres_bookmarks
from tests.harness import ONCE, drain, events, run_sql, until, with_options

pytestmark = pytest.mark.backends("postgres")


async def test_a_long_drain_resumes_from_a_bookmark_that_hides_no_job(app, monkeypatch):
    monkeypatch.setattr(postgres_bookmarks, "_STREAK", 1)
    monkeypatch.setattr(postgres_bookmarks, "_HEAD_SECONDS", 600)
    order = []

    @app.job
    async def note(name: str):
        order.append(name)
        if name == "b":
            await note.using(priority=1).push("urgent")
            await note.using(queue="high").push("other queue")
            await note.using(run_at=(await app.ready())[0].run_at.replace(year=2020)).push("old")

    await note.using(priority=-1).push("last")
    await app.push_many(map(note.prepare, "abc"))
    async with Worker(app, queues=["high", "default"], concurrency=1):
        await until(lambda: len(order) == 7)
    assert order[:4] == ["a", "b", "other queue", "urgent"]
    assert sorted(order[4:]) == ["c", "last", "old"]


async def test_one_callers_refused_job_fails_no_other_push_and_its_arguments_are_not_quoted(
    app, url
):
    await app.stats()
    await run_sql(url, "ALTER TABLE aqueue_jobs ADD CHECK (name <> 'banned')")
    pushes = [app.push("banned" if n == 3 else "job", {"token": "secret"}) for n in range(9)]
    results = await asyncio.gather(*pushes, return_exceptions=True)
    assert [isinstance(each, BackendError) for each in results] == [n == 3 for n in range(9)]
    assert "banned" not in str(results[3])
    assert (await app.stats()).pending == 8


async def test_urls_with_other_tools_options_work_and_wrong_credentials_stop_a_worker(url):
    familiar = url.replace("postgresql:", "postgresql+asyncpg:")
    async with JobQueue(
        with_options(familiar, ssl="disable", connect_timeout=3, pool_size=1)
    ) as app:
        await app.push("job")
    for wrong in (f"{url}_missing", url.replace("postgres@", "nobody:secret@")):
        with pytest.raises(ConfigurationError, match="can't connect") as caught:
            await Worker(JobQueue(wrong)).run()
        assert "secret" not in str(caught.value)


async def test_many_processes_may_create_the_tables_at_once(make_app):
    apps = [make_app() for _ in range(6)]
    await asyncio.gather(*(app.push("job") for app in apps), *(app.failed.count() for app in apps))
    assert (await apps[0].stats()).pending == 6


async def test_a_setting_that_can_lose_jobs_is_reported(make_app, url, caplog):
    await drain(make_app(with_options(url, synchronous_commit="off")))
    (warning,) = events(caplog, "Server setting can lose jobs")
    assert "synchronous_commit is off" in warning.context["problem"]


@pytest.mark.backends("pgbouncer")
async def test_behind_pgbouncer_everything_works(app):
    @app.job(retry=ONCE)
    async def invert(number: int) -> float:
        return 1 / number

    assert len(await app.migrate()) == 3
    async with Worker(app):
        refs = await asyncio.gather(*(invert.push(number) for number in range(40)))
        assert [await ref.result(60) for ref in refs[1:]] == [1 / n for n in range(1, 40)]
        (record,) = await until(app.failed.list)
    await app.failed.retry(record.id)
    assert (await app.stats()).ready == 1


@pytest.mark.backends("pgbouncer")
async def test_behind_pgbouncer_a_direct_url_brings_wake_ups(make_app, url, servers):
    direct = url.replace(str(servers["pgbouncer"].port), str(servers["pgbouncer"].postgres.port))
    app = make_app(with_options(url, poll_interval=600, direct_url=quote(direct, safe="")))
    ran = []
    app.job(lambda: ran.append(True), name="job")
    async with Worker(app):
        for count in (1, 2):
            await asyncio.sleep(0.2)
            await make_app().push("job")
            await until(lambda: len(ran) == count, 30)  # noqa: B023


async def test_concurrent_pushes_with_wrong_settings_try_to_log_in_once(url, monkeypatch):
    connect, logins = asyncpg.connect, []
    monkeypatch.setattr(asyncpg, "connect", lambda *a, **k: logins.append(1) or connect(*a, **k))
    app = JobQueue(f"{url}_missing")
    errors = await asyncio.gather(*(app.push("job") for _ in range(20)), return_exceptions=True)
    await app.close()
    assert ({type(error) for error in errors}, len(logins)) == ({ConfigurationError}, 1)


async def test_a_missing_tls_file_is_named(make_app, url):
    app = make_app(with_options(url, sslmode="verify-full", sslrootcert="absent.pem"))
    with pytest.raises(ConfigurationError, match=r"sslrootcert=absent\.pem"):
        await app.stats()
