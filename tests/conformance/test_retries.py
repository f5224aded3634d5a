import asyncio
import time

import pytest

from aqueue import GiveUp, Retry, RetryAfter, Snooze, Worker, current_job
from tests.harness import ONCE, at_once, drain, until
from tests.servers import STATEFUL


async def test_a_job_is_retried_until_it_succeeds(app):
    attempts = []

    @app.job(retry=at_once(5))
    async def flaky():
        job = current_job()
        attempts.append((job.attempt, job.max_attempts, job.scheduled_for))
        if job.attempt < 3:
            raise ValueError("not yet")

    await flaky.push()
    await drain(app)
    assert [each[:2] for each in attempts] == [(1, 5), (2, 5), (3, 5)]
    assert len({each[2] for each in attempts}) == 1
    assert await app.failed.count() == 0


async def test_the_delay_between_attempts_doubles(app):
    starts = []

    @app.job(retry=Retry(3, base_delay=0.2, jitter=0))
    async def broken():
        starts.append(time.time())
        raise ValueError

    await broken.push()
    async with Worker(app):
        await until(app.failed.count)
    assert len(starts) == 3
    assert starts[1] - starts[0] >= 0.199
    assert starts[2] - starts[1] >= 0.399


async def test_a_saved_policy_beats_the_workers(app):
    async def broken():
        raise ValueError

    await app.job(broken, name="own", retry=at_once(2)).push()
    await app.job(broken, name="pushed", retry=at_once(2)).using(retry=at_once(4)).push()
    await app.job(broken, name="none").push()
    await drain(app, retry=at_once(3))
    records = {each.name: (each.attempts, each.max_attempts) for each in await app.failed.list()}
    assert records == {"own": (2, 2), "pushed": (4, 4), "none": (3, None)}


async def test_a_handler_can_give_up_choose_its_delay_or_snooze(app):
    runs = {"give_up": [], "retry_after": [], "snooze": []}

    @app.job(retry=Retry(2, base_delay=3600))
    async def steer(how: str):
        runs[how].append(current_job().attempt)
        if how == "give_up":
            raise GiveUp("no such user")
        if how == "retry_after":
            raise RetryAfter(0)
        if len(runs[how]) < 4:
            raise Snooze(0)

    await app.push_many(steer.prepare(how) for how in runs)
    await drain(app)
    assert runs == {"give_up": [1], "retry_after": [1, 2], "snooze": [1, 1, 1, 1]}
    records = {each.exception: each.message for each in await app.failed.list()}
    assert records.keys() == {"GiveUp", "RetryAfter"}
    assert records["GiveUp"] == "no such user"


async def test_a_job_never_starts_past_its_deadline(app):
    started = []

    @app.job
    async def late():
        started.append(True)

    await late.using(expires_in=0).push()
    await drain(app)
    (record,) = await app.failed.list()
    assert not started
    assert (record.status, record.attempts) == ("expired", 0)
    assert record.message == "Job execution deadline passed"


async def test_a_retry_that_would_pass_the_deadline_expires_the_job(app):
    @app.job(retry=Retry(5, base_delay=600), expires_in=300)
    async def broken():
        raise ValueError("no")

    await broken.push()
    await drain(app)
    (record,) = await app.failed.list()
    assert (record.status, record.attempts, record.exception) == ("expired", 1, "ValueError")


@pytest.mark.backends(*STATEFUL)
async def test_a_deadline_does_not_interrupt_a_running_job(app):
    @app.job(expires_in=2)
    async def slow() -> str:
        await asyncio.sleep(2.1)
        await app.maintain()
        return "finished"

    async with Worker(app):
        assert await (await slow.push()).result(60) == "finished"


@pytest.mark.parametrize("change", ["unknown", "other arguments"])
async def test_an_updated_worker_can_take_the_retry_of_a_job_that_an_old_one_cannot_run(
    make_app, change
):
    old, new, seen = make_app(), make_app(), []
    if change == "other arguments":
        old.job(lambda user: None, name="greet")

    @new.job(retry=at_once(2))
    async def greet(name: str):
        seen.append(current_job().attempt)

    await greet.push("ada")
    assert await old.process_next()
    await drain(new)
    assert seen == [2]


async def test_an_unknown_job_is_recorded_with_every_argument_redacted(app):
    await app.push("os.system", {"command": "echo hello"}, retry=ONCE)
    await drain(app)
    (record,) = await app.failed.list()
    assert record.exception == "UnknownJobError"
    assert record.args == {"command": "echo hello"}
    assert record.redacted_args == {"command": "[redacted]"}
