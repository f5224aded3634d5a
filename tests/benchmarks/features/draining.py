"""Draining through each interface, and with inputs other than the headline's."""

import asyncio
import base64
import logging
import random

import aqueue
from tests.benchmarks.features.bench import rate
from tests.benchmarks.features.registry import STATEFUL, TIMED, Figure, feature
from tests.benchmarks.tally import TEXT, Tally, check


@feature()
async def embedded(bench):
    yield Figure("no-op jobs", await bench.fill_and_drain(bench.noop))


@feature(versus="embedded")
async def worker_command(bench):
    drained = await bench.drain_by_command(bench.jobs)
    yield Figure("default logging to a file", drained.rate, at_least=0.5)


@feature(versus="embedded")
async def def_handlers(bench):
    @bench.app.job()
    def threaded(number: int, text: str) -> None:
        bench.tally.ran(number)

    yield Figure("no-op jobs", await bench.fill_and_drain(threaded))


@feature(versus="embedded")
async def retries(bench):
    @bench.app.job(retry=aqueue.Retry(base_delay=0.001, jitter=0))
    async def flaky(number: int, text: str) -> None:
        bench.tally.ran(number)
        if aqueue.current_job().attempt == 1:
            raise ConnectionError("try again")

    yield Figure("each job fails once", await bench.fill_and_drain(flaky, runs_each=2))


@feature(versus="embedded")
async def giving_up(bench):
    yield Figure("errors logged to a file", await bench.add_records(bench.jobs), at_least=0.25)
    logging.disable()
    yield Figure("logging off", await bench.add_records(bench.jobs))


@feature(versus="embedded")
async def listeners(bench):
    calls = []

    class Counting(aqueue.Listener):
        def on_claimed(self, job):
            calls.append("claimed")

        async def on_completed(self, job):
            calls.append("completed")

    await bench.new_app(listeners=[Counting()])
    yield Figure("one def and one async call a job", await bench.fill_and_drain(bench.noop))
    check("listener calls", len(calls), 2 * bench.jobs)


@feature(versus="embedded")
async def process_jobs(bench):
    jobs = bench.scaled(2000)
    await bench.fill(bench.noop, jobs)
    bench.tally = Tally(jobs)

    async def own_loop():
        while await bench.app.process_jobs(limit=100):
            pass

    yield Figure("100 a call", await rate(jobs, own_loop()))
    bench.tally.check()
    await bench.check_left(0)


@feature(versus="embedded")
async def payloads(bench):
    for label, size, jobs in [("100 B", 100, bench.jobs), ("100 KB", 100_000, bench.scaled(2000))]:
        text = base64.b64encode(random.Random(1).randbytes(size))[:size].decode()
        yield Figure(f"{label}, push", await bench.fill(bench.noop, jobs, text), "pushes/s")
        yield Figure(f"{label}, drain", await bench.drain(jobs))


@feature(versus="embedded")
async def queues(bench):
    for count in (1, 50):
        names = [f"queue-{n}" for n in range(count)]
        jobs = [
            bench.app.job(name=f"{count}-{name}", queue=name)(_noop_for(bench)) for name in names
        ]
        await bench.app.push_many(jobs[n % count].prepare(n, TEXT) for n in range(bench.jobs))
        yield Figure(f"{count}, served fairly", await bench.drain(bench.jobs))
    await bench.app.push_many(jobs[n % count].prepare(n, TEXT) for n in range(bench.jobs))
    yield Figure(f"{count}, in strict order", await bench.drain(bench.jobs, queues=names))


def _noop_for(bench):
    async def noop(number: int, text: str) -> None:
        bench.tally.ran(number)

    return noop


@feature()
async def slow_handlers(bench):
    @bench.app.job()
    async def nap(number: int, text: str) -> None:
        await asyncio.sleep(0.01)
        bench.tally.ran(number)

    for concurrency in (100, 1000):
        drained = await bench.fill_and_drain(nap, concurrency=concurrency)
        yield Figure(f"10 ms at {concurrency} (ideal {concurrency * 100:,})", drained)


@feature([name for name in TIMED if name != "sqlite"], versus="embedded", network_delay=0.001)
async def network_delay(bench):
    yield Figure("1 ms, bulk push", await bench.fill(bench.noop, bench.jobs), "pushes/s")
    yield Figure("1 ms, drain", await bench.drain(bench.jobs))


@feature(versus="embedded")
async def ten_times_the_jobs(bench):
    yield Figure("drain", await bench.fill_and_drain(bench.noop, 10 * bench.jobs), at_least=0.8)


@feature(STATEFUL, versus="embedded")
async def future_jobs(bench):
    waiting = bench.scaled(500_000)
    await bench.fill(bench.noop.using(delay=86_400), waiting)
    drained = await bench.fill_and_drain(bench.noop, left=waiting)
    yield Figure(f"beside {waiting:,} due tomorrow", drained, at_least=0.8)


@feature()
async def two_workers(bench):
    # Five times the jobs, so that one worker can't finish while the other is starting.
    one = await bench.drain_by_command(5 * bench.jobs)
    two = await bench.drain_by_command(5 * bench.jobs, workers=2)
    yield Figure("one command", one.handling_rate)
    yield Figure("two commands", two.handling_rate, at_least=one.handling_rate)
