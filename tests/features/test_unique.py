import asyncio
import os
import sys

import pytest

from aqueue import RetryRefusedError, UnsupportedError
from tests.harness import ONCE, ROOT, at_once, drain
from tests.servers import BROKERS, STATEFUL

pytestmark = pytest.mark.backends(*STATEFUL)

PUSHER = """
import asyncio, sys
from aqueue import JobQueue

async def main():
    async with JobQueue() as app:
        print("ready", flush=True)
        sys.stdin.readline()
        for ref in await asyncio.gather(*(app.push("sync", unique_key="k") for _ in range(25))):
            print(ref.id, ref.duplicate)

asyncio.run(main())
"""


@pytest.fixture
def sync(app):
    @app.job(unique_key="k", retry=ONCE)
    async def sync(fails: bool = False) -> None:
        if fails:
            raise ValueError

    return sync


async def test_a_hundred_pushes_from_four_processes_make_one_job(app, url):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    env = {**os.environ, "AQUEUE_URL": url}
    pushers = [
        await asyncio.create_subprocess_exec(
            sys.executable, "-c", PUSHER, cwd=ROOT, env=env, **pipes
        )
        for _ in range(4)
    ]
    for pusher in pushers:
        assert await pusher.stdout.readline() == b"ready\n"
    outputs = await asyncio.gather(*(pusher.communicate(b"\n") for pusher in pushers))
    answers = [line.split() for output, _ in outputs for line in output.decode().splitlines()]
    [job] = await app.ready()
    assert sorted(answers) == [[job.id, "False"]] + [[job.id, "True"]] * 99


async def test_a_key_is_held_while_its_job_waits_runs_and_waits_to_retry(app, sync):
    first = await sync.using(retry=at_once(2)).push()

    async def is_held():
        again = await sync.using(queue="mail").push(True)
        return again.duplicate and again.id == first.id

    assert not first.duplicate and await is_held()
    claim = await app.claim()
    assert await is_held()
    await app.fail(claim, "once")
    assert await is_held()
    assert (await app.get(first.id)).args == {}


@pytest.mark.parametrize(
    "ending", ["completed", "deleted", "failed", "expired", "cancelled", "cleared"]
)
async def test_a_key_is_free_however_its_job_ends(app, make_app, sync, ending):
    ref = await sync.using(expires_in=0 if ending == "expired" else None).push(ending == "failed")
    if ending == "cancelled":
        await ref.cancel()
    elif ending == "cleared":
        await app.clear("default")
    elif ending == "deleted":
        forgetful = make_app(delete_on_success=True)
        await forgetful.complete(await forgetful.claim())
    else:
        await drain(app)
    assert not (await sync.push()).duplicate


async def test_a_key_belongs_to_one_name_and_is_compared_exactly(app, sync):
    keys = ["k", "K", "k ", "", "é", "e", "'; --\0", "x" * 10_000]
    refs = await app.push_many(sync.using(unique_key=key).prepare() for key in keys * 2)
    assert [ref.duplicate for ref in refs] == [False] * len(keys) + [True] * len(keys)
    assert [ref.id for ref in refs[: len(keys)]] == [ref.id for ref in refs[len(keys) :]]
    assert not (await app.push("other", unique_key="k")).duplicate
    assert not (await sync.using(unique_key=None).push()).duplicate


async def test_unique_while_waiting_frees_the_key_at_the_first_claim(app, sync):
    debounced = sync.using(unique_while="waiting", retry=at_once(2))
    await debounced.push()
    assert (await debounced.push()).duplicate
    claim = await app.claim()
    second = await debounced.using(delay=3600).push()
    assert not second.duplicate
    await app.fail(claim, "once")
    await drain(app)
    assert (await debounced.push()).id == second.id  # The first one's end freed nothing.


async def test_a_record_whose_key_a_newer_job_took_is_kept(app, sync):
    await sync.push(True)
    await drain(app)
    [record], newer = await app.failed.list(), await sync.push()
    with pytest.raises(RetryRefusedError, match="unique key"):
        await app.failed.retry(record.id)
    assert await app.failed.count() == 1
    await newer.cancel()
    await app.failed.retry(record.id)
    assert (await sync.push()).id == record.job_id


@pytest.mark.backends(*BROKERS)
async def test_a_broker_refuses_unique_keys(app, sync):
    with pytest.raises(UnsupportedError, match="unique keys"):
        await sync.push()
    with pytest.raises(UnsupportedError, match="unique keys"):
        await app.push_many([sync.prepare()])
