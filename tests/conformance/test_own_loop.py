import asyncio
from contextlib import asynccontextmanager
from uuid import UUID

import pytest

from aqueue import Listener
from aqueue.model.job import Outcome
from tests.conformance.test_maintenance import abandon
from tests.harness import ONCE, Recorder, at_once, events, until
from tests.servers import STATEFUL

stateful = pytest.mark.backends(*STATEFUL)


async def test_process_next_and_process_jobs_count_attempts(app):
    ran = []

    @app.job(queue="mail", retry=at_once(2))
    async def note(number: int):
        ran.append(number)
        if number == 0:
            raise ValueError

    await app.push_many(note.prepare(number) for number in range(4))
    assert await app.process_next("default") is False
    assert await app.process_next("mail") is True
    assert await app.process_jobs(2, "mail") == 2
    assert await app.process_jobs() == 2
    assert sorted(ran) == [0, 0, 1, 2, 3]


@stateful
async def test_only_process_jobs_runs_maintenance(make_app):
    app = make_app()
    await app.job(lambda: None, name="job", retry=at_once(2)).push()
    await abandon(make_app, 1)
    await app.push("job", expires_in=0)
    assert (await app.process_next(), await app.claim(), await app.failed.count()) == (
        False,
        None,
        0,
    )
    assert await app.process_jobs() == 1
    assert await app.failed.count() == 1


async def test_claim_complete_and_fail(make_app):
    listener = Recorder()
    app = make_app(listeners=[listener])

    @app.job(retry=at_once(2))
    async def job(key: UUID): ...

    ref = await job.push(UUID(int=1))
    first = await app.claim()
    assert (first.id, first.name, first.attempt, first.args) == (
        ref.id,
        "job",
        1,
        {"key": UUID(int=1)},
    )
    assert await app.renew(first) == first
    assert await app.fail(first, "went wrong") is True
    second = await app.claim()
    assert (await app.complete(first), await app.renew(first)) == (False, None)
    assert await app.fail(second, KeyError("again")) is True
    (record,) = await app.failed.list()

    other = await job.push(UUID(int=2))
    third = await app.claim()
    assert await app.complete(third) is True
    assert (await app.complete(third), await app.fail(third, "late")) == (False, False)
    assert listener.calls == [
        ("failed", ref.id, "Exception", False),
        ("failed", ref.id, "KeyError", True),
        ("failed_permanently", ref.id, record.id),
        ("completed", other.id),
    ]


@stateful
@pytest.mark.parametrize("delete_on_success", [False, True])
async def test_a_stale_token_changes_nothing(make_app, caplog, delete_on_success):
    app = make_app(delete_on_success=delete_on_success)
    refs = [await app.push("job", retry=at_once(3)) for _ in range(3)]
    stale = await abandon(make_app, 3)
    await app.maintain()
    fresh = [await app.claim() for _ in refs]

    assert await app.complete(stale[0]) is False
    assert await app.fail(stale[1], "late") is False
    assert await app.renew(stale[2]) is None
    jobs = [await app.get(ref.id) for ref in refs]
    assert [(job.status, job.attempts) for job in jobs] == [("in_progress", 2)] * 3
    assert events(caplog, "Job ownership lost before completion")[0].context == {"id": stale[0].id}
    assert events(caplog, "Job ownership lost before failure")[0].context == {"id": stale[1].id}
    assert [await app.complete(claim) for claim in fresh] == [True] * 3


@stateful
async def test_a_stale_token_changes_nothing_in_a_batch_of_unlike_outcomes(make_app):
    app = make_app()
    refs = [await app.push("job", retry=at_once(3)) for _ in range(2)]
    stale, _ = await abandon(make_app, 2)
    await app.maintain()
    fresh = {claim.id: claim for claim in [await app.claim() for _ in refs]}
    del fresh[stale.id]
    (owned,) = fresh.values()

    outcomes = [Outcome(claim._attempt.delivery, "completed") for claim in (stale, owned)]
    backend = app._loops.get().connection(None).backend
    assert await backend.settle(outcomes, keep_completed=True, repeated=False) == outcomes[:1]
    statuses = [(await app.get(claim.id)).status for claim in (stale, owned)]
    assert statuses == ["in_progress", "completed"]


@stateful
async def test_a_reclaimed_job_is_not_taken_back_or_recorded_again(make_app):
    app = make_app()
    await app.push("job", retry=ONCE)
    (stale,) = await abandon(make_app, 1)
    await app.maintain()
    assert await app.fail(stale, "late") is False
    assert await app.failed.count() == 1


@stateful
async def test_renewing_never_shortens_a_lease(make_app):
    app = make_app(lease=600)
    await app.push("job")
    claim = await app.claim()
    assert await make_app(lease=0.001).renew(claim)
    await asyncio.sleep(0.01)
    assert (await app.maintain()).requeued == 0


@pytest.mark.backends("sqlite")
async def test_a_listeners_error_reaches_the_caller_and_spares_the_job(make_app):
    class Faulty(Listener):
        async def on_claimed(self, job):
            raise LookupError("claimed")

        def on_completed(self, job):
            raise LookupError("completed")

    app = make_app(listeners=[Faulty()])
    job = app.job(lambda: None, name="job")
    await job.push(), await job.push()
    with pytest.raises(LookupError, match="claimed"):
        await app.process_next()
    with pytest.raises(LookupError, match="completed"):
        await app.complete(await app.claim())
    assert (await app.stats()).completed == 2


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("inline", [False, True])
async def test_one_call_never_closes_the_lifespan_under_another(make_app, queue_url, inline):
    @asynccontextmanager
    async def lifespan():
        state = {"open": True}
        yield state
        state["open"] = False

    app = make_app("inline://" if inline else queue_url, lifespan=lifespan)
    gates, states, calls = [asyncio.Event(), asyncio.Event()], [], []

    @app.job
    async def job(number: int):
        states.append(app.state)
        await gates[number].wait()

    for number in range(2):
        if not inline:
            await job.push(number)
        calls.append(asyncio.create_task(job.push(number) if inline else app.process_next()))
        await until(lambda: len(states) == len(calls))
    gates[0].set()
    await calls[0]
    still_open = [state["open"] for state in states]
    gates[1].set()
    await calls[1]
    assert still_open == [False, True]
