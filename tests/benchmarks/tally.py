"""What every benchmark handler does: note that its job ran."""

import asyncio
import itertools
import time

TEXT = "hello"


class CheckFailedError(Exception):
    """The figures would be worthless: jobs were lost, repeated or left unsettled."""


def check(what, found, expected):
    if found != expected:
        raise CheckFailedError(f"{what}: expected {expected}, found {found}")


class Tally:
    """Counts the runs of jobs numbered from zero. `ran` may be called from any thread."""

    def __init__(self, jobs, runs_each=1):
        self.runs = bytearray(jobs)
        self.first = None
        self._runs_each = runs_each
        self._remaining = itertools.count(jobs * runs_each - 1, -1)
        self._loop = asyncio.get_running_loop()
        self.finished = self._loop.create_future()

    def ran(self, number, text=TEXT):
        if self.first is None:
            self.first = time.monotonic()
        self.runs[number] += 1
        if next(self._remaining) == 0:
            self._loop.call_soon_threadsafe(self.finished.set_result, None)

    async def wait(self, worker):
        """Return after the last handler call, or raise what ended the worker's task before it."""
        await asyncio.wait([self.finished, worker], return_when=asyncio.FIRST_COMPLETED)
        if worker.done():
            worker.result()

    def check(self):
        what = f"jobs that ran {self._runs_each} time(s)"
        check(what, self.runs.count(self._runs_each), len(self.runs))
