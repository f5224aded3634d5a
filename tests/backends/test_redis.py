"""What is particular to how Redis stores jobs, tested on the adapter itself."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from aqueue.backends import create_backend
from aqueue.backends.base import ClaimRequest
from aqueue.model.errors import (
    ConfigurationError,
    SchemaError,
    UnavailableError,
    UndecodableJobError,
)
from aqueue.model.gates import GateChange
from aqueue.model.ids import new_job_id, new_token
from aqueue.model.job import FINISHED, STATUSES, Job, Outcome, Plan
from aqueue.support.urls import parse_url
from tests.servers.base import with_options

pytest.importorskip("redis")

PLAN = Plan("send", "default")


@pytest.fixture
async def connect():
    async def connect(url, **options):
        url = with_options(url, **options) if options else url
        store = create_backend(parse_url(url), create=True)
        stack.push_async_callback(store.close)
        await store.open()
        return store

    async with AsyncExitStack() as stack:
        yield connect


@pytest.fixture
def url(new_url):
    return new_url("redis")


@pytest.fixture
def raw(servers):
    with servers["redis"].client() as client:
        yield client


def key(store, name):
    return f"{{{store.url.options.get('prefix', 'aqueue')}}}:{name}"


def keys_in_use(raw, store):
    start = key(store, "")
    return {name.decode().removeprefix(start) for name in raw.scan_iter(f"{start}*", count=5000)}


async def push(store, count=1, plan=PLAN, args=b"{}"):
    jobs = [Job(new_job_id(), args, plan) for _ in range(count)]
    assert await store.push(jobs, repeated=False) == {}
    return jobs


async def claim(store, limit=100, queues=("default",), lease=60):
    return (await store.claim(ClaimRequest(queues, limit, lease, new_token(), "retry"))).deliveries


async def settle(store, deliveries, status="completed", repeated=False, keep=True, **fields):
    outcomes = [Outcome(delivery, status, **fields) for delivery in deliveries]
    return await store.settle(outcomes, keep_completed=keep, repeated=repeated)


async def stats(store, queue="default"):
    return (await store.counts([queue], only=True))[queue]


async def hold(store, gate, deliveries):
    await store.revise_gates([gate], lambda now, _: [GateChange(gate, {}, b"", now, deliveries)])


def ids(jobs):
    return [job.id for job in jobs]


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("redis://:hunter2@h/0?pool=3", "unknown option 'pool'"),
        ("redis://:hunter2@h/zero", "must be a number"),
        ("redis://:hunter2@h?prefix=a}b", "prefix is"),
        ("redis://:hunter2@h?history_count=-1", "positive number"),
        ("redis://:hunter2@h?ssl_ca_certs=ca.pem", "need rediss://"),
        ("redis://:hunter2@h?sentinel_password=hunter2", "unknown option"),
        ("rediss://:hunter2@h?ssl_cert_reqs=maybe", "one of required"),
        ("redis://:hunter2@a,b", "several hosts"),
        ("redis+ring://:hunter2@h", "cluster or sentinel"),
        ("redis+cluster://:hunter2@h/2", "only database 0"),
        ("redis+sentinel://:hunter2@h", "name the service"),
    ],
)
def test_a_bad_url_is_refused_without_connecting(url, reason):
    with pytest.raises(ConfigurationError, match=reason) as caught:
        create_backend(parse_url(url), create=True)
    assert "hunter2" not in str(caught.value)


async def test_valkey_scheme_reaches_the_same_jobs(connect, url):
    jobs = await push(await connect(url))
    assert ids(await claim(await connect(url.replace("redis", "valkey", 1)))) == ids(jobs)


async def test_a_newer_format_is_refused(connect, url, raw):
    raw.hset(key(await connect(url), "meta"), "format", 2)
    with pytest.raises(SchemaError, match="upgrade aqueue"):
        await connect(url)


@pytest.mark.parametrize("envelope", [b"\x02from the future", b"\x01\xff\xff", b""])
async def test_an_unreadable_job_survives_a_retry_unchanged(connect, url, raw, envelope):
    store = await connect(url)
    odd, _ = await push(store, 2)
    raw.hset(key(store, "data"), odd.id, envelope)

    first, second = await claim(store)
    assert isinstance(first.problem, UndecodableJobError)
    assert (first.name, first.args, second.problem) == ("send", envelope, None)
    assert await settle(store, [first], "pending", error="unreadable") == []
    assert raw.hget(key(store, "data"), odd.id) == envelope
    assert [delivery.attempt for delivery in await claim(store)] == [2]


async def test_small_and_large_jobs_keep_their_own_arguments(connect, url):
    store = await connect(url)
    plan = Plan("send", "default", options=b'{"priority":0}')
    sizes = [0, 100_000, 3400, 3600, 5, 4 * 2**20, 4 * 2**20, 100_000, 7]
    jobs = [Job(new_job_id(), random.Random(size).randbytes(size), plan) for size in sizes]
    await store.push(jobs, repeated=False)
    expected = [(job.id, job.args, plan.options) for job in jobs]
    assert [(one.id, one.args, one.options) for one in await claim(store)] == expected
    assert [(one.id, one.args, one.options) for one in await store.get(ids(jobs))] == expected


async def test_batches_larger_than_lua_can_unpack(connect, url):
    store = await connect(url)
    jobs = await push(store, 9000)
    claimed = await claim(store, 9000)
    assert ids(claimed) == ids(jobs)
    assert await store.renew(claimed, 60) == []
    assert await settle(store, claimed) == []
    assert (await stats(store)).completed == 9000


async def test_priority_holds_behind_thousands_of_due_and_overdue_jobs(connect, url):
    store = await connect(url)
    await push(store, 2500, Plan("late", "default", priority=9, expires_at=1.0))
    due = await store.now() + 0.3
    await push(store, 2500, Plan("low", "default", run_at=due))
    await push(store, 1, Plan("high", "default", priority=1, run_at=due + 0.001))
    while await store.now() < due + 0.001:
        await asyncio.sleep(0.02)
    assert [delivery.name for delivery in await claim(store, 2)] == ["high", "low"]


async def test_oldest_ready_age_looks_past_a_thousand_priorities(connect, url):
    store = await connect(url)
    plans = [Plan("send", "default", priority=rank) for rank in range(1200)]
    plans.append(Plan("send", "default", priority=-1, run_at=await store.now() - 500))
    await store.push([Job(new_job_id(), b"{}", plan) for plan in plans], repeated=False)
    assert (await stats(store)).oldest_ready_age >= 500


async def test_history_keeps_the_newest_across_queues_and_statuses(connect, url, raw):
    store = await connect(url, history_count=7)
    (waiting,) = await push(store, plan=Plan("send", "idle"))
    finished = []
    for turn, count in enumerate([2, 1, 1, 1, 1, 1, 1, 4]):
        queue, status = [("a", "completed"), ("b", "failed")][turn % 2]
        finished += await push(store, count, Plan("send", queue))
        await settle(store, await claim(store, queues=[queue]), status, error="e", result=b"1")
    assert ids(await store.get(ids([waiting, *finished]))) == ids([waiting, *finished[-7:]])
    assert raw.hlen(key(store, "data")) == 1 + 7 * 3


@pytest.mark.parametrize("heavy", ["args", "result"])
async def test_history_is_bounded_by_bytes(connect, url, heavy):
    store = await connect(url, history_bytes=350_000)
    load = b"x" * 100_000
    small = await push(store, 50)
    await settle(store, await claim(store))
    large = await push(store, 5, args=load if heavy == "args" else b"{}")
    await settle(store, await claim(store), result=load if heavy == "result" else None)
    assert ids(await store.get(ids(small + large))) == ids(large[-3:])


async def lose_reply(proxy, call, has_happened):
    proxy.drop_replies()
    task = asyncio.ensure_future(call)
    while not await has_happened():
        await asyncio.sleep(0.01)
    proxy.cut()
    with pytest.raises(UnavailableError):  # And so the driver didn't send it again by itself.
        await task
    proxy.heal()


async def test_repeats_after_lost_replies_change_nothing(connect, url, proxy):
    direct, store = await connect(url), await connect(proxy.through(url))
    await push(direct, plan=Plan("warm", "other"))  # A lost NOSCRIPT would stall the first try.
    await settle(direct, await claim(direct, queues=["other"]))
    jobs = [Job(new_job_id(), b"{}", Plan("send", "default", unique_slot="a" * 32))]
    jobs.append(Job(new_job_id(), b"{}", PLAN))

    await lose_reply(proxy, store.push(jobs, repeated=False), lambda: direct.get(ids(jobs)))
    claimed = await claim(direct)
    assert await store.push(jobs, repeated=True) == {}
    assert await claim(direct) == []

    handing_back = settle(store, claimed, "pending", refund=True)
    await lose_reply(proxy, handing_back, lambda: direct.ready("default", 1))
    again = await claim(direct)
    assert await settle(store, claimed, "pending", refund=True, repeated=True) == []
    assert [job.attempts for job in await direct.get(ids(jobs))] == [1, 1]

    assert await settle(store, again, keep=False) == []
    assert await settle(store, again, keep=False, repeated=True) == []
    assert len(await settle(store, again, keep=False)) == 2


async def test_a_lost_claim_is_not_sent_again(connect, url, proxy):
    direct, store = await connect(url), await connect(proxy.through(url))
    await claim(store)
    await push(direct, 2)
    await lose_reply(proxy, claim(store, 1), lambda: direct.history("in_progress", None, None, 1))
    assert (await stats(store)).pending == 1


async def test_a_cancelled_call_leaves_no_reply_for_the_next(connect, url, proxy):
    store = await connect(proxy.through(url), pool_size=1)
    proxy.delay(0.2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(store.now(), 0.05)
    proxy.heal()
    assert await store.paused() == []


async def test_watch_notices_a_link_that_went_silent(connect, url, proxy):
    store = await connect(proxy.through(url), timeout=1)
    woken = asyncio.Event()
    watching = asyncio.create_task(store.watch(["default"], 1, woken.set))
    await woken.wait()
    proxy.swallow()
    with pytest.raises(UnavailableError):
        await asyncio.wait_for(watching, 20)


async def test_gates_lose_no_update_between_processes(connect, url):
    def count(now, gates):
        return [GateChange("g", {}, gates["g"].state + b"x", now)]

    async def add(store):
        for _ in range(25):
            await store.revise_gates(["g"], count)

    stores = [await connect(url) for _ in range(4)]
    await asyncio.gather(*map(add, stores))
    seen = []
    await stores[0].revise_gates(["g"], lambda _, gates: seen.append(gates["g"].state) or [])
    assert seen == [b"x" * 100]


async def test_a_job_is_not_held_behind_a_holder_that_just_left(connect, url, raw):
    store = await connect(url)
    await push(store, 2)
    holder, newcomer = await claim(store)
    places = {holder.id: holder.token}
    await store.revise_gates(["g"], lambda now, _: [GateChange("g", places, b"", now)])

    def admit(now, gates):
        raw.hdel(key(store, "states"), holder.id)  # It completes between the read and the write.
        held = [newcomer] if gates["g"].holders else []
        return [GateChange("g", gates["g"].holders, b"", now, held)]

    await store.revise_gates(["g"], admit)
    assert await store.renew([newcomer], 60) == []


@pytest.mark.parametrize("seed", range(5))
async def test_indexes_agree_with_states_and_nothing_leaks(connect, url, raw, seed):
    store, dice = await connect(url, history_count=25), random.Random(seed)
    jobs, held = [], []
    for _ in range(300):
        some = dice.sample(held, min(len(held), 3))
        match dice.randrange(10):
            case 0 | 1 if len(jobs) < 400:
                plan = Plan(
                    "send",
                    dice.choice("ab"),
                    priority=dice.randrange(-1, 2),
                    delay=dice.choice([0, 0, 0.002, 900]),
                    expires_in=dice.choice([None, None, 0.003, 900]),
                    unique_slot=dice.choice([None, None, "1" * 32, "2" * 32]),
                    unique_waiting=dice.random() < 0.5,
                )
                jobs += [Job(new_job_id(), b"{}", plan) for _ in range(4)]
                await store.push(jobs[-4:], repeated=False)
            case 2:
                held = held[-6:] + await claim(store, 4, ["a", "b"], dice.choice([0.001, 60]))
            case 3:
                status = dice.choice(["pending", *FINISHED])
                fields = {"error": dice.choice([None, "e"]), "delay": dice.choice([0, 0.002])}
                result = b"1" if status == "completed" else None
                await settle(store, some, status, keep=dice.random() < 0.7, result=result, **fields)
            case 4:
                await hold(store, "g", some)
            case 5:
                await store.revise_gates(["g"], lambda t, _: [GateChange("g", {}, b"", t, free=2)])
            case 6:
                held += await store.take_overdue(2, 60, new_token())
                held += await store.take_abandoned(2, 60, new_token(), [])
            case 7 if jobs:
                await store.cancel(dice.choice(jobs).id)
            case 8 if jobs:
                await store.requeue(dice.sample(jobs, 3))
            case 9:
                await store.save_progress([(delivery, b"half") for delivery in some])

    stored = await store.get(ids(jobs))
    counts = await store.counts([], only=False)
    assert Counter((job.queue, job.status) for job in stored) == Counter(
        {(queue, each): getattr(counts[queue], each) for queue in counts for each in STATUSES}
    )
    assert 0 < sum(job.status in FINISHED for job in stored) <= 25

    for queue in "ab":
        await store.clear(queue, 1000)
    await settle(store, await take_all(raw, store), "failed")
    for status in FINISHED:
        await store.prune(await store.now() + 1, status, 1000)
    await store.revise_gates(["g"], lambda *_: [GateChange("g", {}, b"", None)])
    assert keys_in_use(raw, store) <= {"meta", "queues", "running", "leases", "oldest"}
    assert raw.zcount(key(store, "leases"), "-inf", "(inf") == 0
    assert raw.hmget(key(store, "meta"), "history_count", "history_bytes") == [b"0", b"0"]


async def take_all(raw, store):
    for job in await store.history("in_progress", None, None, 1000):
        raw.zadd(key(store, "leases"), {job.id: 0})
    return await store.take_abandoned(1000, 60, new_token(), [])
