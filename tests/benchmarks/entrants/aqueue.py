from aqueue import JobQueue, Worker
from tests.benchmarks.entrants.base import Entrant, let_rabbitmq_requeue
from tests.benchmarks.tally import TEXT, check


class Aqueue(Entrant):
    """Every default: durable pushes, leases, history kept."""

    def __init__(self, url, failed_store):
        self.url = url
        self.app = JobQueue(url, failed_store=failed_store)

        @self.app.job()
        async def noop(number: int, text: str) -> None:
            self.handle(number, text)

        self.job = noop
        self.push = self.push_beside_others = noop.push

    async def open(self):
        await self.app.stats()

    async def push_many(self, numbers):
        await self.app.push_many(self.job.prepare(number, TEXT) for number in numbers)

    async def work(self, concurrency):
        self.worker = Worker(self.app, concurrency=concurrency)
        await self.worker.run()

    async def settle(self, worker):
        self.worker.stop()
        await worker

    async def unsettled(self):
        stats = await self.app.stats()
        return stats.pending + (stats.in_progress or 0)

    async def check_settled(self, jobs):
        if self.url.startswith("amqp"):
            await self.app.close()
            await let_rabbitmq_requeue()
        await super().check_settled(jobs)
        check("records", await self.app.failed.count(), 0)
        if self.url.startswith(("sqlite", "postgres", "mysql")):
            check("completed jobs", (await self.app.stats()).completed, jobs)
