import asyncio
import random
import signal
from collections import Counter
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import psutil
import pytest

from aqueue import JobQueue, Limit, UnavailableError, UnsupportedError, Worker
from aqueue.model.job import Delivery
from aqueue.runtime.limiter import Limiter
from tests.harness import ONCE, at_once, drain, until
from tests.servers import BROKERS, STATEFUL

pytestmark = pytest.mark.backends(*STATEFUL)


class Gauge:
    """Counts the handlers that are inside, by key, and keeps them there until it is opened."""

    def __init__(self, *, is_open=True):
        self.inside, self.peak, self.done = Counter(), Counter(), []
        self.open = asyncio.Event()
        if is_open:
            self.open.set()

    def job(self, app, limit, name="work", **options):
        @app.job(name=name, limit=limit, **options)
        async def work(number: int = 0, tenant: str = "a") -> None:
            self.inside.update([tenant, "all"])
            self.peak |= self.inside
            try:
                await asyncio.sleep(0.001)
                await self.open.wait()
                self.done.append(number)
            finally:
                self.inside.subtract([tenant, "all"])

        return work


async def until_stats(app, seconds=60, **figures):
    async def reached():
        stats = await app.stats()
        return all(getattr(stats, name) == figure for name, figure in figures.items())

    await until(reached, seconds)


async def test_eight_workers_never_run_two_at_once(app):
    gauge, priorities = Gauge(), random.Random(7)
    work = gauge.job(app, Limit(concurrent=1), retry=ONCE)
    await app.push_many(work.using(priority=priorities.randrange(5)).prepare(n) for n in range(500))
    async with AsyncExitStack() as stack:
        for _ in range(8):
            await stack.enter_async_context(Worker(app))
        await until(lambda: len(gauge.done) >= 500, 150)
    assert gauge.peak["all"] == 1
    assert sorted(gauge.done) == list(range(500))
    assert {job.attempts for job in await app.history("completed", 500)} == {1}


async def test_held_jobs_take_no_slot_and_no_attempt_and_return_in_claim_order(app):
    gauge = Gauge(is_open=False)
    work, plain = gauge.job(app, Limit(concurrent=1)), app.job(lambda: 1, name="plain")
    async with Worker(app, concurrency=2):
        await work.push(-1)
        await until(lambda: gauge.inside["all"])
        await app.push_many(work.using(priority=n % 2).prepare(n) for n in range(6))
        assert await (await plain.push()).result(30) == 1
        await until_stats(app, pending=6, ready=0, in_progress=1)
        assert await app.ready() == []
        assert {job.attempts for job in await app.history("pending")} == {0}
        gauge.open.set()
        await until_stats(app, completed=8)
    assert gauge.done == [-1, 1, 3, 5, 0, 2, 4]


async def test_several_limits_apply_together_and_a_key_has_its_own_budget(app):
    gauge = Gauge(is_open=False)
    work = gauge.job(app, [Limit(concurrent=5), Limit(concurrent=2, key="tenant")])
    await app.push_many(work.prepare(n, tenant) for tenant in "abcd" for n in range(10))
    await work.push()  # The default is tenant "a" too.
    async with Worker(app), Worker(app):
        await until_stats(app, in_progress=5, ready=0)
        gauge.open.set()
        await until_stats(app, completed=41)
    assert gauge.peak.pop("all") == 5
    assert max(gauge.peak.values()) == 2


async def test_jobs_share_a_named_budget_across_queues(app):
    gauge, shared = Gauge(is_open=False), Limit(concurrent=2, name="api")
    first = gauge.job(app, shared, "first", queue="high")
    second = gauge.job(app, shared, "second", queue="low")
    await app.push_many(job.prepare() for job in (first, second) for _ in range(10))
    async with Worker(app, queues="high"), Worker(app, queues="low"):
        await until_stats(app, in_progress=2, ready=0)
        gauge.open.set()
        await until_stats(app, completed=20)
    assert gauge.peak["all"] == 2


async def test_a_rate_holds_across_workers_and_restarts(app):
    gauge = Gauge()
    work = gauge.job(app, Limit(rate=3, per=3600, key="tenant"))
    await app.push_many(work.prepare(n, tenant) for n, tenant in enumerate("ab" * 10))
    await asyncio.gather(drain(app), drain(app))
    await drain(app)
    assert Counter(number % 2 for number in gauge.done) == {0: 3, 1: 3}
    assert (await app.stats()).pending == 14


async def test_a_rate_lets_jobs_through_as_its_window_moves(app):
    work = Gauge().job(app, Limit(rate=4, per=0.5))
    refs = await app.push_many(work.prepare() for _ in range(12))
    async with Worker(app):
        await until_stats(app, completed=12)
    records = [await app.get(ref.id) for ref in refs]
    span = max(each.finished_at for each in records) - records[0].created_at
    assert span.total_seconds() >= 1


@pytest.mark.parametrize("ending", ["error", "timeout", "cancel"])
async def test_a_place_is_freed_however_an_attempt_ends(app, ending):
    started = asyncio.Event()

    @app.job(limit=Limit(concurrent=1), retry=at_once(2))
    async def work(bad: bool) -> None:
        started.set()
        if bad and ending == "error":
            raise ValueError
        if bad:
            await asyncio.Event().wait()

    async with Worker(app):
        bad = await work.using(timeout=0.1 if ending == "timeout" else None).push(True)
        await started.wait()
        good = await work.push(False)
        if ending == "cancel":
            await bad.cancel()
        await good.result(30)


async def test_held_jobs_can_be_cancelled_cleared_and_expired(app):
    work = Gauge().job(app, Limit(rate=1, per=3600))
    await work.push()
    cancelled, _ = await work.push(), await work.push()
    overdue = await work.using(expires_in=1).push()
    await drain(app)
    assert await cancelled.cancel()

    async def has_expired():
        await app.maintain()
        return (await app.get(overdue.id)).status == "expired"

    await until(has_expired)
    assert await app.clear("default") == 1
    await until_stats(app, pending=0, completed=1, cancelled=1, expired=1)


@pytest.mark.parametrize("count", [1000, 3500])
@pytest.mark.parametrize("limit", [Limit(rate=9999, per=3600), None], ids=["raised", "removed"])
async def test_a_deploy_that_raises_or_removes_a_limit_frees_its_jobs(make_app, limit, count):
    old, new, gauge = make_app(), make_app(), Gauge()
    work = gauge.job(old, Limit(rate=1, per=3600))
    await old.push_many(work.prepare(n) for n in range(count + 1))
    await drain(old, concurrency=500)
    assert gauge.done == [0]
    gauge.job(new, limit)
    await drain(new, concurrency=500)
    assert sorted(gauge.done) == list(range(count + 1))


async def test_one_sweep_frees_all_that_a_removed_limit_held(make_app, monkeypatch):
    monkeypatch.setattr("aqueue.model.limits.FREE_AT_ONCE", 2)
    old, new = make_app(), make_app()
    work = Gauge().job(old, Limit(rate=1, per=3600))
    await old.push_many(work.prepare() for _ in range(10))
    await drain(old)
    await Limiter(new._loops.get().connection(None)).sweep(["default"], due_only=False)
    assert (await new.stats()).ready == 9


async def test_raising_a_concurrency_limit_frees_jobs_while_the_old_holder_runs(make_app):
    old, new, stuck, gauge = make_app(), make_app(), Gauge(is_open=False), Gauge()
    work = stuck.job(old, Limit(concurrent=1))
    await old.push_many(work.prepare(n) for n in range(101))
    async with Worker(old, grace=30) as worker:
        await until_stats(old, in_progress=1, ready=0)
        worker.stop()
        gauge.job(new, Limit(concurrent=11))
        async with Worker(new):
            await until(lambda: len(gauge.done) == 100)
        stuck.open.set()
    assert 1 < gauge.peak["all"] <= 10


@pytest.mark.parametrize("limit", [Limit(rate=9, per=3600), None], ids=["raised", "removed"])
async def test_a_loop_of_ones_own_keeps_to_a_limit_and_sees_it_change(make_app, limit, monkeypatch):
    monkeypatch.setattr("aqueue.model.limits.REVIEW_SECONDS", 0.05)
    old, new, gauge = make_app(), make_app(), Gauge()
    work = gauge.job(old, Limit(rate=1, per=3600))
    await old.push_many(work.prepare(n) for n in range(3))
    assert await old.process_jobs() == 1
    assert await old.claim() is None
    gauge.job(new, limit)
    await until(new.process_jobs, 10)
    assert gauge.done == [0, 1, 2]


async def test_another_applications_worker_leaves_held_jobs_alone(make_app):
    app, other = make_app(), make_app()
    work = Gauge().job(app, Limit(rate=1, per=3600), queue="mail")
    await app.push_many(work.prepare() for _ in range(3))
    await drain(app)
    await drain(other)
    assert (await app.stats()).ready == 0


@pytest.mark.parametrize("count", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
async def test_one_tenants_backlog_is_not_in_anothers_way(app, count, monkeypatch):
    work = Gauge().job(app, Limit(rate=1, per=3600, key="tenant"))
    await app.push_many(work.prepare(n, "big") for n in range(count + 1))
    await drain(app, concurrency=500)
    await until_stats(app, pending=count, ready=0)
    claimed, admit = [], Limiter.admit

    def counting(self, attempts):
        claimed.extend(attempt.delivery.id for attempt in attempts)
        return admit(self, attempts)

    monkeypatch.setattr(Limiter, "admit", counting)
    small = await work.using(priority=-1).push(0, "small")
    await drain(app)
    await small.result(0)
    assert claimed == [small.id]  # Not one held job was so much as looked at.


async def pause_outside_a_transaction(process, app):
    """Paused inside one it would keep its locks, which is another fault."""
    connection = app._loops.get().connection(None)
    backend = connection.backend
    gates = await backend.gates_to_review(due_only=False, after="", limit=9)
    [job] = await app.history("in_progress")
    delivery = Delivery(0, 0, None, job.id, job.name, job.queue, b"", b"", 1, 0, None)
    while True:
        process.send_signal(signal.SIGSTOP)
        await until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        with suppress(TimeoutError, UnavailableError):
            async with asyncio.timeout(2):
                await backend.revise_gates(gates, lambda now, gates: [])
                await backend.renew([delivery], 1)  # Under no token, so it only takes the lock.
                return
        process.send_signal(signal.SIGCONT)
        await asyncio.sleep(0.05)


@pytest.mark.parametrize("fault", ["killed", "paused"])
async def test_a_lost_holders_place_is_freed_exactly_once(app, fleet, tmp_path, fault):
    def start():
        return fleet.start("--maintenance-interval", 0.2, module="tests.features.jobs", lease=2)

    def push(number, **options):
        return app.push("alone", {"number": number, "until_file": str(release)}, **options)

    release = tmp_path / "release"
    await push(0, retry=ONCE)
    holder = start()
    await until(lambda: fleet.count("start"))
    for number in (1, 2, 3):
        await push(number)
    await until_stats(app, pending=3, ready=0, in_progress=1)
    if fault == "killed":
        holder.kill()
    else:
        await pause_outside_a_transaction(holder, app)
    start()
    await until(lambda: fleet.count("start")[1])
    if fault == "paused":
        holder.send_signal(signal.SIGCONT)
        await until(lambda: "ownership lost" in fleet.log(holder))
    await push(4)  # A second free place would go to this one, or to a held one.
    await until_stats(app, pending=3, ready=0, in_progress=1)
    assert set(fleet.count("start")) == {0, 1}
    release.touch()
    await until_stats(app, completed=4, failed=1)


@pytest.mark.backends("sqlite")
async def test_any_stored_value_can_be_a_key(app):
    @app.job(limit=Limit(rate=1, per=3600, key="where"))
    async def scan(where: Path = Path("/data")) -> None: ...

    await scan.push()
    await scan.push(Path("/data"))
    await scan.push(Path("/other") / ("x" * 5000))
    await drain(app)
    await until_stats(app, completed=2, pending=1)


@pytest.mark.backends(*BROKERS)
async def test_a_broker_refuses_limits(app):
    work = Gauge().job(app, Limit(concurrent=1))
    with pytest.raises(UnsupportedError, match="limits"):
        await work.push()
    with pytest.raises(UnsupportedError, match="limits"):
        await drain(app)


def test_a_bad_limit_is_refused_at_registration():
    app = JobQueue()
    with pytest.raises(ValueError, match=r"'tenant_id' is not a parameter .* number, tenant"):
        Gauge().job(app, Limit(concurrent=1, key="tenant_id"))
    with pytest.raises(TypeError, match="takes a Limit"):
        Gauge().job(app, 3)
    for options in ({}, {"rate": 1}, {"concurrent": 0}, {"rate": 1, "per": 0}):
        with pytest.raises(ValueError):
            Limit(**options)
    Gauge().job(app, Limit(concurrent=1, name="api"), "first")
    with pytest.raises(ValueError, match="shares its budget"):
        Gauge().job(app, Limit(concurrent=2, name="api"), "second")


async def test_a_paused_queues_held_jobs_dont_keep_a_shared_place_from_another_queue(app):
    limit = Limit(concurrent=1, name="shared")
    jobs = {
        queue: app.job(lambda: None, name=queue, queue=queue, limit=limit)
        for queue in ("low", "mail")
    }
    await app.push_many(jobs["low"].prepare() for _ in range(20))
    urgent = await jobs["mail"].push()
    holder = await app.claim("low")
    assert [await app.claim(queue) for queue in jobs] == [None, None]
    await app.pause("low")
    await app.complete(holder)
    assert (await app.claim("mail")).id == urgent.id
