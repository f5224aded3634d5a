"""Jobs that other processes import: real workers, and the children that run process handlers."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from aqueue import GiveUp, JobQueue, Limit, RetryAfter, Sensitive, Snooze, current_job
from tests.sample_jobs import note

app = JobQueue(lease=float(os.environ.get("TEST_LEASE", "60")))


@app.job(limit=Limit(concurrent=1))
async def alone(number: int, until_file: str | None = None) -> None:
    note("start", number)
    while until_file and not Path(until_file).exists():
        await asyncio.sleep(0.02)
    note("done", number)


@app.job(executor="process")
def wait_for_file(pid_file: str, release_file: str) -> int:
    write_ids(pid_file, os.getpid())
    while not Path(release_file).exists():
        time.sleep(0.02)
    return os.getpid()


@app.job(executor="process")
def hog(pid_file: str) -> None:
    """Starts a program, then never lets go of the GIL."""
    program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    current_job().progress(1, 2)
    write_ids(pid_file, os.getpid(), program.pid)
    re.match(r"(a+)+b", "a" * 36)


@app.job(executor="process")
def push_another() -> None:
    asyncio.run(alone.using(delay=60).push(7))


def write_ids(path, *ids):
    Path(f"{path}.part").write_text(" ".join(map(str, ids)))
    Path(f"{path}.part").rename(path)


# Tests register the rest on apps of their own.


@dataclass
class Invoice:
    total: Decimal
    lines: tuple[int, ...]


class PaymentError(ValueError):
    def __init__(self, token, *, code):
        super().__init__(f"{token} was declined with {code}")


def double(invoice: Invoice) -> Invoice:
    return Invoice(invoice.total * 2, invoice.lines * 2)


def describe_job() -> list:
    job = current_job()
    return [job.id, job.name, job.queue, job.attempt, job.max_attempts, job.metadata]


def note_process(path: str, seconds: float = 0) -> None:
    time.sleep(seconds)
    with Path(path).open("a") as file:
        file.write(f"{os.getpid()}\n")


def pay(token: Sensitive[str]) -> None:
    raise PaymentError(token, code=51)


def misbehave(how: str) -> int:
    if how == "exit":
        os._exit(3)
    if how == "fork and exit":
        if os.fork() == 0:
            time.sleep(600)
        os._exit(4)
    if how == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "bad result":
        return object()
    raise {
        "give up": GiveUp("no such user"),
        "retry after": RetryAfter(500),
        "snooze": Snooze(900),
        "system exit": SystemExit(2),
        "cancelled": asyncio.CancelledError(),
        "stop iteration": StopIteration(),
        "group": ExceptionGroup("both", [KeyError(1), OSError("disk")]),
        "unicode": UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        "odd text": OSError("a\0b\ud800"),
    }[how]


def count_to(last: int) -> int:
    job = current_job()
    if job.attempt == 1:
        for number in range(last + 1):
            job.progress(number, last, checkpoint={"at": number})
        raise OSError("interrupted")
    return job.checkpoint["at"]
