"""What the brokers' tests share: adapters, and a second client that looks at the broker itself."""

import asyncio
import json
import time
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

import aio_pika
import botocore.session
import pytest

from aqueue.backends import create_backend
from aqueue.backends.base import ClaimRequest
from aqueue.model.ids import new_job_id, new_token
from aqueue.model.job import Job, Outcome, Plan
from aqueue.model.retry import Retry, pack_retry
from aqueue.support.calls import cancel_and_wait, persist
from aqueue.support.urls import parse_url
from tests.servers.base import with_options

RETRY = pack_retry(Retry(max_attempts=3))


def job(n=0, queue="default", args=None, **plan):
    return Job(new_job_id(), args or json.dumps({"n": n}).encode(), Plan("work", queue, **plan))


def numbers(deliveries):
    return [json.loads(delivery.args)["n"] for delivery in deliveries]


async def eventually(probe, timeout=30):
    """The first true value of `probe()`, which may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = probe()
        if value := await value if asyncio.iscoroutine(value) else value:
            return value
        assert time.monotonic() < deadline, "it never happened"
        await asyncio.sleep(0.02)


async def push(broker, *jobs):
    return await persist(lambda repeated: broker.push(jobs, repeated=repeated), 30, "the broker")


async def claim(broker, limit=10, queues=("default",), *, certain=True, lease=30, retry=RETRY):
    request = ClaimRequest(queues, limit, lease, new_token(), retry, certain)
    return (await broker.claim(request)).deliveries


async def claim_some(broker, count=1, **options):
    """Claim until there are `count` deliveries."""
    found = []

    async def more():
        found.extend(await claim(broker, count - len(found), **options))
        return len(found) == count

    await eventually(more)
    return found


async def settle(broker, deliveries, status="completed", *, repeated=False, **outcome):
    outcomes = [Outcome(delivery, status, **outcome) for delivery in deliveries]
    return await broker.settle(outcomes, keep_completed=True, repeated=repeated)


@asynccontextmanager
async def watching(broker, slots, queues=("default",), **options):
    """Prefetch as a worker does, and yield what its first claim got: that sets the lease."""
    first = await claim(broker, 1, queues, certain=False, **options)
    task = asyncio.create_task(broker.watch(queues, slots, lambda: None))
    try:
        yield first
    finally:
        await cancel_and_wait(task)
        await broker.unwatch()


def prefetched(broker, queue="default"):
    return len(broker._inbox.ready[queue])


class Rig:
    def __init__(self, url, stack):
        self.kind = parse_url(url).kind
        self.url = with_options(url, wait=1) if self.kind == "sqs" and "wait=" not in url else url
        self.prefix = parse_url(url).options["prefix"]
        self._stack = stack

    async def broker(self, *queues, url=None, create=True, **options):
        url = url or self.url
        made = create_backend(parse_url(with_options(url, **options)), create=create)
        self._stack.push_async_callback(made.close)
        await made.open()
        for queue in (queues or ["default"]) if create else ():
            # On RabbitMQ, migrating would take its time to declare every delay queue.
            await (made.migrate([queue]) if self.kind == "sqs" else made._find(queue))
        return made

    @asynccontextmanager
    async def amqp(self):
        async with await aio_pika.connect(self.url.partition("?")[0]) as connection:
            yield await connection.channel()

    def sqs(self):
        options = parse_url(self.url).options
        return closing(
            botocore.session.Session().create_client(
                "sqs", options["region"], endpoint_url=options["endpoint"]
            )
        )

    async def send_raw(self, *bodies, queue="default"):
        name = self.prefix + queue
        if self.kind == "sqs":
            with self.sqs() as sqs:
                address = sqs.get_queue_url(QueueName=name)["QueueUrl"]
                for body in bodies:
                    sqs.send_message(QueueUrl=address, MessageBody=body.decode())
            return
        async with self.amqp() as channel:
            for body in bodies:
                await channel.default_exchange.publish(aio_pika.Message(body), name)

    async def crash(self, broker, *held):
        """Make the broker take back all that `broker` holds, as if its process had died."""
        if self.kind == "sqs":
            messages = [*(delivery.receipt for delivery in held), *broker._inbox]
            await broker.close()
            with self.sqs() as sqs:
                for message in messages:
                    sqs.change_message_visibility(
                        QueueUrl=sqs.get_queue_url(QueueName=self.prefix + message.queue)[
                            "QueueUrl"
                        ],
                        ReceiptHandle=message.handle.handle,
                        VisibilityTimeout=0,
                    )
        else:
            with suppress(AttributeError):
                broker._consumer.current.abort()
            await broker.close()


@pytest.fixture
async def make_rig():
    async with AsyncExitStack() as stack:
        yield lambda url: Rig(url, stack)


@pytest.fixture
async def rig(url):
    async with AsyncExitStack() as stack:
        yield Rig(url, stack)
