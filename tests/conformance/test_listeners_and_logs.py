import asyncio
import logging
import time
from dataclasses import dataclass
from datetime import datetime

import pytest

from aqueue import AqueueError, Listener, Retry, Sensitive, Snooze, Worker, current_job
from tests.harness import ONCE, Recorder, at_once, drain, events, until
from tests.servers import STATEFUL

one_backend = pytest.mark.backends("sqlite")


async def test_each_claim_is_followed_by_its_outcome(make_app):
    listener, snoozed = Recorder(), []
    app = make_app(listeners=[listener])

    @app.job(retry=at_once(2))
    async def job(kind: str):
        if kind == "bad":
            raise ValueError
        if kind == "snoozes" and not snoozed:
            snoozed.append(True)
            raise Snooze(0)

    good, bad, snoozes = await app.push_many(map(job.prepare, ("good", "bad", "snoozes")))
    unknown = await app.push("unknown", retry=ONCE)
    await drain(app)

    def calls(ref):
        return sorted((call[0], *call[2:]) for call in listener.calls if call[1] == ref.id)

    records = {record.job_id: record.id for record in await app.failed.list()}
    assert calls(good) == [("claimed",), ("completed",)]
    assert calls(snoozes) == [("claimed",), ("claimed",), ("completed",), ("released",)]
    assert calls(bad) == [
        ("claimed",),
        ("claimed",),
        ("failed", "ValueError", False),
        ("failed", "ValueError", True),
        ("failed_permanently", records[bad.id]),
    ]
    assert calls(unknown) == [
        ("failed", "UnknownJobError", True),
        ("failed_permanently", records[unknown.id]),
    ]


@pytest.mark.backends(*STATEFUL)
async def test_listeners_are_called_after_the_outcome_is_stored(make_app):
    seen = {}

    class Looks(Listener):
        async def on_claimed(self, job):
            seen[job.name] = [(await app.get(job.id)).status]

        async def on_completed(self, job):
            seen[job.name].append((await app.get(job.id)).status)

        async def on_failed(self, job, error, permanent):
            seen[job.name].append(((await app.get(job.id)).status, permanent))

    app = make_app(listeners=[Looks()])
    await app.job(lambda: None, name="good").push()
    await app.job(lambda: 1 / 0, name="again").push()
    await app.job(lambda: 1 / 0, name="late", retry=Retry(base_delay=900), expires_in=600).push()
    await drain(app)
    assert seen == {
        "good": ["in_progress", "completed"],
        "again": ["in_progress", ("pending", False)],
        "late": ["in_progress", ("expired", True)],
    }


@one_backend
async def test_a_listeners_error_stops_the_worker_after_it_drains(make_app):
    class Faulty(Listener):
        def on_claimed(self, job):
            raise LookupError("listener broke")

    later = Recorder()
    app = make_app(listeners=[Faulty(), later])

    @app.job(retry=ONCE)
    async def slow():
        await asyncio.sleep(0.1)

    await app.push_many(slow.prepare() for _ in range(3))
    with pytest.raises(LookupError, match="listener broke"):
        await Worker(app, concurrency=2).run()
    stats = await app.stats()
    assert (stats.completed, stats.pending) == (2, 1)
    assert later.names() == ["claimed", "claimed", "completed", "completed"]


async def test_every_event_has_its_level_text_and_context(app, caplog):
    caplog.set_level(logging.INFO, "aqueue")

    @app.job(retry=at_once(2))
    async def job(token: Sensitive[str], fails: bool):
        if fails:
            raise ValueError("no good")

    good = await job.push("secret-token", False)
    (bad,) = await app.push_many([job.prepare("secret-token", True)])
    late = await job.using(retry=Retry(base_delay=900), expires_in=600).push("secret-token", True)
    await drain(app, concurrency=7)
    records = {record.job_id: record.id for record in await app.failed.list()}
    await app.failed.retry(records[bad.id])

    error, args = "ValueError: no good", {"token": "[redacted]", "fails": True}
    (retried,) = events(caplog, "Job failed, will retry")
    next_run = retried.context["next_run"]
    assert isinstance(next_run, datetime)

    def gave_up(ref, attempt):
        final = {"next_run": None, "error": error, "failed_job_id": records[ref.id], "args": args}
        return {"id": ref.id, "attempt": attempt, **final}

    logged = [(r.levelname, r.event, r.context) for r in caplog.records if r.name == "aqueue"]
    for expected in (
        ("INFO", "Job queued", {"id": good.id, "name": "job", "queue": "default"}),
        ("INFO", "Jobs queued", {"count": 1, "queue": "default"}),
        ("INFO", "Worker started", {"queues": ["default"], "concurrency": 7}),
        ("INFO", "Running job", {"id": good.id, "name": "job"}),
        ("INFO", "Job completed", {"id": good.id}),
        (
            "WARNING",
            "Job failed, will retry",
            {"id": bad.id, "attempt": 1, "next_run": next_run, "error": error},
        ),
        ("ERROR", "Job permanently failed", gave_up(bad, 2)),
        ("ERROR", "Job expired after failure", gave_up(late, 1)),
        ("INFO", "Worker stopped", {"reason": "until_empty", "processed": 4}),
        ("INFO", "Job re-queued", {"id": bad.id}),
    ):
        assert logged.count(expected) == 1, expected
    assert events(caplog, "Job completed")[0].getMessage() == f"Job completed id={good.id}"
    assert events(caplog, "Job permanently failed")[0].exc_info[0] is ValueError


@dataclass
class Login:
    user: str
    password: Sensitive[str]


@one_backend
async def test_a_secret_reaches_no_log_listing_or_repr(app, caplog):
    caplog.set_level(logging.INFO, "aqueue")
    secret, shown = "correct" + "-horse", []

    @app.job(retry=at_once(2), timeout=0.2)
    async def sign_in(logins: list[Login], hangs: bool):
        shown.append(repr(current_job()))
        try:
            try:
                raise KeyError(logins[0].password)
            except KeyError as cause:
                error = ExceptionGroup("refused", [ValueError(repr(logins))])
                error.add_note(f"tried {logins[0].password}")
                raise error from cause
        finally:
            await asyncio.sleep(60 * hangs)

    prepared = [sign_in.prepare([Login("ada", secret)], hangs) for hangs in (False, True)]
    shown += [prepared, await app.push_many(prepared), await app.ready()]
    await drain(app)
    shown += [await app.failed.list(), await app.history(), [r.__dict__ for r in caplog.records]]
    everything = repr(shown) + caplog.text
    assert "ada" in everything
    assert "Traceback" in everything
    assert secret not in everything
    assert await app.failed.count(message_contains=secret) == 0


@one_backend
async def test_job_text_cannot_forge_a_log_line(app, caplog):
    @app.job(retry=ONCE)
    async def job(text: str):
        raise ValueError(text)

    await job.push("x\nERROR forged\x1b[2J %s")
    await drain(app)
    assert events(caplog, "Job permanently failed")[0].getMessage().isprintable()


@one_backend
async def test_a_blocked_loop_is_logged_and_its_job_still_completes(make_app, caplog):
    app = make_app(lease=0.3)

    @app.job(retry=ONCE)
    async def blocks():
        time.sleep(1)
        await asyncio.sleep(0.2)

    ref = await blocks.push()
    async with Worker(app, maintenance_interval=0.01):
        await ref.result(60)
        await until(lambda: events(caplog, "Event loop blocked"))


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("hook", ["on_claimed", "on_failed"])
async def test_a_listeners_error_that_repeats_a_secret_is_logged_masked(make_app, caplog, hook):
    secret = "open" + "sesame"

    def complain(*_):
        raise LookupError(f"could not report {secret}")

    app = make_app(listeners=[type("Faulty", (Listener,), {hook: complain})()])

    @app.job(retry=ONCE)
    async def login(password: Sensitive[str]):
        raise ValueError(password)

    await login.push(secret)
    with pytest.raises(LookupError, match=secret):
        await drain(app)
    assert "could not report [redacted]" in events(caplog, "Worker failed")[0].message
    assert secret not in caplog.text


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("hook", ["on_claimed", "on_completed"])
async def test_a_listener_that_raises_a_cancellation_is_reported_and_fails_no_job(make_app, hook):
    async def await_cancelled(*_):
        raise asyncio.CancelledError

    app = make_app(listeners=[type("Faulty", (Listener,), {hook: await_cancelled})()])
    await app.job(lambda: None, name="job", retry=ONCE).push()
    with pytest.raises(AqueueError, match=f"{hook} raised CancelledError"):
        await drain(app)
    assert (await app.stats()).completed == 1
