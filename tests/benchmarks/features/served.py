"""The app that the timed commands load. On exit it writes what ran to the file named by TALLY."""

import atexit
import json
import os
import time
from pathlib import Path

from aqueue import JobQueue

app = JobQueue()
runs = bytearray(int(os.environ.get("JOBS", 0)))
times = {"first": None, "last": None}


@app.job()
async def noop(number: int, text: str) -> None:
    times["last"] = time.monotonic()
    times["first"] = times["first"] or times["last"]
    runs[number] += 1


@app.job()
async def hopeless(number: int, text: str) -> None:
    """Here so that its records can be retried."""


def burn(number: int, text: str) -> int:
    """For the process pool, which must be able to import it."""
    return sum(range(int(text))) + number


def write_tally(path):
    path.write_text(json.dumps(times | {"ended": time.monotonic()}))
    path.with_suffix(".runs").write_bytes(runs)


if "TALLY" in os.environ:
    atexit.register(write_tally, Path(os.environ["TALLY"]))
