"""The RabbitMQ adapter."""

import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import ClassVar

from aqueue.backends.brokers.base import LONGEST_ATTEMPT
from aqueue.backends.brokers.claiming import ClaimingBroker
from aqueue.backends.brokers.messages import Message, Parcel
from aqueue.backends.brokers.rabbitmq import queues as layout
from aqueue.backends.brokers.rabbitmq.consumer import Consumer
from aqueue.backends.brokers.rabbitmq.link import (
    LINK_OPTIONS,
    Link,
    MissingQueueError,
    Relinker,
    check_url,
)
from aqueue.backends.brokers.rabbitmq.publisher import Publisher
from aqueue.model.errors import (
    BackendError,
    ConfigurationError,
    PayloadTooLargeError,
    TransientError,
    UnavailableError,
)
from aqueue.model.job import Delivery
from aqueue.model.records import Stats
from aqueue.support.urls import Url

_SIZE_LIMIT = re.compile(r"larger than (?:configured )?max size ([0-9]+)")
#: Before it, a queue that replays its log can apply an acknowledgement to another message.
_REPLAYS_FAITHFULLY = (4, 1, 1)


class RabbitBackend(ClaimingBroker):
    title: ClassVar[str] = "RabbitMQ"

    def __init__(self, url: Url, *, create: bool) -> None:
        url.allow_options(("prefix", "consumer_timeout", *LINK_OPTIONS))
        check_url(url)
        super().__init__(url, create=create)
        self._consumer_timeout = url.number("consumer_timeout", 1800.0)
        self._publisher = Relinker(Publisher, url)
        self._consumer = Relinker(Consumer, url)
        #: The link that prefetches, until its loss has been reported.
        self._watched: Consumer | None = None
        self._pinged_at = 0.0
        #: For each job queue that is known to exist, the longest delay that has its queue.
        self._declared: dict[str, float] = {}
        #: By queue, when its latest run of refusals began, and when it last refused.
        self._refusing: dict[str, tuple[float, float]] = {}
        self._largest_message: float = float("inf")

    async def open(self) -> None:
        link = await self._publisher.get()
        if link.version < (3, 12) or "consumer_timeout" in self.url.options:
            self.longest_attempt = min(self._consumer_timeout, LONGEST_ATTEMPT)

    async def close(self) -> None:
        await self._inbox.close()
        await asyncio.gather(self._consumer.close(), self._publisher.close())

    # Queues

    async def migrate(self, queues: Sequence[str]) -> list[str]:
        link, done = await self._any_link(), []
        for queue in queues:
            name = self.prefix + queue
            last = layout.delay_queue(name, layout.DELAYS[-1])
            if None in (await layout.count(link, name), await layout.count(link, last)):
                done.append(f"Declared the queue {name} and its delay queues")
            # Programs that may not declare them later need the delay queues now.
            for delay in (0.0, *layout.DELAYS):
                await layout.declare(link, name, delay, create=True)
        return done

    async def prepare(self, queues: Sequence[str]) -> list[str]:
        link, notes = await self._consumer.get(), []
        if link.version < _REPLAYS_FAITHFULLY:
            notes.append(
                f"RabbitMQ {'.'.join(map(str, link.version))} can drop a job that was delivered "
                "but not finished when the server restarts; upgrade to 4.1.1 or newer"
            )
        for queue in queues:
            name = self.prefix + queue
            if difference := await layout.declare(link, name, 0.0, create=self.create):
                notes.append(
                    f"the queue {name} was declared with other arguments than aqueue's, so it may "
                    f"drop jobs or cut attempts short: {difference}"
                )
            self._declared.setdefault(queue, 0.0)
        return notes

    async def _any_link(self) -> Link:
        """The consumer's if there is one, as it answers during an alarm."""
        return self._consumer.current or await self._publisher.get()

    async def _find(self, queue: str, delay: float = 0.0) -> None:
        # All shorter delays get their queue first, so `counts` can stop at the first missing one.
        for shorter in (0.0, *layout.DELAYS):
            if shorter > delay:
                break
            if self._declared.get(queue, -1) < shorter:
                link = await self._any_link()
                await layout.declare(link, self.prefix + queue, shorter, create=self.create)
                self._declared[queue] = shorter

    async def counts(self, queues: Sequence[str], *, only: bool) -> dict[str, Stats]:
        link, stats = await self._any_link(), {}
        for queue in queues:
            found: list[int] = []
            for delay in (0.0, *layout.DELAYS):
                count = await layout.count(link, layout.delay_queue(self.prefix + queue, delay))
                if count is None:
                    break
                found.append(count)
            stats[queue] = Stats(
                sum(found),
                None,
                None,
                None,
                None,
                None,
                ready=sum(found[:1]),
                oldest_ready_age=None,
            )
        return stats

    # Sending

    def _hop(self, seconds: float) -> float:
        return layout.next_hop(seconds)

    async def _send(self, parcels: Sequence[Parcel]) -> None:
        unsent = [parcel for parcel in parcels if parcel.answer is None]
        routes: dict[tuple[str, float], str | ConfigurationError] = {}
        for route in {(parcel.queue, parcel.hop) for parcel in unsent}:
            try:
                await self._find(*route)
                routes[route] = layout.delay_queue(self.prefix + route[0], route[1])
            except ConfigurationError as error:
                routes[route] = error
        routed = []
        for parcel in unsent:
            if isinstance(target := routes[parcel.queue, parcel.hop], ConfigurationError):
                parcel.refusal = target
            elif len(parcel.body) > self._largest_message:
                parcel.refusal = PayloadTooLargeError(
                    f"the job's message has {len(parcel.body)} bytes, and the max_message_size of "
                    f"{self.url} is {self._largest_message}"
                )
            else:
                routed.append((target, parcel))
        link = await self._publisher.get()
        if routed:
            await link.publish(routed)
        for answer in {parcel.answer for parcel in parcels}:
            if answer is not None:
                await asyncio.wait([answer])
        if not all(parcel.stored or parcel.refusal for parcel in parcels):
            raise self._why_unanswered(link)
        for parcel in parcels:
            if type(parcel.refusal) is BackendError and self._has_just_begun_refusing(parcel.queue):
                raise TransientError(str(parcel.refusal))

    def _has_just_begun_refusing(self, queue: str) -> bool:
        """A queue that is starting or electing a leader refuses just as a full one does."""
        now = time.monotonic()
        first, latest = self._refusing.get(queue, (now, now))
        if now - latest > self.url.timeout:
            first = now
        self._refusing[queue] = first, now
        return now - first < self.url.timeout / 5

    def _why_unanswered(self, link: Publisher) -> Exception:
        self._declared.clear()
        error = link.why_lost()
        if limit := _SIZE_LIMIT.search(str(error)):
            self._largest_message = int(limit[1])  # The repeat refuses the one that is too large.
            return error
        return TransientError(f"{self.url}: a queue was deleted") if link.is_open else error

    # Receiving

    async def _fetch(self, queue: str, limit: int) -> None:
        link = await self._consumer.get()
        await self._find(queue)
        try:
            await link.fetch(self.prefix + queue, limit, partial(self._receive, queue))
        except MissingQueueError:
            link.abort()
            self._declared.clear()
            raise

    async def _fetch_for_certain(self, queues: Sequence[str], limit: int, *, brief: bool) -> None:
        if self._prefetching:  # Otherwise a fetch has just asked, and misses nothing.
            await self._top_up(queues, 1)
            link = await self._consumer.get()
            await link.call(link.ping())  # Follows what was on its way to the consumers.

    async def _check_link(self, queues: Sequence[str]) -> None:
        await self._consumer.get()

    async def _prefetch(self, queues: Sequence[str], slots: int) -> None:
        if (watched := self._watched) is not None and not watched.is_open:
            self._watched = None
            raise watched.why_lost()
        link = self._watched = await self._consumer.get()
        link.on_lost = self._changed.set
        for queue in queues:
            if not link.is_consuming(name := self.prefix + queue):
                self._declared.pop(queue, None)  # The server ends a deleted queue's consumers.
                await self._find(queue)
                await link.consume(name, 2 * slots, partial(self._receive, queue))
        if time.monotonic() - self._pinged_at > self.url.timeout:
            self._pinged_at = time.monotonic()
            link.start(link.ping())  # Notices a silent link long before heartbeats would.

    async def _stop_prefetch(self) -> None:
        if link := self._consumer.current:
            with suppress(TransientError):
                await link.stop_consuming()
        self._watched = None

    async def _has_more(self, queue: str) -> bool:
        if (link := self._consumer.current) is None:
            raise UnavailableError(f"{self.url}: the connection was lost")
        return await link.has_more(self.prefix + queue)

    # Holding

    def _holds(self, message: Message) -> bool:
        is_open: bool = message.handle.link.is_open
        return is_open

    async def renew(self, deliveries: Sequence[Delivery], lease: float) -> list[Delivery]:
        return [
            delivery
            for delivery in deliveries
            if delivery.receipt.deleted or not self._holds(delivery.receipt)
        ]

    async def _delete(self, messages: Sequence[Message]) -> None:
        by_link: defaultdict[Consumer, list[Message]] = defaultdict(list)
        for message in messages:
            by_link[message.handle.link].append(message)
        for link, held in by_link.items():
            try:
                await link.acknowledge([message.handle.number for message in held])
            except TransientError:
                link.abort()
            else:
                for message in held:
                    message.deleted = True
