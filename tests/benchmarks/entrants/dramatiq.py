import asyncio
from concurrent.futures import ThreadPoolExecutor

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from tests.benchmarks.entrants.base import Entrant, let_rabbitmq_requeue


class Dramatiq(Entrant):
    """Its classic queue, with confirmed publishes and a deep prefetch.

    Its async actors wait in the same threads as plain ones, only slower, so the actor is plain.
    """

    usual_concurrency = 8

    async def open(self):
        self.broker = RabbitmqBroker(url=f"{self.url}%2F", confirm_delivery=True)
        self.pushers = ThreadPoolExecutor(8)

        @dramatiq.actor(broker=self.broker, queue_name=self.prefix)
        def noop(number, text):
            self.handle(number, text)

        self.actor = noop
        self.broker.declare_queue(self.prefix, ensure=True)

    async def push(self, number, text):
        self.actor.send(number, text)

    async def push_beside_others(self, number, text):
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self.pushers, self.actor.send, number, text)

    async def work(self, concurrency):
        self.worker = dramatiq.Worker(self.broker, worker_threads=concurrency, worker_timeout=100)
        self.worker.queue_prefetch = 200
        self.worker.start()
        await asyncio.Future()

    async def settle(self, worker):
        self.worker.work_queue.join()

    async def unsettled(self):
        return sum(self.broker.get_queue_message_counts(self.prefix))

    async def check_settled(self, jobs):
        self.worker.stop()
        await let_rabbitmq_requeue()
        await super().check_settled(jobs)
