import asyncio
import contextvars
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from aqueue import ConfigurationError, JobQueue, Worker
from tests.harness import ROOT, drain, until, with_options

PRELUDE = """
import os, sys, threading
from aqueue import JobQueue
app = JobQueue(sys.argv[1])
note = app.job(lambda number: None, name="note")
"""


async def run_script(url, body):
    """It has to end by itself, with nothing to say."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + body, url]
    done = await asyncio.to_thread(
        subprocess.run, command, cwd=ROOT, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")


def noting(app):
    ran = []

    @app.job
    async def note(number: int) -> None:
        ran.append(number)

    return note, ran


async def test_threads_push_and_the_process_exits_quietly(app, queue_url):
    _, ran = noting(app)
    await run_script(
        queue_url,
        """
note.using(queue="mail").push_sync(0)
for number in range(1, 20):
    threading.Thread(target=note.push_sync, args=[number]).start()
""",
    )
    await drain(app, queues=["default", "mail"])
    assert sorted(ran) == list(range(20))


async def test_parent_and_child_both_push_after_a_fork(app, queue_url):
    _, ran = noting(app)
    await run_script(
        queue_url,
        """
note.push_sync(0)
if (child := os.fork()) == 0:
    note.push_sync(1)
    sys.exit()
note.push_sync(2)
assert os.waitpid(child, 0)[1] == 0
note.push_sync(3)
""",
    )
    await drain(app)
    assert sorted(ran) == [0, 1, 2, 3]


@pytest.mark.backends("postgres")
async def test_a_thread_can_connect_by_name_after_the_main_thread_ends(app, url):
    await run_script(
        url.replace("127.0.0.1", "localhost"),
        "threading.Thread(target=lambda: (threading.main_thread().join(), note.push_sync(1)))"
        ".start()",
    )
    assert (await app.stats()).pending == 1


@pytest.mark.backends("postgres")
async def test_wake_ups_are_sent_before_the_exit(make_app, url):
    app = make_app(with_options(url, poll_interval=3600))
    _, ran = noting(app)
    async with Worker(app, maintenance_interval=None):
        await run_script(
            url,
            """
import psycopg
connection = psycopg.connect(sys.argv[1])
note.using(tx=connection).push_sync(1)
threading.Event().wait(0.5)  # The looks for its commit are far apart by now.
connection.commit()
""",
        )
        await until(lambda: ran, 20)


@pytest.mark.backends("sqlite")
async def test_threads_share_commits(app, monkeypatch):
    from aqueue.backends.sql.sqlite import SqliteBackend

    note, _ = noting(app)
    push, batches = SqliteBackend.push, []

    async def counted(self, jobs, **options):
        batches.append(len(jobs))
        return await push(self, jobs, **options)

    monkeypatch.setattr(SqliteBackend, "push", counted)
    with ThreadPoolExecutor(20) as threads:
        refs = list(threads.map(note.push_sync, range(200)))
    assert len({ref.id for ref in refs}) == sum(batches) == 200
    assert max(batches) > 1


@pytest.mark.backends("sqlite")
async def test_a_def_handler_pushes_and_its_ref_works_on_any_loop(app):
    refs = []

    @app.job
    async def double(number: int) -> int:
        return number * 2

    @app.job
    def start() -> None:
        refs.extend(double.using(unique_key="k", delay=0.2).push_sync(21) for _ in range(2))

    await start.push()
    assert await app.process_next()
    async with Worker(app):
        assert await refs[0].result(timeout=30) == 42
    assert [(ref.id, ref.duplicate) for ref in refs] == [(refs[0].id, False), (refs[0].id, True)]


def test_errors_reach_the_caller():
    note, _ = noting(JobQueue())
    with pytest.raises(ConfigurationError, match=r"sqlite:///jobs\.db"):
        note.push_sync(1)
    with pytest.raises(TypeError, match="number"):
        note.push_sync("one")


def test_inline_runs_nested_jobs_in_the_callers_context():
    app, tenant, seen = JobQueue("inline://"), contextvars.ContextVar("tenant"), []

    @app.job
    async def count_down(number: int) -> None:
        seen.append((number, tenant.get()))
        in_thread.push_sync(number - 1)

    @app.job
    def in_thread(number: int) -> None:
        if number < 0:
            raise SystemExit("the end")
        count_down.push_sync(number)

    tenant.set("acme")
    for _ in range(2):
        with pytest.raises(SystemExit, match="the end"):
            count_down.push_sync(2)
    assert seen == [(2, "acme"), (1, "acme"), (0, "acme")] * 2


def test_the_example_welcomes_each_user_once():
    done = subprocess.run(
        [sys.executable, "examples/sync_caller.py"], cwd=ROOT, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    names = ["Ada", "Brian", "Chen", "Dara"]
    assert sorted(done.stdout.splitlines()) == [f"Welcome, {name}" for name in names]
