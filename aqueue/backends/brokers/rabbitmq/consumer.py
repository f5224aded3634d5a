"""Receiving and acknowledging. A delivery is held for as long as this link stays open."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from aiormq.abc import DeliveredMessage
from pamqp.commands import Basic

from aqueue.backends.brokers.rabbitmq import frames
from aqueue.backends.brokers.rabbitmq.link import Link, Streams
from aqueue.support.urls import Url

#: From this many messages on, a short-lived consumer is quicker than a round trip for each.
_MANY = 20


class Tag(NamedTuple):
    link: "Consumer"
    number: int


#: Takes a message's body, how often it was delivered before, and its handle.
Receive = Callable[[bytes, int, Tag], object]


class Consumer(Link):
    def __init__(self, url: Url, streams: Streams) -> None:
        super().__init__(url, streams)
        #: The queues that may hold more than their consumer's window has let through.
        self.behind: set[str] = set()
        self._window = 0
        self._consumers: dict[str, str] = {}
        #: The queue of each unacknowledged delivery, in the order of their tags.
        self._unacked: dict[int, str] = {}
        self._held: Counter[str] = Counter()
        self._last_tag = 0

    def is_consuming(self, queue: str) -> bool:
        return self._consumers.get(queue) in self.channel.consumers

    async def consume(self, queue: str, window: int, receive: Receive) -> None:
        async def run() -> None:
            self.behind.add(queue)
            self._consumers[queue] = await self._consume(queue, window, receive)

        await self.call(run())

    async def stop_consuming(self) -> None:
        async def run() -> None:
            await self.ping()  # A consumer that is just starting has by then.
            for consumer in list(self.channel.consumers):
                await self.channel.basic_cancel(consumer)
            await self.ping()

        await self.call(run())

    async def fetch(self, queue: str, limit: int, receive: Receive) -> int:
        if limit >= _MANY and (ready := min(await self.count(queue), limit, 1000)) >= _MANY:
            return await self.call(self._fetch_many(queue, ready, receive))
        for count in range(limit):
            if not await self.call(self._fetch_one(queue, receive)):
                return count
        return limit

    async def count(self, queue: str) -> int:
        declared = await self.call(self.channel.queue_declare(queue, passive=True))
        return declared.message_count or 0

    async def acknowledge(self, tags: Collection[int]) -> None:
        """Returns once the server has read the acknowledgements."""
        unacked = self._unacked
        settled = {tag for tag in tags if tag in unacked}
        run = []
        for tag in unacked:  # One acknowledgement can cover those that no held delivery precedes.
            if tag not in settled:
                break
            run.append(tag)
        number = self.channel.number
        self.write(
            frames.acks(number, run[-1:], multiple=True)
            + frames.acks(number, settled.difference(run), multiple=False)
        )
        self._held.subtract(Counter(map(unacked.pop, settled)))
        await self.call(self.ping())

    async def ping(self) -> None:
        await self.channel.basic_qos(prefetch_count=self._window)

    async def _consume(self, queue: str, window: int, receive: Receive) -> str:
        self._window = window  # So that a ping in between asks for the same.
        await self.ping()
        started = await self.channel.basic_consume(queue, partial(self._arrive, queue, receive))
        return started.consumer_tag or ""

    async def _fetch_one(self, queue: str, receive: Receive) -> bool:
        message = await self.channel.basic_get(queue)
        if isinstance(message.delivery, Basic.GetEmpty):
            return False
        await self._arrive(queue, receive, message)
        return True

    async def _fetch_many(self, queue: str, expected: int, receive: Receive) -> int:
        count = 0
        complete = asyncio.Event()

        def count_in(body: bytes, redeliveries: int, tag: Tag) -> None:
            nonlocal count
            receive(body, redeliveries, tag)
            count += 1
            if count >= expected:
                complete.set()

        consumer = await self._consume(queue, expected, count_in)
        with suppress(TimeoutError):  # Another consumer took some.
            async with asyncio.timeout(0.25):
                await complete.wait()
        await self.channel.basic_cancel(consumer)
        await self.ping()
        return count or await self._fetch_one(queue, receive)

    async def _arrive(self, queue: str, receive: Receive, message: DeliveredMessage) -> None:
        delivery: Any = message.delivery
        tag = delivery.delivery_tag
        # A delivery that hasn't been seen yet must not be covered by a later one's acknowledgement.
        for unseen in range(self._last_tag + 1, tag):
            self._unacked[unseen] = ""
        self._last_tag = max(self._last_tag, tag)
        self._unacked[tag] = queue
        self._held[queue] += 1
        if self._held[queue] >= self._window:
            self.behind.add(queue)
        receive(message.body, _redeliveries(message) if delivery.redelivered else 0, Tag(self, tag))


def _redeliveries(message: DeliveredMessage) -> int:
    headers = message.header.properties.headers or {}
    counts = (headers.get("x-delivery-count"), headers.get("x-acquired-count"))
    return max([1, *(count for count in counts if isinstance(count, int))])
