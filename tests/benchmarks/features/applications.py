"""The features that applications opt into."""

import asyncio

import aqueue
from tests.benchmarks.features.bench import rate
from tests.benchmarks.features.registry import STATEFUL, Figure, feature
from tests.benchmarks.tally import TEXT, check


@feature(STATEFUL, versus="embedded")
async def limits(bench):
    kinds = {
        "100 at once": aqueue.Limit(concurrent=100),
        "2 at once for each of 200 keys": aqueue.Limit(concurrent=2, key="tenant"),
        "a rate that isn't reached": aqueue.Limit(rate=10_000_000, per=60),
    }
    for index, (label, limit) in enumerate(kinds.items()):

        @bench.app.job(name=f"limited-{index}", limit=limit)
        async def limited(number: int, tenant: int) -> None:
            bench.tally.ran(number)

        await bench.app.push_many(limited.prepare(n, n % 200) for n in range(bench.jobs))
        yield Figure(label, await bench.drain(bench.jobs), at_least=0.25)


@feature(STATEFUL, versus="embedded")
async def unique_keys(bench):
    for label in ("push", "push duplicates"):
        jobs = (bench.noop.using(unique_key=f"key-{n}").prepare(n, TEXT) for n in range(bench.jobs))
        yield Figure(label, await rate(bench.jobs, bench.app.push_many(jobs)), "pushes/s")
    yield Figure("drain", await bench.drain(bench.jobs), at_least=0.25)


@feature(STATEFUL, versus="embedded")
async def results(bench):
    @bench.app.job()
    async def double(number: int) -> int:
        bench.tally.ran(number)
        return 2 * number

    refs = await bench.app.push_many(double.prepare(n) for n in range(bench.jobs))
    yield Figure("drain", await bench.drain(bench.jobs), at_least=0.25)
    newest = list(refs)[-bench.scaled(1000) :]
    fetching = asyncio.gather(*(ref.result(timeout=30) for ref in newest))
    yield Figure("fetch, all at once", await rate(len(newest), fetching), "results/s")
    check("results", fetching.result(), [2 * n for n in range(bench.jobs)][-len(newest) :])


@feature(STATEFUL, versus="embedded")
async def progress(bench):
    @bench.app.job()
    async def reporting(number: int, text: str) -> None:
        for done in range(10):
            aqueue.current_job().progress(done, 10)
        bench.tally.ran(number)

    yield Figure("ten reports a job", await bench.fill_and_drain(reporting))


@feature(STATEFUL)
async def cancel(bench):
    jobs = bench.scaled(2000)
    refs = await bench.app.push_many(bench.noop.prepare(n, TEXT) for n in range(jobs))
    remaining = iter(refs)

    async def keep_cancelling():
        for ref in remaining:
            await ref.cancel()

    cancelling = asyncio.gather(*(keep_cancelling() for _ in range(10)))
    yield Figure("waiting jobs, from 10 tasks", await rate(jobs, cancelling))
    await bench.check_left(0)


@feature()
async def push_sync(bench):
    jobs = bench.scaled(2000)

    def push(numbers):
        for number in numbers:
            bench.noop.push_sync(number, TEXT)

    for threads in (1, 4):
        shares = (asyncio.to_thread(push, range(n, jobs, threads)) for n in range(threads))
        yield Figure(f"{threads} thread(s)", await rate(jobs, asyncio.gather(*shares)), "pushes/s")
        await bench.drain(jobs)


@feature(["postgres", "mysql", "sqlite"])
async def tx_pushes(bench):
    from sqlalchemy.ext.asyncio import create_async_engine

    driver = {"postgres": "asyncpg", "mysql": "aiomysql", "sqlite": "aiosqlite"}[bench.backend]
    engine = create_async_engine(bench.url.replace(":", f"+{driver}:", 1))
    singles = bench.scaled(2000)

    async def one_each():
        for number in range(singles):
            async with engine.begin() as tx:
                await bench.noop.using(tx=tx).push(number, TEXT)

    async def all_in_one():
        async with engine.begin() as tx:
            jobs = (bench.noop.prepare(n, TEXT) for n in range(bench.jobs))
            await bench.app.push_many(jobs, tx=tx)

    try:
        yield Figure("SQLAlchemy, one a transaction", await rate(singles, one_each()), "pushes/s")
        await bench.drain(singles)
        yield Figure("SQLAlchemy, push_many", await rate(bench.jobs, all_in_one()), "pushes/s")
        await bench.drain(bench.jobs)
    finally:
        await engine.dispose()


@feature(versus="embedded")
async def process_executor(bench):
    from tests.benchmarks.features.served import burn

    for label, loops, jobs in [("no-op", 0, 5000), ("summing 200,000 numbers", 200_000, 1000)]:
        jobs = bench.scaled(jobs)

        # The handler runs elsewhere, so completions are counted, and the pool's start is timed.
        class Counting(aqueue.Listener):
            def __init__(self):
                self.ids = set()

            def on_completed(self, job):
                self.ids.add(job.id)

        await bench.new_app(listeners=[counting := Counting()])
        await bench.fill(bench.app.job(executor="process")(burn), jobs, str(loops))
        worker = aqueue.Worker(bench.app, concurrency=100, max_jobs=jobs)
        yield Figure(f"{label}, start-up included", await rate(jobs, worker.run()))
        check("jobs completed", len(counting.ids), jobs)
        await bench.check_left(0)
