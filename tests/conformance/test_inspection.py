from dataclasses import asdict
from datetime import UTC, datetime, timedelta

import pytest

from aqueue import Sensitive, UnsupportedError
from tests.harness import ONCE, drain, events, until
from tests.servers import BROKERS, STATEFUL

pytestmark = pytest.mark.backends(*STATEFUL)

TOMORROW = datetime.now(UTC) + timedelta(days=1)


def register(app):
    @app.job(retry=ONCE)
    async def job(number: int = 0, fails: bool = False, token: Sensitive[str] = ""):
        if fails:
            raise ValueError(f"bad {token}")

    return job


async def test_stats_count_stored_statuses(app):
    job = register(app)
    assert set(asdict(await app.stats()).values()) == {0}
    await app.push_many([job.prepare(), job.prepare(), job.prepare(fails=True)])
    await job.using(expires_in=0).push()
    await drain(app)
    await (await job.push()).cancel()
    await job.push()
    await app.claim()
    await job.using(delay=600).push()
    await job.using(expires_in=0).push()
    await job.using(queue="mail", run_at=datetime.now(UTC) - timedelta(seconds=100)).push()

    stats = asdict(await app.stats())
    assert 100 <= stats.pop("oldest_ready_age") < 200
    assert stats == {
        "pending": 3,
        "in_progress": 1,
        "completed": 2,
        "failed": 1,
        "expired": 1,
        "cancelled": 1,
        "ready": 1,
    }
    mail, default = await app.stats("mail"), await app.stats("default")
    assert (mail.pending, mail.completed, default.ready, default.oldest_ready_age) == (1, 0, 0, 0)
    assert (await app.stats_by_queue()).keys() == {"default", "mail"}
    assert sum(each.counts["completed"] for each in await app.throughput()) == 2


async def test_ready_lists_in_claim_order_and_claims_nothing(app):
    job = register(app)
    await job.using(delay=600).push(9)
    await job.using(expires_in=0).push(9)
    await job.push(1)
    await job.using(queue="mail").push(2)
    await job.using(priority=1).push(0)
    assert [each.args["number"] for each in await app.ready()] == [0, 1, 2]
    assert [each.args["number"] for each in await app.ready(1)] == [0]
    assert [each.args["number"] for each in await app.ready(queue="mail")] == [2]
    assert (await app.stats()).in_progress == 0


async def test_history_is_newest_first_and_get_shows_a_job_whole(app):
    job, before = register(app), datetime.now(UTC) - timedelta(milliseconds=1)
    refs = []
    for number in range(3):
        options = {"queue": "mail" if number == 1 else "default", "expires_at": TOMORROW}
        refs.append(await job.using(**options).push(number, True, "hunter2-secret"))
        await app.process_next(options["queue"])

    assert [each.id for each in await app.history()] == [ref.id for ref in reversed(refs)]
    assert [each.id for each in await app.history("FAILED", 1)] == [refs[2].id]
    assert [each.id for each in await app.history(queue="mail")] == [refs[1].id]
    assert await app.history("completed") == await app.history(name="other") == []
    record = await app.get(refs[0].id.upper())
    assert (record.name, record.queue, record.status) == ("job", "default", "failed")
    assert (record.attempts, record.max_attempts) == (1, 1)
    assert record.error == "ValueError: bad [redacted]"
    assert record.args == {"number": 0, "fails": True, "token": "[redacted]"}
    assert before <= record.created_at <= record.run_at <= record.finished_at
    assert abs(record.expires_at - TOMORROW) < timedelta(milliseconds=1)
    assert record.finished_at.tzinfo is UTC
    assert await app.get("0" * 32) is await app.get("nonsense") is None


async def test_prune_deletes_only_the_chosen_history_from_before_then(app, caplog):
    caplog.set_level("INFO", "aqueue")
    job = register(app)
    await app.push_many(job.prepare(fails=number == 0) for number in range(2101))
    await drain(app)
    between = datetime.now(UTC) + timedelta(milliseconds=1)
    await until(lambda: datetime.now(UTC) > between + timedelta(milliseconds=1))
    await job.push()
    await app.process_next()
    await job.push()

    steps = []
    assert await app.prune(between, on_progress=steps.append) == 2100
    assert steps == [1000, 2000, 2100]
    assert events(caplog, "Pruned finished jobs")[0].context == {"count": 2100}
    assert await app.prune(TOMORROW, ["failed", "completed"]) == 2
    assert ((await app.stats()).pending, await app.failed.count()) == (1, 1)
    for statuses in ([], ["pending"], ["in_progress"]):
        with pytest.raises(ValueError, match="completed"):
            await app.prune(TOMORROW, statuses)


async def test_delete_on_success_keeps_no_completed_job(make_app):
    app = make_app(delete_on_success=True)
    job = register(app)
    good, bad = await app.push_many([job.prepare(), job.prepare(fails=True)])
    await drain(app)
    assert await app.get(good.id) is None
    assert ((await app.get(bad.id)).status, (await app.stats()).completed) == ("failed", 0)


async def test_clear_drops_waiting_jobs_and_records_nothing(app):
    job = register(app)
    await app.push_many(job.prepare() for _ in range(1201))
    await job.using(delay=600).push()
    await job.using(queue="mail").push()
    claim = await app.claim("default")
    assert await app.clear("default") == 1201
    assert ((await app.stats()).pending, await app.failed.count()) == (1, 0)
    assert await app.complete(claim)


@pytest.mark.backends(*BROKERS)
async def test_a_broker_says_what_it_knows_and_refuses_the_rest(app):
    job = register(app)
    await job.push(fails=True)
    await drain(app)
    ref = await job.push()

    async def counted():
        stats = await app.stats()
        return stats.ready == 1 and stats

    stats = await until(counted)
    assert (stats.failed, stats.expired, stats.completed, stats.cancelled) == (1, 0, None, None)
    for unsupported in (
        app.ready(),
        app.history(),
        app.get(ref.id),
        app.prune(TOMORROW),
        app.pause("default"),
        ref.cancel(),
        ref.result(),
        job.using(unique_key="key").push(),
        job.using(timeout=timedelta(hours=13)).push(),
    ):
        with pytest.raises(UnsupportedError):
            await unsupported


@pytest.mark.backends(*BROKERS)
async def test_on_a_broker_clear_drops_ready_jobs_only_and_says_so(app, caplog):
    job = register(app)
    await app.push_many(job.prepare() for _ in range(4))
    claim = await app.claim("default")
    assert await app.clear("default") == 3
    assert events(caplog, "Delayed jobs remain")
    later = await job.push()
    assert await app.complete(claim)
    assert (await app.claim("default")).id == later.id


@pytest.mark.backends(*STATEFUL)
async def test_a_connection_lists_no_empty_queue_of_another(make_app, new_url):
    app = make_app(connections={"ledger": new_url("sqlite")})
    app.job(lambda: None, name="post", queue="books", connection="ledger")
    await app.push("unknown", queue="mail")
    assert list(await app.stats_by_queue()) == list(await app.backlog()) == ["default", "mail"]
    assert list(await app.connection("ledger").stats_by_queue()) == ["books", "default"]
