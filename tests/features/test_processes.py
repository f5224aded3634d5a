import asyncio
import functools
import logging
import os
import signal
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import psutil
import pytest

from aqueue import JobFailedError, JobQueue, Progress, Worker
from aqueue.runtime.processes import pool
from tests.features import jobs
from tests.harness import ONCE, at_once, drain, until
from tests.servers import STATEFUL

sqlite = pytest.mark.backends("sqlite")


def in_process(app, function, **options):
    return app.job(getattr(function, "__wrapped__", function), executor="process", **options)


async def ids_in(path):
    await until(path.exists)
    return [int(word) for word in path.read_text().split()]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def all_gone(ids):
    await until(lambda: all(map(is_gone, ids)), 10)


@pytest.fixture
def one_cpu(monkeypatch):
    monkeypatch.setattr(pool, "usable_cpus", lambda: 1)


async def test_children_are_reused_and_a_crash_fails_only_its_attempt(app, tmp_path, one_cpu):
    note, crash = in_process(app, jobs.note_process), in_process(app, jobs.misbehave, retry=ONCE)
    path = tmp_path / "ids"
    await crash.push("exit")
    await app.push_many(note.prepare(str(path)) for _ in range(5))
    await drain(app)
    ids = await ids_in(path)
    assert len(ids) == 5 and len(set(ids)) <= 2 and os.getpid() not in ids
    assert all(map(is_gone, ids))
    [record] = await app.failed.list()
    assert record.exception == "ProcessDiedError"
    assert record.message == "the job's process exited with code 3"


@pytest.mark.backends(*STATEFUL)
async def test_arguments_results_and_the_current_job_cross_over(app):
    doubled = await in_process(app, jobs.double).push(jobs.Invoice(Decimal("1.10"), (1, 2)))
    describe = in_process(app, jobs.describe_job, queue="mail", retry=at_once(4))
    described = await describe.using(metadata={"trace": "t"}).push()
    counted = await in_process(app, jobs.count_to, retry=at_once(2)).push(20_000)
    await drain(app)
    assert await doubled.result() == jobs.Invoice(Decimal("2.20"), (1, 2, 1, 2))
    assert await described.result() == [described.id, "describe_job", "mail", 1, 4, {"trace": "t"}]
    assert await counted.result() == 20_000
    assert (await app.get(counted.id)).progress == Progress(20_000, 20_000)


@sqlite
async def test_an_error_keeps_its_name_and_traceback_but_not_its_secret(app, caplog):
    await in_process(app, jobs.pay, retry=ONCE).push("tok_very_secret")
    with caplog.at_level(logging.ERROR):
        await drain(app)
    [record] = await app.failed.list()
    assert (record.exception, record.message) == ("PaymentError", "[redacted] was declined with 51")
    assert "raise PaymentError(token, code=51)" in caplog.text
    assert "very_secret" not in caplog.text


@sqlite
async def test_whatever_a_handler_does_ends_only_its_own_attempt(app):
    expected = {
        "kill": "ProcessDiedError: the job's process was killed by SIGKILL",
        "fork and exit": "ProcessDiedError: the job's process exited with code 4",
        "system exit": "SystemExit: 2",
        "cancelled": "CancelledError",
        "stop iteration": "StopIteration",
        "group": "ExceptionGroup: both (2 sub-exceptions): KeyError: 1; OSError: disk",
        "unicode": "UnicodeDecodeError: 'utf-8' codec can't decode byte 0xff in position 0: bad",
        "odd text": r"OSError: a\x00b\ud800",
    }
    misbehave = in_process(app, jobs.misbehave, retry=ONCE)
    refs = {how: await misbehave.push(how) for how in expected}
    await drain(app)
    assert {how: (await app.get(ref.id)).error for how, ref in refs.items()} == expected


@sqlite
async def test_a_handler_steers_its_job(app):
    misbehave = in_process(app, jobs.misbehave)
    refs = [await misbehave.push(how) for how in ("give up", "retry after", "snooze", "bad result")]
    await drain(app)
    records = [await app.get(ref.id) for ref in refs]
    assert [(each.status, each.attempts) for each in records] == [
        ("failed", 1),
        ("pending", 1),
        ("pending", 0),
        ("completed", 1),
    ]
    waits = [(each.run_at - datetime.now(UTC)).total_seconds() for each in records[1:3]]
    assert waits == pytest.approx([500, 900], abs=100)
    with pytest.raises(JobFailedError, match="result was not stored"):
        await refs[3].result()


@sqlite
@pytest.mark.parametrize("how", ["timeout", "cancel", "stop"])
async def test_a_handler_and_what_it_started_are_really_stopped(app, tmp_path, how):
    hog = in_process(app, jobs.hog, retry=ONCE, timeout=2 if how == "timeout" else None)
    ref = await hog.push(str(tmp_path / "ids"))

    async def has_progress():
        return (await app.get(ref.id)).progress == Progress(1, 2)

    async with Worker(app, grace=0):
        ids = await ids_in(tmp_path / "ids")
        await until(has_progress)
        if how == "cancel":
            await ref.cancel()
        if how != "stop":
            with pytest.raises(JobFailedError, match="timeout" if how == "timeout" else "cancel"):
                await ref.result(30)
            await all_gone(ids)
    await all_gone(ids)
    if how == "stop":
        record = await app.get(ref.id)
        assert (record.status, record.attempts) == ("pending", 0)


@sqlite
async def test_waiting_for_a_child_spends_no_timeout_but_heeds_the_deadline(app, tmp_path, one_cpu):
    note, path = in_process(app, jobs.note_process, retry=ONCE), tmp_path / "ids"
    await note.push(str(path), 2.5)
    patient = await note.using(timeout=2).push(str(path))
    late = await note.using(expires_in=2).push(str(path))
    await drain(app)
    assert (await app.get(patient.id)).status == "completed"
    assert (await app.get(late.id)).status == "expired"
    first, second = await ids_in(path)
    assert first == second


@sqlite
async def test_a_child_that_died_while_idle_fails_no_job(app, tmp_path):
    note, path = in_process(app, jobs.note_process, retry=ONCE), tmp_path / "ids"
    async with Worker(app):
        await (await note.push(str(path))).result(30)
        [child] = await ids_in(path)
        os.kill(child, signal.SIGKILL)
        await until(lambda: is_gone(child) and psutil.Process(child).num_threads() == 1)
        await (await note.push(str(path))).result(30)


@sqlite
async def test_children_die_with_a_killed_worker(app, fleet, tmp_path):
    await app.push("hog", {"pid_file": str(tmp_path / "ids")})
    worker = fleet.start(module="tests.features.jobs")
    ids = await ids_in(tmp_path / "ids")
    await until(lambda: psutil.Process(ids[0]).status() == psutil.STATUS_RUNNING)
    worker.kill()
    await all_gone(ids)


@sqlite
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_to_every_process_lets_the_drain_finish(app, fleet, tmp_path, number):
    pid_file, release = tmp_path / "ids", tmp_path / "release"
    ref = await app.push("wait_for_file", {"pid_file": str(pid_file), "release_file": str(release)})
    worker = fleet.start(module="tests.features.jobs")
    [child] = await ids_in(pid_file)
    assert os.getsid(child) != os.getsid(worker.pid)  # So a terminal doesn't signal it at all.
    os.kill(child, number)
    worker.send_signal(number)
    release.touch()
    assert await fleet.exit_code(worker) == 0
    assert await ref.result(0) == child


SCRIPT = """
import asyncio
from dataclasses import dataclass
from aqueue import JobQueue, Retry, Worker

app = JobQueue("sqlite:///jobs.db")

@dataclass
class Side:
    length: int

@app.job(executor="process", retry=Retry(max_attempts=1))
def square(side: Side) -> int:
    return side.length ** 2

async def main():
    ref = await square.push(Side(7))
    await Worker(app, until_empty=True).run()
    print(await ref.result())

if {guard}:
    asyncio.run(main())
"""


@pytest.mark.parametrize("command", [["script.py"], ["-m", "script"]])
def test_a_handler_may_live_in_the_script_that_is_run(tmp_path, command):
    def run(guard):
        (tmp_path / "script.py").write_text(SCRIPT.format(guard=guard))
        return subprocess.run(
            [sys.executable, "-B", *command], cwd=tmp_path, capture_output=True, text=True
        )

    assert run("__name__ == '__main__'").stdout == "49\n"
    unguarded = run("True")
    assert unguarded.stdout == ""
    assert 'put that part under `if __name__ == "__main__":`' in unguarded.stderr


SPAWNING_SCRIPT = """
import asyncio
from multiprocessing import get_context
from aqueue import JobQueue, Retry, Worker

app = JobQueue("sqlite:///jobs.db")

def square(number):
    return number ** 2

@app.job(executor="process", retry=Retry(max_attempts=1), timeout=20)
def fan_out() -> int:
    with get_context("spawn").Pool(1) as pool:
        return sum(pool.map(square, range(4)))

async def main():
    ref = await fan_out.push()
    await Worker(app, until_empty=True).run()
    print(await ref.result())

def work():
    asyncio.run(main())

if __name__ == "__main__":
    worker = get_context("spawn").Process(target=work)
    worker.{start}()
"""


@pytest.mark.parametrize("start", ["run", "start"], ids=["in the handler", "around the worker too"])
def test_a_script_may_use_multiprocessing(tmp_path, start):
    (tmp_path / "script.py").write_text(SPAWNING_SCRIPT.format(start=start))
    assert subprocess.check_output([sys.executable, "-B", "script.py"], cwd=tmp_path) == b"14\n"


def test_a_handler_that_cannot_run_in_a_process_is_refused():
    def local():
        pass

    @functools.wraps(jobs.double)
    def wrapped(invoice):
        pass

    refusals = {
        "async def": asyncio.sleep,
        "local function": local,
        "lambda": lambda: None,
        "partial": functools.partial(jobs.misbehave, how="exit"),
        "without its wrapper": wrapped,
    }
    for cause, function in refusals.items():
        with pytest.raises(TypeError, match=f"can't run in a process: .*{cause}"):
            JobQueue().job(function, name="job", executor="process")
    with pytest.raises(ValueError, match="executor must be 'thread' or 'process'"):
        JobQueue().job(local, executor="processes")


@sqlite
async def test_a_handler_whose_name_was_taken_over_runs_no_other_code(app, monkeypatch):
    ref = await in_process(app, jobs.describe_job, retry=ONCE).push()
    monkeypatch.setattr(jobs, "describe_job", jobs.pay)
    await drain(app)
    assert "is something else by now" in (await app.get(ref.id)).error
