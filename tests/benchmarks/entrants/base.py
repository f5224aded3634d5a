import asyncio
from urllib.parse import parse_qs

from tests.benchmarks.tally import TEXT, check


class Entrant:
    """A queue library with one job, whose handler calls `self.handle(number, text)`."""

    usual_concurrency = 100
    handle = None

    def __init__(self, url, failed_store):
        self.url, _, options = url.partition("?")
        self.prefix = parse_qs(options).get("prefix", [None])[0]

    async def open(self):
        """Connect, and create what is missing."""
        raise NotImplementedError

    async def push(self, number, text):
        raise NotImplementedError

    async def push_beside_others(self, number, text):
        await self.push(number, text)

    async def push_many(self, numbers):
        """For a library with no bulk call, the quickest way is many pushes at once."""
        await self.push_from_many_tasks(numbers)

    async def push_from_many_tasks(self, numbers):
        remaining = iter(numbers)

        async def keep_pushing():
            for number in remaining:
                await self.push_beside_others(number, TEXT)

        await asyncio.gather(*(keep_pushing() for _ in range(100)))

    async def work(self, concurrency):
        raise NotImplementedError

    async def unsettled(self):
        """How many jobs the server still holds as waiting or running."""
        raise NotImplementedError

    async def settle(self, worker):
        """Called after the last handler call: return as soon as every outcome is stored."""
        while await self.unsettled():
            await asyncio.sleep(0.001)

    async def check_waiting(self, jobs):
        check("jobs stored", await self.unsettled(), jobs)

    async def check_settled(self, jobs):
        check("jobs left", await self.unsettled(), 0)


async def let_rabbitmq_requeue():
    """Deliveries that a closed connection never acknowledged return to the count shortly after."""
    await asyncio.sleep(0.1)
