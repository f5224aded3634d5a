import orjson
from redis.asyncio import Redis
from saq import Worker
from saq.queue.redis import RedisQueue

from tests.benchmarks.entrants.base import Entrant


class Saq(Entrant):
    """orjson, and no cap on concurrent calls below the benchmark's own."""

    async def open(self):
        # Each of its slots blocks on a connection of its own.
        redis = Redis.from_url(self.url, max_connections=1000, socket_timeout=None)
        self.queue = RedisQueue(
            redis, name=self.prefix, dump=orjson.dumps, load=orjson.loads, max_concurrent_ops=100
        )
        await self.queue.connect()

    async def push(self, number, text):
        await self.queue.enqueue("noop", number=number, text=text)

    async def work(self, concurrency):
        async def noop(context, *, number, text):
            self.handle(number, text)

        await Worker(self.queue, [("noop", noop)], concurrency=concurrency).start()

    async def unsettled(self):
        return await self.queue.count("incomplete")
