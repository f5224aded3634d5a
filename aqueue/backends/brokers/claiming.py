"""How both brokers' messages reach a claim: prefetched for a worker, or else fetched on demand.

A worker stops prefetching, and fetches on demand too, while prefetching would do harm:

- While it has a suspect, a job on its last attempt after one that died. If that job kills the
  process, the broker counts a dead attempt for every message that the process held.
- While its jobs are so slow that prefetched ones wait long, as other workers may be idle.
"""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from aqueue.backends.base import Claimed, ClaimRequest
from aqueue.backends.brokers.base import Broker
from aqueue.backends.brokers.envelope import unpack
from aqueue.backends.brokers.inbox import Inbox
from aqueue.backends.brokers.messages import Message
from aqueue.model.errors import AqueueError, UnavailableError
from aqueue.support.calls import Signal
from aqueue.support.urls import Url

#: Seconds that a prefetched job may wait for a slot.
PATIENCE = 60.0
_TICK = 1.0
#: When to claim again if a queue has jobs that haven't arrived, in case another worker gets them.
_SOON = 0.05


class ClaimingBroker(Broker):
    def __init__(self, url: Url, *, create: bool) -> None:
        super().__init__(url, create=create)
        self._changed = Signal()
        self._inbox = Inbox(self._pass_on, self._changed.set, url.timeout)
        #: The latest claim: prefetching goes by its lease and its policy.
        self._request: ClaimRequest | None = None
        self._wake: Callable[[], None] | None = None
        self._outage: AqueueError | None = None
        self._switching = asyncio.Lock()
        #: From when prefetching starts until the last prefetched message has arrived.
        self._prefetching = False
        self._stopping = False
        self._arrivals = 0
        self._arrived = Signal()
        self._suspects: list[Message] = []
        self._quiet_until = 0.0
        #: While the worker is too slow to prefetch: since when, and how many it has claimed.
        self._slow_since: float | None = None
        self._claimed = 0
        self._clear_began: dict[str, float] = {}

    # What each broker provides

    @abstractmethod
    async def _fetch(self, queue: str, limit: int) -> None:
        """Receive up to `limit` messages at once. May miss some."""

    @abstractmethod
    async def _fetch_for_certain(self, queues: Sequence[str], limit: int, *, brief: bool) -> None:
        """After the usual way brought none: see that some arrive, if there are any."""

    @abstractmethod
    async def _prefetch(self, queues: Sequence[str], slots: int) -> None:
        """Start prefetching or keep it going. Raises, once, if it has broken down."""

    @abstractmethod
    async def _stop_prefetch(self) -> None:
        """Return once no more will arrive."""

    @abstractmethod
    async def _has_more(self, queue: str) -> bool:
        """Whether prefetching has yet to catch up with the queue."""

    def _is_fresh(self, message: Message) -> bool:
        """Whether a message that waited in the inbox is still this process's to run."""
        return self._holds(message)

    def _receive(self, queue: str, body: bytes, redeliveries: int, handle: Any) -> Message:
        """Take in a message. Called the moment it arrives, so that no cancelled call drops it."""
        now = self._now()
        envelope = unpack(body, now)
        message = Message(queue, body, envelope, redeliveries, time.monotonic(), handle)
        self._arrivals += 1
        self._arrived.set()
        if envelope.stamp.due > now:
            self._inbox.leaving.append(message)
            self._inbox.move()
            return message
        self._inbox.ready[queue].append(message)
        if self._wake is not None:
            request = self._request
            if envelope.stamp.died and request and message.is_suspect(request.worker_retry):
                self._suspects.append(message)
                self._changed.set()
            if self._prefetching:
                self._wake()
        return message

    # Claiming

    async def claim(self, request: ClaimRequest) -> Claimed:
        if self._request is None:
            self._changed.set()
        self._request = request
        if request.certain:
            messages, behind = await self._take_for_certain(request), False
        else:
            messages, behind = await self._take_once(request)
        token, now, retry = request.token, self._now(), request.worker_retry
        self._claimed += len(messages)
        if len(messages) < request.limit:
            self._slow_since = None
        if self._suspects and not set(self._suspects).isdisjoint(messages):
            # Fetch nothing more while it starts, which is when such jobs mostly strike.
            self._quiet_until = time.monotonic() + self.poll_interval
        deliveries = [message.deliver(token, now, retry) for message in messages]
        return Claimed(deliveries, _SOON if behind else None)

    @property
    def _is_fed(self) -> bool:
        return self._prefetching and not self._stopping

    async def _take_once(self, request: ClaimRequest) -> tuple[list[Message], bool]:
        """The messages, and whether others are held back until an earlier queue's arrive."""
        if self._outage is not None:
            raise UnavailableError(str(self._outage))
        if self._is_fed:
            return await self._take_prefetched(request)
        if request.certain or time.monotonic() >= self._quiet_until or not self._has_suspect():
            await self._top_up(request.queues, request.limit)
        if self._suspects and self._prefetching:
            return [], False
        return await self._take_all_it_may(request), False

    async def _take_prefetched(self, request: ClaimRequest) -> tuple[list[Message], bool]:
        queues, ready, total, behind = [], self._inbox.ready, 0, False
        for index, queue in enumerate(request.queues, 1):
            queues.append(queue)
            total += len(ready[queue])
            if total >= request.limit or not any(ready[each] for each in request.queues[index:]):
                break
            if behind := await self._has_more(queue):
                break
        # With a suspect among them, they wait until prefetching has stopped.
        return [] if self._suspects else self._take(queues, request.limit), behind

    async def _take_for_certain(self, request: ClaimRequest) -> list[Message]:
        while True:
            seen = self._arrivals
            messages, behind = await self._take_once(request)
            if messages:
                return messages
            if self._suspects and self._prefetching:
                async with self._switching:
                    await self._halt()
            elif behind:
                await self._arrived.wait(_SOON)
            elif self._arrivals == seen:
                await self._fetch_for_certain(request.queues, request.limit, brief=False)
                if self._arrivals == seen and self._outage is None:
                    if not self._is_any_overdue():
                        return []
                    await self._arrived.wait(_SOON)

    async def _top_up(self, queues: Sequence[str], limit: int) -> None:
        for queue in queues:
            waiting = self._inbox.ready[queue]
            waiting.extend(self._take([queue], len(waiting)))  # Drops those that were lost.
            if len(waiting) < limit:
                await self._fetch(queue, limit - len(waiting))
            limit -= len(waiting)
            if limit <= 0:
                break

    async def _take_all_it_may(self, request: ClaimRequest) -> list[Message]:
        """Take what was fetched, having given back what must not be kept beside it."""
        inbox = self._inbox
        if self._wake is None or self._suspects:
            in_order = [message for queue in request.queues for message in inbox.ready[queue]]
            kept = set(in_order[: request.limit])
            inbox.give_back(lambda message: message not in kept)
        await inbox.flush()
        return self._take(request.queues, request.limit)

    def _take(self, queues: Sequence[str], limit: int) -> list[Message]:
        messages: list[Message] = []
        for queue in queues:
            waiting = self._inbox.ready[queue]
            while waiting and len(messages) < limit:
                if self._is_fresh(message := waiting.popleft()):
                    messages.append(message)
        return messages

    def _has_suspect(self) -> bool:
        self._suspects = [held for held in self._suspects if not held.deleted and self._holds(held)]
        return bool(self._suspects)

    # Prefetching

    async def watch(self, queues: Sequence[str], slots: int, wake: Callable[[], None]) -> None:
        self._wake = wake
        try:
            if self._outage is not None:
                await self._check_link(queues)
                self._outage = None
            wake()
            while True:
                self._inbox.move()
                async with self._switching:
                    if self._request is not None and self._may_prefetch(slots):
                        self._prefetching, self._stopping = True, False
                        await self._prefetch(queues, slots)
                    else:
                        await self._stand_down(wake)
                await self._changed.wait(_TICK)
        except AqueueError as error:
            self._outage = error
            self._arrived.set()
            wake()
            raise
        finally:
            self._stopping = True

    @abstractmethod
    async def _check_link(self, queues: Sequence[str]) -> None:
        """Raise unless the broker answers."""

    def _may_prefetch(self, slots: int) -> bool:
        now = time.monotonic()
        if self._inbox.has_older_than(now - PATIENCE):
            self._slow_since, self._claimed = now, 0
        elif self._slow_since is not None and self._claimed >= 2 * slots:
            self._slow_since = now if now - self._slow_since > PATIENCE / 2 else None
            self._claimed = 0
        return not self._has_suspect() and self._slow_since is None

    async def _stand_down(self, wake: Callable[[], None]) -> None:
        if self._prefetching:
            await self._halt()
            wake()
        cutoff = time.monotonic() - PATIENCE
        self._inbox.give_back(lambda message: message.received_at < cutoff)

    async def _halt(self) -> None:
        if self._prefetching:
            self._stopping = True
            await self._stop_prefetch()
            self._prefetching = False

    async def unwatch(self) -> None:
        self._outage = None
        await self._halt()
        self._wake = None
        self._inbox.give_back()
        await self._inbox.flush()

    # Clearing

    async def clear(self, queue: str, limit: int) -> int:
        """By receiving and deleting: a purge would take early, running or later messages too."""
        await self._find(queue)
        began = self._clear_began.pop(queue, None) or self._now()
        waiting, dropped = self._inbox.ready[queue], 0
        while dropped < limit:
            seen = self._arrivals
            await self._fetch(queue, limit - dropped)
            if self._arrivals == seen:
                await self._fetch_for_certain([queue], limit - dropped, brief=True)
            arrived = self._arrivals - seen
            taken = self._take([queue], len(waiting))
            later = {message for message in taken if message.is_newer_than(began)}
            self._inbox.leaving += later
            if earlier := [message for message in taken if message not in later]:
                await self._delete(earlier)
                dropped += sum(message.deleted for message in earlier)
            await self._inbox.flush()
            if len(later) >= arrived:
                break
        if dropped == limit:
            self._clear_began[queue] = began
        return dropped
