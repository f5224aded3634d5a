import asyncio
import math
from decimal import Decimal
from typing import Any

import pytest

from aqueue import FailedJobWriteError, Worker, current_job
from aqueue.failed.store import FailedStore
from aqueue.model.errors import TransientError
from aqueue.runtime import settler
from tests.harness import ONCE, drain, until, with_options
from tests.servers import SQL, STATEFUL


@pytest.mark.parametrize("moment", ["before", "after"])
async def test_a_kill_around_the_record_leaves_the_job_held(app, fleet, backend, moment):
    ref = await app.push("work", {"number": 1, "fails": True}, retry=ONCE)
    rigged = fleet.start(
        module="tests.faults.rigged_jobs", lease=1, TEST_RIG=f"die {moment} record"
    )
    assert await fleet.exit_code(rigged) == 9
    recorded = await app.failed.count()
    assert recorded == (moment == "after")
    if backend in STATEFUL:
        assert (await app.get(ref.id)).status == "in_progress"

    fleet.start("--maintenance-interval", 0.1)

    async def recorded_again():
        return await app.failed.count(job_id=ref.id) == recorded + 1

    await until(recorded_again)


@pytest.mark.parametrize("fault", ["swallow", "refuse"])
async def test_a_store_that_hangs_or_is_unreachable_stops_the_worker(
    make_app, new_url, proxy, monkeypatch, fault
):
    monkeypatch.setattr(settler, "RECORD_SECONDS", 1)
    app = make_app(failed_store=proxy.through(new_url("postgres")), lease=1)
    attempts = []

    @app.job(retry=ONCE)
    async def job(fails: bool):
        attempts.append((fails, current_job().attempt))
        assert not fails

    await app.push_many([job.prepare(True), job.prepare(False)])
    getattr(proxy, fault)()
    with pytest.raises(FailedJobWriteError):
        await Worker(app).run()

    proxy.heal()
    monkeypatch.undo()
    async with Worker(app):
        await until(app.failed.count)
    assert sorted(attempts) == [(False, 1), (True, 1), (True, 1)]


@pytest.mark.backends(*SQL)
async def test_a_lost_reply_to_the_write_makes_one_record(app, monkeypatch):
    tries = []
    add = FailedStore.add

    async def add_and_lose_the_reply(self, records):
        await add(self, records)
        tries.append([record.id for record in records])
        if len(tries) == 1:
            raise TransientError("the reply was lost")

    monkeypatch.setattr(FailedStore, "add", add_and_lose_the_reply)
    await app.push("unknown", retry=ONCE)
    await drain(app)
    assert tries == [[record.id for record in await app.failed.list()]] * 2


@pytest.mark.backends("postgres", "mysql")
async def test_a_failed_write_wins_over_riding_out_an_outage(make_app, url, proxy, monkeypatch):
    monkeypatch.setattr(settler, "RECORD_SECONDS", 0.5)
    monkeypatch.setattr("aqueue.runtime.crew.RECORD_SECONDS", 0.5)
    app = make_app(with_options(proxy.through(url), timeout=1))

    @app.job(retry=ONCE)
    async def job():
        proxy.refuse()
        await asyncio.sleep(0.05)
        raise ValueError

    ref = await job.push()
    with pytest.raises(FailedJobWriteError):
        await Worker(app).run()
    assert (await make_app().get(ref.id)).status == "in_progress"


AWKWARD = {
    "int keys": (dict[int, str], {1: "a"}),
    "nested tuples": (tuple[tuple[int, ...], ...], ((1, 2), ())),
    "decimal": (Decimal, Decimal("1.10")),
    "big int": (int, 2**70),
    "nan": (float, math.nan),
}


async def test_awkward_values_arrive_equal_or_are_refused_also_through_a_record(app):
    pushed, received = {}, {}

    def register(name, annotation):
        async def handler(value):
            received.setdefault(name, []).append(value)
            raise ValueError

        handler.__annotations__["value"] = annotation
        return app.job(handler, name=name, retry=ONCE)

    for kind, (annotation, value) in AWKWARD.items():
        for name, declared in ((kind, annotation), (f"{kind} as Any", Any)):
            try:
                await register(name, declared).push(value)
                pushed[name] = value
            except (TypeError, ValueError) as error:
                assert "value" in str(error)
    await drain(app)
    await app.failed.retry_all()
    await drain(app)
    assert pushed.keys() >= {"int keys", "nested tuples", "decimal", "big int", "big int as Any"}
    assert repr(sorted(received.items())) == repr(sorted((n, [v, v]) for n, v in pushed.items()))
