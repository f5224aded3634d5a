"""The application, as worker and pusher processes load it."""

import asyncio
import os
from contextlib import asynccontextmanager
from pathlib import Path

from tests.faults.chaos.bugs import BUGS
from tests.faults.chaos.jobs import Mix


@asynccontextmanager
async def reporting_tasks():
    """Keep the number of asyncio tasks in a file, since it can't be seen from outside."""

    async def report(path):
        while True:
            path.with_suffix(".draft").write_text(str(len(asyncio.all_tasks())))
            path.with_suffix(".draft").replace(path)
            await asyncio.sleep(0.37)  # Out of step with the pushes.

    reporter = asyncio.create_task(report(Path(os.environ["CHAOS_TASKS"])))
    try:
        yield
    finally:
        reporter.cancel()


if bug := os.environ["CHAOS_BUG"]:
    BUGS[bug]()

mix = Mix(
    stateful=bool(os.environ["CHAOS_STATEFUL"]),
    lifespan=reporting_tasks if "CHAOS_TASKS" in os.environ else None,
)
app = mix.app
