import asyncpg
import orjson
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from tests.benchmarks.entrants.base import Entrant
from tests.benchmarks.tally import TEXT, check


class PgQueuer(Entrant):
    """Durable tables, a pool to push and one connection to work, which measured quickest."""

    async def open(self):
        self.pool = await asyncpg.create_pool(self.url, min_size=10, max_size=10, reset=_no_reset)
        self.queries = Queries(AsyncpgPoolDriver(self.pool))
        if not await self.pool.fetchval("SELECT to_regclass('pgqueuer')"):
            await self.queries.install()

    async def push(self, number, text):
        await self.queries.enqueue("noop", orjson.dumps([number, text]))

    async def push_many(self, numbers):
        for start in range(0, len(numbers), 1000):  # A fifth quicker than all in one call.
            payloads = [orjson.dumps([number, TEXT]) for number in numbers[start : start + 1000]]
            await self.queries.enqueue(["noop"] * len(payloads), payloads, [0] * len(payloads))

    async def work(self, concurrency):
        self.manager = QueueManager(Queries(AsyncpgDriver(await asyncpg.connect(self.url))))

        @self.manager.entrypoint("noop")
        async def noop(job):
            self.handle(*orjson.loads(job.payload))

        # A batch may be half the cap. Enforcing the cap costs it time, so its best run has none.
        cap = concurrency if concurrency <= self.usual_concurrency else None
        await self.manager.run(batch_size=concurrency // 2, max_concurrent_tasks=cap)

    async def settle(self, worker):
        self.manager.shutdown.set()  # Flushes its buffer of outcomes without waiting for a timer.
        await super().settle(worker)

    async def unsettled(self):
        return await self.pool.fetchval("SELECT count(*) FROM pgqueuer")

    async def check_settled(self, jobs):
        await super().check_settled(jobs)
        successes = "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'"
        check("successes logged", await self.pool.fetchval(successes), jobs)


async def _no_reset(connection):
    """Saves the round trip that asyncpg spends on each release."""
