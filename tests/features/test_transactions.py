import asyncio
import subprocess
import sys
import traceback
from importlib import import_module

import asyncpg
import httpx
import pytest

from aqueue import BackendError, UnavailableError, UnsupportedError, Worker
from tests.features.callers import ASYNC, BLOCKING, CASES, case_id, transaction, with_driver
from tests.harness import ROOT, drain, until, with_options

every_driver = pytest.mark.parametrize(
    ("backend", "case"), CASES, indirect=["backend"], ids=case_id
)
sql = pytest.mark.backends("sqlite", "postgres", "mysql")
with_row_locks = pytest.mark.backends("postgres", "mysql")


@pytest.fixture
def ran():
    return []


@pytest.fixture
async def note(app, ran):
    @app.job
    async def note(text: str) -> None:
        ran.append(text)

    await app.stats()  # On SQLite the tables can't be made while the caller is writing.
    return note


@every_driver
async def test_jobs_share_the_fate_of_the_transaction(make_app, url, case):
    app, ran = make_app(with_options(url, poll_interval=3600)), []
    note = app.job(lambda text: ran.append(text), name="note")
    async with Worker(app, maintenance_interval=None), transaction(url, *case) as caller:
        lost = await caller.push(note, "rolled back")
        await caller.end("rollback")
        kept = await caller.push(note, "it's 100% \\ :now ☃")
        assert await app.get(kept.id) is None
        await caller.end("commit")
        await until(lambda: ran, 20)  # By a wake-up: the next poll is an hour away.
    assert ran == ["it's 100% \\ :now ☃"]
    assert await app.get(lost.id) is None


@every_driver
async def test_a_duplicate_leaves_the_transaction_usable(app, note, ran, url, case):
    first = await note.using(unique_key="a").push("first")
    async with transaction(url, *case) as caller:
        again = await caller.push(note, "again", unique_key="a")
        own = await caller.push(note, "own", unique_key="b", unique_while="waiting", priority=-1)
        own_again = await caller.push(note, "own again", unique_key="b", unique_while="waiting")
        await caller.push(note, "later", delay=3600, expires_in=7200)
        await caller.end("commit")
    assert [(ref.id, ref.duplicate) for ref in (again, own, own_again)] == [
        (first.id, True),
        (own.id, False),
        (own.id, True),
    ]
    await drain(app, concurrency=1)
    assert ran == ["first", "own"]
    assert (await app.stats()).pending == 1


@sql
async def test_push_many_is_all_or_nothing(app, note, url, backend):
    async with transaction(url, ASYNC[backend][0]) as caller:
        for how, count in (("rollback", 0), ("commit", 2500)):
            await app.push_many((note.prepare(str(n)) for n in range(2500)), tx=caller.tx)
            await caller.end(how)
            assert (await app.stats()).pending == count


@pytest.mark.backends("postgres")
async def test_a_worker_elsewhere_is_woken_after_the_commit(make_app, note, url):
    other, ran = make_app(with_options(url, poll_interval=3600)), []
    other.job(lambda text: ran.append(text), name="note")
    async with Worker(other, maintenance_interval=None), transaction(url, "asyncpg") as caller:
        for count in (1, 2):  # By the second, the worker is surely idle.
            await caller.push(note, "x")
            await caller.end("commit")
            await until(lambda: len(ran) == count, 20)  # noqa: B023


@with_row_locks
async def test_a_waiting_duplicate_starts_only_after_the_commit(app, note, url, backend):
    options = {"unique_key": "k", "unique_while": "waiting"}
    first = await note.using(**options).push("first")
    async with transaction(url, ASYNC[backend][0]) as caller:
        assert (await caller.push(note, "again", **options)).id == first.id
        assert not await app.process_next()
        await caller.end("commit")
        assert await app.process_next()


@with_row_locks
async def test_a_duplicate_that_starts_just_too_soon_is_pushed_anew(
    app, note, ran, url, backend, monkeypatch
):
    options = {"unique_key": "k", "unique_while": "waiting"}
    await note.using(**options).push("first")
    adapter = app._connection().backend
    insert_unique = adapter.insert_unique

    async def overtaken(session, jobs):
        duplicates = await insert_unique(session, jobs)
        await app.process_next()
        return duplicates

    monkeypatch.setattr(adapter, "insert_unique", overtaken)
    async with transaction(url, ASYNC[backend][0]) as caller:
        assert not (await caller.push(note, "second", **options)).duplicate
        await caller.end("commit")
    await drain(app)
    assert ran == ["first", "second"]


@with_row_locks
async def test_an_open_transaction_holds_up_no_other_job(app, note, ran, url, backend):
    await note.using(unique_key="reused").push("done before")
    await drain(app)
    await note.using(unique_key="taken").push("taken")
    async with transaction(url, ASYNC[backend][0]) as caller:
        for key in (None, "reused", "taken", "new"):
            await caller.push(note, "uncommitted", unique_key=key)
        for key in (None, *map(str, range(20))):
            await note.using(unique_key=key).push("other")
        await drain(app)
        await app.prune(before=(await app.history("completed"))[0].finished_at)
    assert sorted(ran) == ["done before", *["other"] * 21, "taken"]


@pytest.mark.backends("mysql")
async def test_unique_keys_ignore_the_callers_old_snapshot(app, note, url):
    await note.using(unique_key="freed").push("x")
    async with transaction(url, "aiomysql") as caller:
        await caller.execute("SELECT count(*) FROM aqueue_jobs")
        await drain(app)
        newer = await note.using(unique_key="taken").push("x")
        assert not (await caller.push(note, "x", unique_key="freed")).duplicate
        assert (await caller.push(note, "x", unique_key="taken")).id == newer.id


@pytest.mark.backends("mysql")
async def test_the_look_at_a_keys_holder_has_a_deadline(make_app, url, proxy):
    app = make_app(with_options(proxy.through(url), timeout=1))
    job = app.job(lambda: None, name="job", unique_key="k")
    await job.push()
    async with transaction(url, "aiomysql") as caller, asyncio.timeout(20):
        proxy.swallow()
        with pytest.raises(UnavailableError, match="did not answer"):
            await caller.push(job)


@sql
async def test_a_connection_to_another_database_is_told_so(note, new_url, backend):
    async with transaction(new_url(backend), ASYNC[backend][0]) as caller:
        with pytest.raises(BackendError, match=r"aqueue_jobs.*same database"):
            await caller.push(note, "x")


@every_driver
async def test_no_error_shows_the_arguments(note, url, backend, case):
    refusal = {
        "sqlite": "CREATE TRIGGER no BEFORE INSERT ON aqueue_jobs BEGIN "
        "SELECT raise(ABORT, 'refused'); END",
    }.get(backend, "ALTER TABLE aqueue_jobs ADD CONSTRAINT refused CHECK (attempts < 0)")
    secret = "hunter2"
    async with transaction(url, *case) as caller:
        await caller.execute(refusal)
        await caller.end("commit")
        with pytest.raises(BackendError, match="refused") as caught:
            await caller.push(note, secret)
    assert caught.value.__context__ is None
    shown = "".join(traceback.format_exception(caught.value))
    assert secret not in shown
    assert secret.encode().hex() not in shown


@pytest.mark.backends("postgres")
async def test_with_no_transaction_open_the_push_commits_at_once(app, note, url):
    async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as connection:
        await note.using(tx=connection).push("x")
        assert (await app.stats()).pending == 1
        with pytest.raises(TypeError, match=r"tx must be a connection .* not asyncpg\.pool\.Pool"):
            await note.using(tx=pool).push("x")


@pytest.mark.backends("postgres")
@pytest.mark.parametrize("layer", ["bare", "session"])
async def test_a_connection_to_another_kind_of_database_is_refused(note, new_url, layer):
    async with transaction(new_url("sqlite"), "aiosqlite", layer=layer) as caller:
        with pytest.raises(TypeError, match=r"connection to SQLite, but .* is in PostgreSQL"):
            await caller.push(note, "x")


@sql
@pytest.mark.parametrize("layer", ["bare", "session"])
async def test_sync_and_async_are_not_mixed(app, note, url, backend, layer):
    async with transaction(url, BLOCKING[backend][0], True, layer) as caller:
        with pytest.raises(TypeError, match="use push_sync"):
            await note.using(tx=caller.tx).push("x")
    async with transaction(url, ASYNC[backend][0], False, layer) as caller:
        with pytest.raises(TypeError, match="async connection"):
            await asyncio.to_thread(note.using(tx=caller.tx).push_sync, "x")
    assert (await app.stats()).pending == 0


@pytest.mark.backends("redis", "rabbitmq", "sqs")
async def test_other_backends_refuse_a_transaction(note):
    with pytest.raises(UnsupportedError, match="transaction"):
        await note.using(tx=object()).push("x")


@pytest.mark.backends("sqlite")
async def test_a_transaction_that_blocks_the_first_use_is_told_the_way_out(make_app, url):
    app = make_app(with_options(url, timeout=0.6))
    async with transaction(url, "aiosqlite") as caller:
        await caller.execute("BEGIN IMMEDIATE")
        with pytest.raises(BackendError, match=r"locked.*aqueue migrate"):
            await app.push("note", {}, tx=caller.tx)


def test_only_the_callers_driver_is_imported(tmp_path):
    script = f"""
import sqlite3, sys
from aqueue import JobQueue
job = JobQueue("sqlite:///{tmp_path}/jobs.db").job(lambda: None, name="job")
job.using(tx=sqlite3.connect("{tmp_path}/jobs.db")).push_sync()
print(*{{"asyncpg", "psycopg", "pymysql", "aiomysql", "sqlalchemy"}} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"\n"


@sql
async def test_the_fastapi_example(app, url, backend, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", with_driver(url, ASYNC[backend][0]))
    service = import_module("examples.fastapi_service")
    del sys.modules[service.__name__]  # It reads its URL on import.
    transport, seen = httpx.ASGITransport(service.api), []

    async def finished():
        seen.append((await client.get(f"/reports/{ordered.json()['id']}")).json())
        return seen[-1]["status"] == "completed"

    async with (
        service.lifespan(service.api),
        httpx.AsyncClient(transport=transport, base_url="http://service") as client,
    ):
        refused = await client.post("/reports", params={"title": "Long", "pages": 101})
        ordered = await client.post("/reports", params={"title": "Sales", "pages": 3})
        await until(finished)
    assert (refused.status_code, ordered.status_code) == (422, 202)
    assert seen[-1]["progress"] == {"done": 3, "total": 3}
    assert seen[-1]["result"] == "Sales: 3 pages"
    stats = await app.stats()
    assert (stats.pending, stats.in_progress, stats.completed) == (0, 0, 1)
