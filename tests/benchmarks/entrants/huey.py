import asyncio

from huey import SqliteHuey

from tests.benchmarks.entrants.base import Entrant
from tests.benchmarks.tally import TEXT


class Huey(Entrant):
    """WAL with synced commits, no results, and a poll every 10 ms.

    It deletes a job before running it, so there is no outcome to store.
    """

    usual_concurrency = 4

    async def open(self):
        path = self.url.removeprefix("sqlite:///")
        self.huey = SqliteHuey(filename=path, fsync=True, results=False)

        @self.huey.task(name="noop")
        def noop(number, text):
            self.handle(number, text)

        self.task = noop

    async def push(self, number, text):
        self.task(number, text)  # Blocks the loop, which is quicker than a thread.

    async def push_many(self, numbers):
        self.task.map((number, TEXT) for number in numbers)

    async def work(self, concurrency):
        self.huey.create_consumer(
            workers=concurrency, periodic=False, initial_delay=0.01, max_delay=0.01
        ).start()
        await asyncio.Future()

    async def unsettled(self):
        return self.huey.pending_count()
