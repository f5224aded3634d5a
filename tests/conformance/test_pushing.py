import asyncio
import os
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest

from aqueue import (
    JobQueue,
    PartialPushError,
    PayloadTooLargeError,
    UnsupportedError,
    Worker,
    current_job,
)
from tests.harness import drain, until
from tests.servers import STATEFUL


@dataclass
class Order:
    id: UUID
    lines: dict[int, tuple[Decimal, bytes]]
    placed: datetime


def collecting(app, **options):
    seen = []

    @app.job(**options)
    async def collect(value: int) -> None:
        seen.append(value)

    return collect, seen


async def test_the_handler_receives_what_was_pushed(app):
    received = []

    @app.job(queue="mail")
    async def ship(order: Order, note: str, big: int, tags: set[str] | None = None):
        job = current_job()
        received.append((order, note, big, tags, job.id, job.queue, job.attempt, job.metadata))

    order = Order(UUID(int=7), {1: (Decimal("1.10"), b"\0\xff")}, datetime(2027, 1, 2, tzinfo=UTC))
    note = "'; DROP TABLE x; -- \0 \uffff %s :id 🙂"
    ref = await ship.using(metadata={"trace": "é"}).push(order, note, big=2**70)
    await drain(app)
    assert received == [(order, note, 2**70, None, ref.id, "mail", 1, {"trace": "é"})]


async def test_a_job_can_be_pushed_by_name_without_its_code(make_app):
    app = make_app()
    _, seen = collecting(app, queue="mail")
    await make_app().push("collect", {"value": 1}, queue="mail")
    await app.push("collect", {"value": 2})
    await app.push("collect", '{"value": 3}')
    await drain(app)
    assert sorted(seen) == [1, 2, 3]


async def test_push_many_returns_a_ref_for_each_job_in_order(app, backend):
    ids = {}

    @app.job
    async def note(number: int):
        ids[number] = current_job().id

    count = 45 if backend == "sqs" else 2500
    refs = await app.push_many(note.prepare(number) for number in range(count))
    await drain(app)
    assert [ref.id for ref in refs] == [ids[number] for number in range(count)]


async def test_push_many_takes_an_async_source_and_mixed_options(app):
    collect, seen = collecting(app, queue="mail")

    async def source():
        for number in range(12):
            yield collect.using(queue=("default", "mail")[number % 2]).prepare(number)

    await app.push_many(source())
    await drain(app, queues=["mail"])
    assert sorted(seen) == list(range(1, 12, 2))
    assert await app.push_many([]) == []


@pytest.mark.backends(*STATEFUL)
async def test_push_many_says_which_jobs_were_stored_when_it_stops(app):
    collect, _ = collecting(app)
    with pytest.raises(PartialPushError) as caught:
        await app.push_many(collect.prepare(value) for value in [*range(2300), "no number"])
    assert "value" in str(caught.value.__cause__)
    assert {ref.id for ref in caught.value.stored} == {job.id for job in await app.ready(5000)}
    assert len(caught.value.stored) == 2000


async def test_concurrent_pushes_are_not_hurt_by_a_neighbour_that_is_cancelled(app):
    collect, seen = collecting(app)
    pushes = [asyncio.create_task(collect.push(number)) for number in range(30)]
    await asyncio.sleep(0)
    pushes[0].cancel()
    refs = await asyncio.gather(*pushes[1:])
    await drain(app)
    assert len({ref.id for ref in refs}) == 29
    assert sorted(set(seen) - {0}) == list(range(1, 30))


async def test_an_oversized_payload_is_refused_and_the_largest_kind_is_carried(app, backend):
    sizes = []

    @app.job
    async def carry(text: str):
        sizes.append(len(text))

    largest = 700_000 if backend == "sqs" else 4 * 2**20 - 100
    too_large = 2**20 if backend == "sqs" else 4 * 2**20
    results = await asyncio.gather(
        carry.push("x" * too_large), carry.push("x" * largest), return_exceptions=True
    )
    assert isinstance(results[0], PayloadTooLargeError)
    await drain(app)
    assert sizes == [largest]


async def test_a_delayed_job_never_runs_early(app):
    started = {}

    @app.job
    async def note(how: str):
        started[how] = (time.time(), current_job().scheduled_for.timestamp())

    due = time.time() + 1
    await note.using(delay=timedelta(seconds=1)).push("delay")
    await note.using(run_at=datetime.fromtimestamp(due, UTC)).push("run_at")
    await note.using(delay=timedelta(days=30)).push("next month")
    async with Worker(app):
        await until(lambda: len(started) >= 2)
    assert started.keys() == {"delay", "run_at"}
    assert all(ran >= scheduled - 0.002 >= due - 0.004 for ran, scheduled in started.values())


async def test_order_is_priority_then_due_time_then_push_order(app, backend):
    collect, seen = collecting(app)
    if backend not in STATEFUL:
        with pytest.raises(UnsupportedError, match="priority"):
            await collect.using(priority=5).push(0)
        return
    await collect.using(priority=-1).push(6)
    await app.push_many(collect.prepare(number) for number in (3, 4, 5))
    await collect.using(run_at=datetime.now(UTC) - timedelta(hours=1)).push(2)
    await collect.using(priority=5).push(1)
    await collect.using(priority=9, delay=0.05).push(0)
    await until(lambda: _ready(app, 7))
    assert [job.args["value"] for job in await app.ready()] == list(range(7))
    await drain(app, concurrency=1)
    assert seen == list(range(7))


async def _ready(app, count):
    return (await app.stats()).ready == count


async def test_one_queue_object_works_across_loops_threads_and_forks(
    make_app, queue_url, failed_url, capfd
):
    app = JobQueue(queue_url, failed_store=failed_url)
    collect, _ = collecting(app)

    def push_twice(first):
        asyncio.run(collect.push(first))
        asyncio.run(collect.push(first + 1))

    def fork_and_push():
        loop = asyncio.new_event_loop()
        loop.run_until_complete(collect.push(4))
        if (child := os.fork()) == 0:
            try:
                asyncio.run(collect.push(5))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        loop.run_until_complete(collect.push(6))
        loop.run_until_complete(app.close())
        loop.close()

    threads = [threading.Thread(target=push_twice, args=(first,)) for first in (0, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        await asyncio.to_thread(thread.join)
    await asyncio.to_thread(fork_and_push)

    worker_app = make_app()
    _, seen = collecting(worker_app)
    await drain(worker_app)
    assert sorted(seen) == list(range(7))
    assert capfd.readouterr().err == ""


@pytest.mark.backends("sqlite")
def test_loops_that_are_closed_by_hand_leave_no_threads(url):
    app, before = JobQueue(url), set(threading.enumerate())
    for _ in range(5):
        loop = asyncio.new_event_loop()
        loop.run_until_complete(app.push("job"))
        loop.close()
    asyncio.run(until(lambda: set(threading.enumerate()) <= before))
