"""Receiving and acknowledging. A delivery is held for as long as this link stays open."""

import asyncio
import time
import uuid
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from msgspec import Struct, field
from pamqp.commands import Basic

from aqueue.backends.brokers.rabbitmq import frames, reading
from aqueue.backends.brokers.rabbitmq.link import Link, Streams
from aqueue.support.urls import Url

#: From this many messages on, a short-lived consumer is quicker than a round trip for each.
_MANY = 20
_WIDEST_WINDOW = 65535
#: Seconds without a delivery after which none is taken to be on its way, and how long to try.
_LULL, _LONGEST_WAIT_FOR_LULL = 0.05, 2.0


class Tag(NamedTuple):
    link: "Consumer"
    number: int


#: Takes a message's body, how often it was delivered before, and its handle.
Receive = Callable[[bytes, int, Tag], object]


class Subscription(Struct, eq=False):
    queue: str
    #: How many unacknowledged deliveries the server allows it, and how many it has.
    window: int
    held: int = 0
    #: The queue may hold more than the window has let through.
    behind: bool = True
    consumer_tag: str = field(default_factory=lambda: uuid.uuid4().hex)


class Consumer(Link):
    def __init__(self, url: Url, streams: Streams) -> None:
        super().__init__(url, streams)
        self._subscriptions: dict[str, Subscription] = {}
        #: By consumer tag.
        self._takers: dict[str, tuple[Subscription, Receive]] = {}
        streams.reader.on_delivery = self._delivered
        self._window = 0
        #: In the order of their tags.
        self._unacked: dict[int, Subscription] = {}
        self._fetched = Subscription("", 0)
        self._last_tag = 0
        #: Held to change consumers, and to acknowledge: that would make the server send more.
        self._flow = asyncio.Lock()

    def is_consuming(self, queue: str) -> bool:
        subscription = self._subscriptions.get(queue)
        return subscription is not None and subscription.consumer_tag in self.channel.consumers

    async def consume(self, queue: str, window: int, receive: Receive) -> None:
        async def run() -> None:
            async with self._flow:
                self._subscriptions[queue] = await self._subscribe(queue, window, receive)

        await self.call(run())

    async def stop_consuming(self) -> None:
        async def run() -> None:
            async with self._flow:
                await self._unsubscribe(list(self._subscriptions.values()))
                self._subscriptions.clear()

        await self.call(run())

    async def has_more(self, queue: str) -> bool:
        if not self.is_consuming(queue):
            return True
        subscription = self._subscriptions[queue]
        if subscription.behind:
            subscription.behind = bool(await self.call(self._count(queue)))
        return subscription.behind

    async def fetch(self, queue: str, limit: int, receive: Receive) -> None:
        ready = await self.call(self._count(queue)) if limit >= _MANY else 0
        if ready < _MANY or not await self.call(
            self._fetch_many(queue, min(ready, limit), receive)
        ):
            for _ in range(limit):
                if not await self.call(self._fetch_one(queue, receive)):
                    break

    async def acknowledge(self, tags: Collection[int]) -> None:
        """Returns once the server has read the acknowledgements."""
        async with self._flow:
            unacked = self._unacked
            settled = {tag for tag in tags if tag in unacked}
            run = []
            for tag in unacked:  # One acknowledgement covers those that no held delivery precedes.
                if tag not in settled:
                    break
                run.append(tag)
            number = self.channel.number
            self.write(
                frames.acks(number, run[-1:], multiple=True)
                + frames.acks(number, settled.difference(run), multiple=False)
            )
            for tag in settled:
                unacked.pop(tag).held -= 1
        await self.call(self.ping())

    async def ping(self) -> None:
        await self.channel.basic_qos(prefetch_count=self._window)

    async def _count(self, queue: str) -> int:
        return (await self.channel.queue_declare(queue, passive=True)).message_count or 0

    async def _subscribe(self, queue: str, window: int, receive: Receive) -> Subscription:
        self._window = min(window, _WIDEST_WINDOW)
        subscription = Subscription(queue, self._window)
        await self.ping()
        tag = subscription.consumer_tag
        self._takers[tag] = subscription, receive
        await self.channel.basic_consume(queue, _unused, consumer_tag=tag)
        return subscription

    async def _unsubscribe(self, subscriptions: list[Subscription]) -> None:
        """Cancel in a lull: the server counts what is on its way just then as redelivered."""
        live = [each for each in subscriptions if each.consumer_tag in self.channel.consumers]
        deadline = time.monotonic() + min(_LONGEST_WAIT_FOR_LULL, self.url.timeout / 2)
        latest, since = self._last_tag, time.monotonic()
        while (now := time.monotonic()) < deadline:
            unfilled = [each for each in live if each.held < each.window]
            if not unfilled:
                break
            if self._last_tag != latest:
                latest, since = self._last_tag, now
            elif now - since >= _LULL:
                counts = [await self._count(each.queue) for each in unfilled]
                if not any(counts) and self._last_tag == latest:
                    break
            await asyncio.sleep(_LULL / 10)
        for each in live:
            await self.channel.basic_cancel(each.consumer_tag)
        await self.ping()
        for each in subscriptions:
            self._takers.pop(each.consumer_tag, None)

    async def _fetch_one(self, queue: str, receive: Receive) -> bool:
        message = await self.channel.basic_get(queue)
        got: Any = message.delivery
        if isinstance(got, Basic.GetEmpty):
            return False
        before = reading.redeliveries(message.header) if got.redelivered else 0
        self._arrive(self._fetched, receive, got.delivery_tag, before, message.body)
        return True

    async def _fetch_many(self, queue: str, count: int, receive: Receive) -> int:
        async with self._flow:
            subscription = await self._subscribe(queue, count, receive)
            await self._unsubscribe([subscription])
            return subscription.held

    def _delivered(self, consumer_tag: str, tag: int, redeliveries: int, body: bytes) -> None:
        if (taker := self._takers.get(consumer_tag)) is not None:
            self._arrive(*taker, tag, redeliveries, body)

    def _arrive(
        self, subscription: Subscription, receive: Receive, tag: int, redeliveries: int, body: bytes
    ) -> None:
        # A delivery that hasn't been seen yet must not be covered by a later one's acknowledgement.
        for unseen in range(self._last_tag + 1, tag):
            self._unacked[unseen] = self._fetched
        self._last_tag = max(self._last_tag, tag)
        self._unacked[tag] = subscription
        subscription.held += 1
        if subscription.held >= subscription.window:
            subscription.behind = True
        receive(body, redeliveries, Tag(self, tag))


async def _unused(message: object) -> None:
    """The driver wants a callback, but `Reader` takes the deliveries before it sees them."""
