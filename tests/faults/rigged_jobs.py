"""The sample jobs, in a process that is rigged as `TEST_RIG` says."""

import os
import time

from aqueue.failed.store import FailedStore
from tests.sample_jobs import app, note

__all__ = ["app"]

rig = os.environ["TEST_RIG"]
add, real_time, real_time_ns = FailedStore.add, time.time, time.time_ns


async def add_and_die(self, records):
    if rig == "die after record":
        await add(self, records)
    note("died", 0)
    os._exit(9)


if rig.startswith("die"):
    FailedStore.add = add_and_die
else:
    skew = int(rig)
    time.time = lambda: real_time() + skew
    time.time_ns = lambda: real_time_ns() + skew * 10**9
