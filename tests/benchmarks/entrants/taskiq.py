import asyncio

from redis.asyncio import Redis
from taskiq.receiver import Receiver
from taskiq.serializers import ORJSONSerializer

from tests.benchmarks.entrants.base import Entrant, let_rabbitmq_requeue


def for_url(url, failed_store):
    return (OnRabbitMQ if url.startswith("amqp") else OnRedisStreams)(url, failed_store)


class Taskiq(Entrant):
    """orjson, no result backend, no argument validation, acknowledged after the run."""

    async def open(self):
        self.broker = await self.start_broker(self.usual_concurrency, is_worker=False)

    async def start_broker(self, concurrency, is_worker):
        broker = self.new_broker(concurrency).with_serializer(ORJSONSerializer())
        broker.is_worker_process = is_worker

        @broker.task(task_name="noop")
        async def noop(number: int, text: str) -> None:
            self.handle(number, text)

        self.push = self.push_beside_others = noop.kiq
        await broker.startup()
        return broker

    async def work(self, concurrency):
        self.consumer = await self.start_broker(concurrency, is_worker=True)
        receiver = Receiver(
            self.consumer,
            max_async_tasks=concurrency,
            max_prefetch=concurrency,
            validate_params=False,
            run_startup=False,
        )
        self.finish = asyncio.Event()
        await receiver.listen(self.finish)


class OnRedisStreams(Taskiq):
    def new_broker(self, concurrency):
        from taskiq_redis import RedisStreamBroker

        return RedisStreamBroker(self.url, queue_name=self.prefix, xread_count=concurrency)

    async def unsettled(self):
        async with Redis(connection_pool=self.broker.connection_pool) as redis:
            (group,) = await redis.xinfo_groups(self.prefix)
        return group["lag"] + group["pending"]


class OnRabbitMQ(Taskiq):
    """A quorum queue, with confirmed persistent publishes."""

    def new_broker(self, concurrency):
        from taskiq_aio_pika import AioPikaBroker, Exchange, Queue

        return AioPikaBroker(
            self.url,
            qos=2 * concurrency,
            exchange=Exchange(name=self.prefix),
            task_queues=[Queue(name=self.prefix)],
            dead_letter_queue=Queue(name=f"{self.prefix}.dead"),
        )

    async def unsettled(self):
        async with self.broker.write_conn.channel() as channel:
            queue = await channel.declare_queue(self.prefix, passive=True)
            return queue.declaration_result.message_count

    async def settle(self, worker):
        # Acknowledgements get no reply, so follow them with a call that does.
        await self.consumer.read_channel.declare_queue(self.prefix, passive=True)

    async def check_settled(self, jobs):
        self.finish.set()
        await asyncio.sleep(0.05)
        await self.consumer.shutdown()
        await let_rabbitmq_requeue()
        await super().check_settled(jobs)
