"""Workers on Redis servers that evict, fill up, fail over or form a cluster."""

import asyncio
import logging
import signal
import sys

import pytest

from aqueue import AqueueError, ConfigurationError, JobQueue, Limit, Retry, Worker, current_job

pytest.importorskip("redis")

DOOMED_WORKER = """
import asyncio, sys
from aqueue import JobQueue, Worker

app = JobQueue(sys.argv[1], failed_store=sys.argv[2], lease=1)

@app.job
async def note(number: int) -> None:
    print("running", flush=True)
    await asyncio.sleep(600)

asyncio.run(Worker(app, queues=["a", "b", "c"], concurrency=15).run())
"""


@pytest.fixture
def store(new_url):
    return new_url("sqlite")


def noting(app, **options):
    seen = []

    @app.job(**options)
    async def note(number: int) -> None:
        seen.append(number)

    return note, seen


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_worker_reports_eviction(own_server, store, caplog):
    async with JobQueue(
        own_server("redis", maxmemory_policy="allkeys-lru").url, failed_store=store
    ) as app:
        await Worker(app, until_empty=True).run()
    warnings = [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]
    assert any("allkeys-lru" in message for message in warnings)


async def test_a_wrong_password_stops_the_worker_at_start(own_server, store):
    url = own_server("redis", requirepass="right").url.replace("//", "//:wrong@")
    app = JobQueue(url, failed_store=store)
    with pytest.raises(ConfigurationError, match="password"):
        await Worker(app).run()
    await app.close()


async def test_a_full_server_drains_and_then_takes_pushes_again(own_server, store):
    async with JobQueue(own_server("redis", maxmemory="6mb").url, failed_store=store) as app:
        seen = []

        @app.job(limit=Limit(concurrent=5))
        async def carry(number: int, load: str) -> int:
            current_job().progress(1, 2)
            seen.append(number)
            return number

        stored = 0
        with pytest.raises(AqueueError, match="is full"):
            while stored < 1000:
                await carry.push(stored, "x" * 20_000)
                stored += 1
        assert (await app.stats()).pending == stored > 50
        async with Worker(app):
            await until(lambda: len(seen) == stored)
        assert sorted(seen) == list(range(stored))
        await carry.push(-1, "x" * 20_000)


async def test_a_cluster_recovers_several_queues_from_a_killed_worker(new_url, store):
    url = new_url("redis-cluster")
    async with JobQueue(url, failed_store=store) as app:
        note, seen = noting(app, retry=Retry(base_delay=0.01))
        await app.push_many(note.using(queue="abc"[n % 3]).prepare(n) for n in range(30))
        doomed = await asyncio.create_subprocess_exec(
            sys.executable, "-c", DOOMED_WORKER, url, store, stdout=asyncio.subprocess.PIPE
        )
        try:
            for _ in range(15):
                assert await doomed.stdout.readline() == b"running\n"
        finally:
            doomed.send_signal(signal.SIGKILL)
            await doomed.communicate()
        async with Worker(app, queues=["a", "b", "c"], maintenance_interval=0.1):
            await until(lambda: len(seen) == 30)
        assert sorted(seen) == list(range(30))
        attempts = [job.attempts for job in await app.history("completed")]
        assert sorted(attempts) == [1] * 15 + [2] * 15


@pytest.mark.parametrize("how", ["switch", "crash"])
async def test_work_and_wake_ups_follow_a_sentinel_failover(own_server, store, how):
    group = own_server("redis-sentinel")
    old, new = group.primary, group.replica
    async with JobQueue(f"{group.url}?poll_interval=600&timeout=30", failed_store=store) as app:
        note, seen = noting(app)
        waiting = await note.using(queue="later").push(0)
        async with Worker(app, queues=["default"]):
            await note.push(1)
            await until(lambda: seen == [1])
            await until(lambda: new.execute("ZCARD", "{aqueue}:completed:default"))

            if how == "crash":
                old.kill()
            else:
                await asyncio.to_thread(group.failover)
            await note.push(2)
            await until(lambda: seen == [1, 2])

            await until(lambda: new.execute("PUBSUB", "SHARDCHANNELS"))
            async with JobQueue(new.url) as elsewhere:
                await elsewhere.push("note", {"number": 3})
            await until(lambda: seen == [1, 2, 3])
        assert (await app.get(waiting.id)).status == "pending"
        assert (await app.stats()).completed == 3
