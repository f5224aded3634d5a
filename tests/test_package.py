"""The package as users get it: installed, imported, type-checked."""

import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_quickstart(output):
    assert "rate, on the second attempt: 1.08" in output
    assert "{'user_id': 42, 'token': '[redacted]'}" in output
    assert "retried: sent to user 42; 0 records left" in output
    assert "s3cr3t" not in output


def test_the_quickstart_can_be_run_twice(tmp_path):
    for _ in range(2):
        check_quickstart(run(sys.executable, ROOT / "examples/quickstart.py", cwd=tmp_path))


def test_importing_aqueue_loads_no_driver(tmp_path):
    loaded = run(sys.executable, "-c", "import aqueue, sys; print(*sys.modules)", cwd=tmp_path)
    heavy = {"asyncpg", "aiomysql", "pymysql", "redis", "aio_pika", "aiormq", "botocore", "sqlite3"}
    heavy |= {"click", "rich", "cronsim", "starlette", "prometheus_client", "opentelemetry"}
    assert "aqueue.worker" in loaded.split()
    assert heavy.isdisjoint(loaded.split())


TYPED = """
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import assert_type

from aqueue import JobQueue, Sensitive, Worker


@asynccontextmanager
async def lifespan() -> AsyncIterator[list[int]]:
    yield []


app = JobQueue(lifespan=lifespan)
plain = JobQueue("sqlite:///jobs.db")


@app.job(queue="mail")
async def send(user: int, token: Sensitive[str]) -> bytes:
    return b""


@plain.job
def count(text: str) -> int:
    return 0


async def main() -> None:
    assert_type(app.state, list[int])
    assert_type(await (await send.push(1, token="t")).result(), bytes)
    assert_type(await (await count.using(delay=1).push("t")).result(), int)
    assert_type(await send(1, "t"), bytes)
    assert_type(count("t"), int)
    await app.push_many(send.prepare(user, "t") for user in range(3))
    await app.push_many([send.prepare(1, "t"), count.prepare("t")])
    await Worker(plain).run()
    await send.push("1", "t")  # rejected
    await send.using(priority=1).push(1)  # rejected
    send.prepare(1, token=2)  # rejected
    send.using(priority="high")  # rejected
    send.using(delay=1)(1, "t")  # rejected
"""


def test_mypy_checks_pushes(tmp_path):
    (tmp_path / "program.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent"]
    output = subprocess.run(
        [*command, tmp_path / "program.py"], cwd=ROOT, capture_output=True, text=True
    ).stdout
    rejected = {int(line.split(":")[1]) for line in output.splitlines() if ": error:" in line}
    lines = enumerate(TYPED.splitlines(), start=1)
    assert rejected == {number for number, line in lines if line.endswith("# rejected")}, output


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_quickstart(tmp_path, source):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    python = tmp_path / "venv/bin/python"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        package = f"git+file://{ROOT}"
    run(python, "-m", "pip", "install", package, cwd=tmp_path)
    shutil.copy(ROOT / "examples/quickstart.py", tmp_path)
    check_quickstart(run(python, "quickstart.py", cwd=tmp_path))
