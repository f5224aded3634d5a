"""What is particular to MySQL and MariaDB. The conformance suite covers the rest."""

import asyncio
import logging
import re
import shutil
import subprocess
import traceback
import uuid
import warnings
from datetime import UTC, datetime

import pytest

from aqueue import BackendError, ConfigurationError, JobQueue, UnavailableError, Worker, current_job
from aqueue.backends.base import ClaimRequest
from aqueue.backends.sql.mysql import MysqlBackend
from aqueue.db.mysql import MysqlLink, MysqlSession
from aqueue.db.mysql_sql import literal
from aqueue.failed.store import FailedStore, Record
from aqueue.model.codec import MAX_PAYLOAD
from aqueue.support.urls import parse_url
from tests.harness import ONCE, at_once, drain, until, with_options

pytestmark = pytest.mark.backends("mysql")

AWKWARD = ["it's", 'a "b"', "back\\slash\\", "100% :now {0}", "É😀", "a ", "A", "a", "'; DROP --"]


@pytest.fixture
def sql(servers, url):
    return lambda statement: servers["mysql"].execute(statement, url)


@pytest.fixture
async def link(url):
    link = MysqlLink(parse_url(url))
    yield link
    await link.close()


def database_on(server):
    server.execute("CREATE DATABASE jobs")
    return f"{server.url}jobs"


async def test_eight_workers_four_pushers_give_ups_and_prune_at_once(make_app, caplog):
    done, each = set(), 400

    def node():
        app = make_app(lease=30)

        @app.job(retry=ONCE)
        async def work(number: int) -> None:
            done.add(number)
            if number % 5 == 0:
                raise ValueError("broken")

        return app, work

    async def push(first):
        app, work = node()
        for start in range(first, first + each, 20):
            await app.push_many(work.prepare(number) for number in range(start, start + 10))
            await asyncio.gather(
                *(work.using(unique_key=str(n)).push(n) for n in range(start + 10, start + 20)),
                *(work.using(unique_key=f"shared {n}").push(-1) for n in range(3)),
            )

    async def prune():
        while not pushing.done():
            await app.prune(datetime.now(UTC), statuses=("completed", "failed"))
            await app.maintain()

    app, _ = node()
    workers = [Worker(node()[0], concurrency=10) for _ in range(8)]
    async with asyncio.TaskGroup() as group:
        for worker in workers:
            group.create_task(worker.run())
        pushing = asyncio.gather(*(push(index * each) for index in range(4)))
        await asyncio.gather(pushing, prune())
        await until(lambda: done >= set(range(4 * each)))
        for worker in workers:
            worker.stop()
    assert await app.failed.count() == 4 * each // 5
    assert not [each.message for each in caplog.records if each.levelno == logging.WARNING]


async def test_a_deadlock_is_repeated_unseen(app, link):
    await app.stats()
    await link.execute("INSERT INTO aqueue_paused (queue) VALUES ('a'), ('b')")
    both_locked, tries = asyncio.Barrier(2), []

    async def lock(first, second, repeated):
        async def work(session):
            tries.append(repeated)
            statement = "SELECT 1 FROM aqueue_paused WHERE queue = :queue FOR UPDATE"
            await session.fetch(statement, queue=first)
            if not repeated:
                await both_locked.wait()
            await session.fetch(statement, queue=second)

        await link.transact(work)

    persist = app._connection().persist
    await asyncio.gather(persist(lambda r: lock("a", "b", r)), persist(lambda r: lock("b", "a", r)))
    assert tries == [False, False, True]


async def test_a_claim_or_maintenance_under_way_hides_no_other_job(make_app, monkeypatch):
    app, other = make_app(), make_app()
    await app.push("job", {}, queue="high")
    await app.push("job", {}, queue="mail", expires_in=3600)
    commit, held, release = MysqlSession.commit, [], asyncio.Event()

    async def slow_commit(session, *last):
        if asyncio.current_task() in slow:
            held.append(session)
            await release.wait()
        return await commit(session, *last)

    monkeypatch.setattr(MysqlSession, "commit", slow_commit)
    backend = app._connection().backend
    claim = backend.claim(ClaimRequest(("high",), 1, 9, 1, "", certain=True))
    calls = claim, backend.take_abandoned(9, 9, 1, []), backend.take_overdue(9, 9, 1)
    slow = [asyncio.create_task(call) for call in calls]
    await until(lambda: len(held) == 3)
    try:
        assert await other.claim("mail")
        await other.push("job", {}, queue="high")  # No gap is locked either.
    finally:
        release.set()
        await asyncio.gather(*slow)


async def test_a_batch_of_the_largest_records_is_written(url):
    store, args = FailedStore(parse_url(url), create=True), b"'" * MAX_PAYLOAD
    records = [
        Record(f"{n:032}", "j", None, "q", "n", args, b"", 1, "failed", "E", "😀" * 512, 0.0, None)
        for n in range(9)
    ]
    await store.open()
    with warnings.catch_warnings(action="error"):
        await store.add(records)
        await store.add(records[:2])
    assert [each.args == args for each in await store.get([r.id for r in records])] == [True] * 9
    await store.close()


async def test_the_largest_jobs_are_recovered_and_their_results_kept(make_app, sql):
    app, text = make_app(lease=0.05), "x" * (MAX_PAYLOAD - 100)

    @app.job
    async def echo(text: str) -> str:
        return text

    refs = await asyncio.gather(*(echo.push(str(n) + text) for n in range(3)))
    for _ in refs:
        await app.claim()
    await until(lambda: _none_in_progress(app))
    assert len(await app.history("pending")) == 3
    sql("UPDATE aqueue_jobs SET run_at = 0")  # Skips the backoff.
    other = make_app()
    other.job(echo.__wrapped__)
    await drain(other)
    assert [await ref.result() == str(n) + text for n, ref in enumerate(refs)] == [True] * 3


async def _none_in_progress(app):
    await app.maintain()
    return not (await app.stats()).in_progress


async def test_text_stays_text_and_names_compare_exactly(app):
    async def fail(text: str) -> None:
        raise ValueError(text)

    for name in AWKWARD:
        await app.job(fail, name=name, retry=ONCE).push(name)
    await drain(app)
    for name in AWKWARD:
        (record,) = await app.failed.list(name=name)
        assert (record.name, record.message, record.args) == (name, name, {"text": name})
    assert await app.failed.count(message_contains="é😀") == 1
    assert await app.failed.count(message_contains="BACK\\SLASH") == 1


@pytest.mark.parametrize("mode", ["", "NO_BACKSLASH_ESCAPES,ANSI_QUOTES"])
async def test_values_mean_the_same_in_any_sql_mode(link, mode):
    values = [*AWKWARD, 0.1 + 0.2, 1e22, -1.5e-9, 2**53, None]

    async def select(session):
        await session.execute("SET sql_mode = :mode", mode=mode)
        return await session.fetch_all([f"SELECT {literal(value)}" for value in values])

    assert [rows[0][0] for rows in await link.run(select)] == values


async def test_an_error_quotes_no_value(link):
    secret = "hunter2"
    with pytest.raises(BackendError, match="1064") as caught:
        await link.fetch("SELECT FROM :value", value=secret)
    assert secret not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None


async def test_tables_are_made_once_and_a_cut_off_migration_is_finished(make_app, sql):
    await asyncio.gather(*(make_app().push("job", {}) for _ in range(6)))
    sql("DELETE FROM aqueue_schema")
    sql("DROP TABLE aqueue_gates")
    app = make_app()
    await app.migrate()
    assert (await app.stats()).pending == 6
    assert sql("SELECT count(*) FROM aqueue_gates") == [(0,)]


async def test_maintenance_sweeps_only_free_slots(app, sql):
    job = app.job(lambda: None, name="job")
    await app.push_many(job.using(unique_key=str(n)).prepare() for n in range(1200))
    waiting = await job.using(unique_key="later", delay=3600).push()
    await drain(app, maintenance_interval=None)

    async def swept():
        await app.maintain()
        return sql("SELECT job_id FROM aqueue_slots") == [(waiting.id.encode(),)]

    await until(swept, 20)
    assert (await job.using(unique_key="later").push()).id == waiting.id


async def test_work_follows_the_batch_and_an_idle_poll_is_one_read(make_app, url):
    app = make_app(with_options(url, pool_size=1))
    job, link = app.job(lambda: None, name="job"), app._connection().backend.link
    await app.push_many(job.prepare() for _ in range(3000))
    await drain(app)
    await app.push_many(job.using(delay=3600, expires_in=7200).prepare() for _ in range(3000))
    await app.push_many(job.using(queue="low").prepare() for _ in range(3000))

    async def status(pattern):
        return sum(int(row[1]) for row in await link.fetch(f"SHOW STATUS LIKE '{pattern}'"))

    before = await status("Handler_read%")
    assert await app.process_next("low")
    await app.maintain()
    await app.ready(queue="default")
    await app.history("completed", limit=5)
    await app.prune(datetime(2020, 1, 1, tzinfo=UTC))
    assert await status("Handler_read%") - before < 200
    before = await status("Questions")
    request = ClaimRequest(["default", "mail"], 10, 60.0, 1, "")
    assert not (await app._connection().backend.claim(request)).deliveries
    assert await status("Questions") - before == 2  # One is for this count.


async def test_the_documented_privileges_are_enough(make_app, url, sql):
    await make_app().migrate()
    parts, user = parse_url(url), f"u{uuid.uuid4().hex[:12]}"
    (host, port), account = parts.hosts[0], f"'{user}'@'%'"
    sql(f"CREATE USER {account} IDENTIFIED BY 'pä ss@/'")
    try:
        sql(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {parts.path}.* TO {account}")
        own = f"mysql+pymysql://{user}:p%C3%A4%20ss%40%2F@{host}:{port}/{parts.path}?charset=latin1"
        app = make_app(own)
        await app.job(lambda: 1 / 0, name="job", retry=ONCE, unique_key="k").push()
        await drain(app)
        assert await app.failed.count() == 1
        with pytest.raises(ConfigurationError, match="Access denied") as caught:
            await make_app(own.replace("p%C3%A4", "hunter2")).stats()
        assert "hunter2" not in str(caught.value)
    finally:
        sql(f"DROP USER {account}")


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("/", "name one server and a database"),
        ("/db?pool_sise=3", "unknown option 'pool_sise'"),
        ("/db?ssl-mode=sure", "ssl_mode must be one of"),
        ("/db?ssl=maybe", "true or false"),
        ("/db?ssl_ca=/no/such/file", "can't load its TLS files"),
    ],
)
def test_a_wrong_url_is_refused_before_connecting(rest, cause):
    with pytest.raises(ConfigurationError, match=cause):
        MysqlBackend(parse_url(f"mysql://127.0.0.1{rest}"), create=True)


async def test_risky_settings_a_socket_and_a_server_that_is_read_only(own_server):
    server = own_server("mysql", innodb_flush_log_at_trx_commit=2)
    url = database_on(server)
    async with JobQueue(f"mysql://root@/jobs?unix_socket={server.directory}/socket") as app:
        (risk,) = await app._connection().backend.prepare(["default"])
        assert "innodb_flush_log_at_trx_commit is 2" in risk
    server.execute("CREATE USER plain")
    server.execute("GRANT ALL ON jobs.* TO plain")
    server.execute("SET GLOBAL read_only = 1")
    async with JobQueue(url.replace("root", "plain") + "?timeout=0.3") as app:
        with pytest.raises(UnavailableError, match=r"read-only.*tried for"):
            await app.push("job", {})
    async with JobQueue(url.replace("root", "plain")) as app:
        push = asyncio.create_task(app.push("job", {}))
        await app.stats()
        server.execute("SET GLOBAL read_only = 0")
        assert await app.get((await push).id)
    await _the_smallest_packet_that_is_taken_holds_the_largest_job(server, url)


async def _the_smallest_packet_that_is_taken_holds_the_largest_job(server, url):
    server.execute(f"SET GLOBAL max_allowed_packet = {4 << 20}")
    with pytest.raises(ConfigurationError, match="max_allowed_packet") as caught:
        await JobQueue(url).stats()
    megabytes = int(re.findall(r"(\d+)M or more", str(caught.value))[0])
    server.execute(f"SET GLOBAL max_allowed_packet = {megabytes << 20}")
    async with JobQueue(url) as app:

        @app.job(queue="large", retry=at_once(2))
        async def resume(text: str) -> bool:
            if current_job().attempt == 1:
                current_job().progress(1, 2, checkpoint=text)
                raise ValueError
            return current_job().checkpoint == text

        ref = await resume.push("x" * (MAX_PAYLOAD - 100))
        await drain(app, queues="large")
        assert await ref.result(0)


async def test_tls_is_verified_and_never_dropped(own_server, tmp_path, url, sql):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    for name in ("server", "stranger"):
        command = (
            "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=localhost -addext "
            f"subjectAltName=DNS:localhost -keyout {name}.key -out {name}.pem"
        )
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    server = own_server("mysql", ssl_cert=tmp_path / "server.pem", ssl_key=tmp_path / "server.key")
    secure = database_on(server)

    async def cipher(url):
        link = MysqlLink(parse_url(url))
        try:
            return (await link.fetch("SHOW STATUS LIKE 'Ssl_cipher'"))[0][1]
        finally:
            await link.close()

    trusted = f"ssl_ca={tmp_path}/server.pem"
    assert not await cipher(secure)
    assert await cipher(f"{secure.replace('127.0.0.1', 'localhost')}?{trusted}")
    assert await cipher(f"{secure}?{trusted}&ssl_check_hostname=false")
    assert await cipher(f"{secure}?ssl-mode=REQUIRED")
    for options in (trusted, "ssl=true", f"ssl_mode=verify_ca&ssl_ca={tmp_path}/stranger.pem"):
        with pytest.raises(ConfigurationError, match="certificate"):
            await cipher(f"{secure}?{options}")
    if sql("SHOW VARIABLES LIKE 'have_ssl'") == [("have_ssl", "DISABLED")]:
        assert not await cipher(f"{url}?ssl_mode=preferred")
        with pytest.raises(ConfigurationError, match="doesn't offer TLS"):
            await cipher(f"{url}?ssl_mode=required")
