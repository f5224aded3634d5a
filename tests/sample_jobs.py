"""Jobs for real worker processes. Push them by name; they write what they do to a ledger file."""

import asyncio
import os
import time

from aqueue import JobQueue

app = JobQueue(lease=float(os.environ.get("TEST_LEASE", "60")))


def note(event, number):
    ledger = os.open(os.environ["TEST_LEDGER"], os.O_WRONLY | os.O_APPEND)
    os.write(ledger, f"{event} {number}\n".encode())  # One write, so a kill can't tear a line.
    os.close(ledger)


@app.job
async def work(number: int, seconds: float = 0, fails: bool = False) -> None:
    note("start", number)
    await asyncio.sleep(seconds)
    if fails:
        raise ValueError(f"job {number} is broken")
    note("done", number)


@app.job
def work_in_thread(number: int, seconds: float) -> None:
    note("start", number)
    time.sleep(seconds)
    note("done", number)


@app.job
async def block_loop(number: int, seconds: float) -> None:
    note("start", number)
    time.sleep(seconds)
    note("done", number)


@app.job
async def kill_process(number: int, seconds: float = 0) -> None:
    note("start", number)
    await asyncio.sleep(seconds)
    os._exit(9)
