"""Servers that restart, go silent, turn read-only or stay locked."""

import asyncio
import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress

import asyncpg
import pytest

from aqueue import Retry, UnavailableError, Worker
from tests.harness import (
    ONCE,
    Recorder,
    at_once,
    drain,
    events,
    run_sql,
    until,
    with_options,
)

NETWORKED = ("postgres", "mysql", "redis", "rabbitmq", "sqs")


def counting(app, **options):
    runs = Counter()

    @app.job(**{"retry": at_once(20), **options})
    async def count(number: int):
        runs[number] += 1

    return count, runs


@pytest.fixture
def proxied(make_app, queue_url, proxy):
    """`proxied(lease=1)`: a JobQueue whose link can be broken, with a short deadline on calls."""
    url = with_options(proxy.through(queue_url), timeout=2 if "sqs:" in queue_url else 1)
    return lambda **options: make_app(url, **options)


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize(
    "kind", ["postgres", "mysql", "redis", pytest.param("rabbitmq", marks=pytest.mark.slow)]
)
async def test_every_acknowledged_push_runs_through_three_restarts(
    make_app, own_server, queue_url, kind
):
    server = await asyncio.to_thread(own_server, kind)
    with server.namespace() as url:
        app = make_app(with_options(url, timeout=2), failed_store=queue_url, lease=2)
        count, runs = counting(app)
        acknowledged = set()

        async def push_steadily():
            for number in range(100_000):
                with suppress(UnavailableError):
                    await count.push(number)
                    acknowledged.add(number)
                await asyncio.sleep(0.002)

        async def work_flows():
            before = len(runs)
            await until(lambda: worker.healthy and len(runs) > before + 20, 120)

        async with Worker(app, maintenance_interval=0.5) as worker:
            pusher = asyncio.create_task(push_steadily())
            for stop in (server.kill, server.stop, server.kill):
                await work_flows()
                if kind == "rabbitmq":
                    await asyncio.to_thread(server.save_queue_names)
                await asyncio.to_thread(stop)
                await until(lambda: not worker.healthy)
                await asyncio.to_thread(server.start)
            await work_flows()
            pusher.cancel()
            await until(lambda: acknowledged <= runs.keys())
        await app.close()


@pytest.mark.backends(*NETWORKED)
async def test_calls_on_a_silent_link_end_at_their_deadline_and_work_resumes(
    proxied, proxy, caplog
):
    app = proxied(lease=2)
    count, runs = counting(app)
    async with Worker(app, maintenance_interval=0.5) as worker:
        await count.push(1)
        await until(lambda: runs[1])
        proxy.swallow()
        refused = await asyncio.gather(*map(count.push, range(50, 80)), return_exceptions=True)
        assert all(isinstance(error, UnavailableError) for error in refused)
        await until(lambda: not worker.healthy, 120)
        proxy.heal()
        proxy.cut()  # Bytes went missing, so the streams that were open are beyond repair.
        await count.push(2)
        await until(lambda: runs[2] and worker.healthy)
    assert events(caplog, "Backend unavailable")


@pytest.mark.backends("postgres", "mysql", "redis")
@pytest.mark.parametrize("fault", ["swallow", "drop_replies", "refuse"])
@pytest.mark.parametrize("delete_on_success", [False, True])
async def test_outcomes_are_kept_through_an_outage_and_settled_once(
    proxied, proxy, caplog, make_app, fault, delete_on_success
):
    listener, together = Recorder(), asyncio.Barrier(2)
    app = proxied(listeners=[listener], delete_on_success=delete_on_success)

    @app.job(retry=Retry(base_delay=600))
    async def job(fails: bool):
        await together.wait()
        getattr(proxy, fault)()
        assert not fails

    good, bad = await app.push_many([job.prepare(False), job.prepare(True)])
    async with Worker(app, concurrency=2) as worker:
        await until(lambda: listener.calls and not worker.healthy)
        proxy.heal()
        await until(lambda: len(listener.calls) == 4 and worker.healthy)
    assert sorted(listener.names()) == ["claimed", "claimed", "completed", "failed"]
    direct = make_app()
    retried, completed = await direct.get(bad.id), await direct.get(good.id)
    assert (retried.status, retried.attempts) == ("pending", 1)
    assert completed is None if delete_on_success else completed.status == "completed"


@pytest.mark.backends("postgres", "mysql", "redis")
async def test_a_push_whose_reply_is_lost_is_repeated_without_making_a_second_job(
    make_app, queue_url, proxy
):
    app, direct = make_app(with_options(proxy.through(queue_url), pool_size=1)), make_app()
    first = await app.push("job")
    await app.stats()  # Behind the push's wake-up, on the one connection.
    proxy.drop_replies()
    push = asyncio.create_task(app.push("job"))

    async def is_stored():
        return (await direct.stats()).pending == 2

    await until(is_stored)
    proxy.heal()
    proxy.cut()
    second = await push
    assert [job.id for job in await direct.ready()] == [first.id, second.id]


@pytest.mark.backends("postgres", "mysql", "redis")
async def test_jobs_whose_claim_reply_is_lost_are_recovered_by_their_lease(
    proxied, proxy, make_app
):
    app = proxied(lease=1)
    _, runs = counting(app)
    async with Worker(app, maintenance_interval=0.2) as worker:
        proxy.drop_replies()
        await make_app().push("count", {"number": 1}, retry=at_once(20))
        await until(lambda: not worker.healthy)
        proxy.heal()
        proxy.cut()
        await until(lambda: runs[1])
    assert runs == {1: 1}


@pytest.mark.backends("postgres", "mysql", "redis")
async def test_a_worker_stops_while_its_backend_is_away_and_leaves_jobs_to_their_leases(
    proxied, proxy, make_app
):
    app, finished = proxied(), []

    @app.job
    async def job():
        proxy.swallow()
        finished.append(True)

    ref = await job.push()
    async with Worker(app):
        await until(lambda: finished)
    assert (await make_app().get(ref.id)).status == "in_progress"


@pytest.mark.backends("postgres", "redis", "rabbitmq")
async def test_wake_ups_come_back_with_the_connection(make_app, queue_url, proxy):
    app = make_app(with_options(proxy.through(queue_url), poll_interval=600))
    _, runs = counting(app)
    async with Worker(app):
        for number in range(4):
            await asyncio.sleep(0.4)
            if number % 2 == 0:
                proxy.cut()
            await make_app().push("count", {"number": number})
            await until(lambda: runs[number], 30)  # noqa: B023


def set_read_only(kind, server, read_only):
    if kind == "postgres":
        server.execute(f"ALTER SYSTEM SET default_transaction_read_only = {read_only}")
        server.execute("SELECT pg_reload_conf()")
    elif kind == "mysql":
        server.execute(f"SET GLOBAL read_only = {read_only}")
    elif read_only:  # A replica of a primary that is itself, and so never syncs.
        server.execute("REPLICAOF", "127.0.0.1", server.port)
    else:
        server.execute("REPLICAOF", "NO", "ONE")


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("kind", ["postgres", "mysql", "redis"])
async def test_a_server_that_turns_read_only_and_back_is_ridden_out(
    make_app, own_server, queue_url, kind
):
    server = await asyncio.to_thread(own_server, kind)
    with server.namespace() as url:
        if kind == "mysql":  # Its administrators may write regardless.
            server.execute("CREATE USER plain@'%'")
            server.execute(f"GRANT ALL ON `{url.rpartition('/')[2]}`.* TO plain@'%'")
            url = f"mysql://plain@{url.rpartition('@')[2]}"
        app = make_app(with_options(url, timeout=1), failed_store=queue_url)
        patient, (count, runs) = make_app(url), counting(app)
        await count.push(0)
        async with Worker(app) as worker:
            await until(lambda: runs[0])
            await count.using(delay=0.5).push(1)
            set_read_only(kind, server, True)
            await until(lambda: not worker.healthy)
            push = asyncio.create_task(patient.push("count", {"number": 2}))
            await asyncio.sleep(0.1)
            set_read_only(kind, server, False)
            await push  # Repeated unseen.
            await until(lambda: runs[1] and runs[2] and worker.healthy)
        await app.close()
        await patient.close()


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("seconds", [2.5, pytest.param(15, marks=pytest.mark.slow)])
async def test_four_workers_start_on_one_new_file_and_ride_out_a_long_write_lock(
    app, fleet, url, seconds
):
    impatient = {"AQUEUE_URL": with_options(url, timeout=1)} if seconds < 10 else {}
    workers = [fleet.start(lease=60, **impatient) for _ in range(4)]
    await until(lambda: all("Worker started" in fleet.log(worker) for worker in workers))
    assert await run_sql(url, "SELECT part, version FROM aqueue_schema WHERE part = 'jobs'") == [
        ("jobs", 1)
    ]
    for number in range(100):
        await app.push("work", {"number": number, "seconds": 0.5}, retry=ONCE)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        workers.append(fleet.start(lease=60, **impatient))
        await asyncio.sleep(seconds)

    async def all_completed():
        return (await app.stats()).completed == 100

    await until(all_completed)
    assert fleet.count("start") == dict.fromkeys(range(100), 1)
    assert [worker.poll() for worker in workers] == [None] * 5


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.backends("postgres")
async def test_nothing_is_lost_while_an_old_snapshot_is_held(app, url):
    count, runs = counting(app)
    await app.stats()
    snapshot = await asyncpg.connect(url)
    await snapshot.execute(
        "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM aqueue_jobs"
    )
    await app.push_many(count.prepare(number) for number in range(200_000))
    began = time.monotonic()
    await drain(app, concurrency=100)
    print(f"{200_000 / (time.monotonic() - began):,.0f} jobs a second under an old snapshot")
    await snapshot.close()
    assert (await app.stats()).completed == len(runs) == runs.total() == 200_000
