"""A worker inside somebody else's program."""

import asyncio
import signal
import sys

import pytest

from tests.harness import ONCE, ROOT, until

IN_UVICORN = """
from contextlib import asynccontextmanager
import uvicorn
from starlette.applications import Starlette
from aqueue import Worker
from tests.sample_jobs import app

@asynccontextmanager
async def lifespan(_):
    async with Worker(app, grace=1):
        yield

uvicorn.run(Starlette(lifespan=lifespan), host="127.0.0.1", port=0)
"""

RUN_UNTIL_INTERRUPTED = """
import asyncio
from aqueue import Worker
from tests.sample_jobs import app

asyncio.run(Worker(app).run())
"""

FORGOTTEN_IN_THE_BACKGROUND = """
import asyncio, signal
from aqueue import Worker
from tests.sample_jobs import app

async def main():
    leave = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, leave.set)
    worker = asyncio.create_task(Worker(app).run())
    await leave.wait()

asyncio.run(main())
"""


@pytest.mark.backends("sqlite", "postgres", "redis", "rabbitmq")
@pytest.mark.parametrize(
    ("host", "stop"),
    [
        pytest.param(IN_UVICORN, signal.SIGTERM, id="uvicorn"),
        pytest.param(RUN_UNTIL_INTERRUPTED, signal.SIGINT, id="ctrl-c"),
        pytest.param(FORGOTTEN_IN_THE_BACKGROUND, signal.SIGTERM, id="loop ends"),
    ],
)
async def test_a_host_that_shuts_down_flushes_outcomes_and_hands_jobs_back(app, fleet, host, stop):
    await app.push("work", {"number": 1}, retry=ONCE)
    slow = await app.push("work", {"number": 2, "seconds": 600}, retry=ONCE)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", host),
        cwd=ROOT,
        env=fleet.env,
        stdin=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        await until(lambda: len(fleet.count("start")) == 2 and fleet.count("done"))
        process.send_signal(stop)
        _, errors = await asyncio.wait_for(process.communicate(), 60)
    finally:
        if process.returncode is None:
            process.kill()
    if host is IN_UVICORN:
        assert b"Application shutdown complete" in errors
    assert b"never retrieved" not in errors
    assert b"was destroyed" not in errors
    claim = await app.claim()
    assert (claim.id, claim.attempt) == (slow.id, 1)
    assert (await app.claim(), await app.failed.count()) == (None, 0)
