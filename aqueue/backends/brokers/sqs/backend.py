"""The SQS adapter. A message's visibility timeout is its lease."""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from aqueue.backends.base import Claimed, ClaimRequest
from aqueue.backends.brokers.base import LONGEST_ATTEMPT
from aqueue.backends.brokers.claiming import ClaimingBroker
from aqueue.backends.brokers.envelope import OVERHEAD
from aqueue.backends.brokers.messages import Message, Parcel
from aqueue.backends.brokers.sqs.client import Client, DeniedError
from aqueue.backends.brokers.sqs.polling import Poller
from aqueue.backends.brokers.sqs.queues import (
    MOST_BYTES,
    MOST_ENTRIES,
    REQUESTS_AT_ONCE,
    Entry,
    Queues,
)
from aqueue.model.errors import (
    AqueueError,
    BackendError,
    ConfigurationError,
    PayloadTooLargeError,
    SchemaError,
    TransientError,
    UnavailableError,
    UnsupportedError,
)
from aqueue.model.job import Delivery, Outcome
from aqueue.model.names import DEFAULT_QUEUE
from aqueue.model.records import Stats
from aqueue.support.calls import Signal, cancel_and_wait, persist
from aqueue.support.urls import Url

_LONGEST_DELAY = 900
_LONGEST_POLL = 20
_BRIEF_POLL = 2
_LONGEST_GATHERING = 0.25
#: A prefetched message is hidden for this many leases, so that it has one left when it is claimed.
_PREFETCH_LEASES = 1.5
_FORBIDDEN = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_ENDPOINT = re.compile(r"https?://[^/@\s]+(/\S*)?")


class Receipt:
    def __init__(self, handle: str, seconds: float) -> None:
        self.lost = False
        #: Whether it has come back since its last renewal.
        self.came_back = False
        self.take(handle, seconds)

    def take(self, handle: str, seconds: float) -> None:
        self.handle = handle
        self.received_at = time.monotonic()
        self.hidden_until = self.received_at + seconds


class SqsBackend(ClaimingBroker):
    title: ClassVar[str] = "SQS"

    def __init__(self, url: Url, *, create: bool) -> None:
        url.allow_options(("region", "endpoint", "prefix", "wait"))
        if url.hosts or url.username or url.path:
            raise ConfigurationError(
                "an SQS URL has only options, as in sqs://?region=eu-west-1&prefix=shop-; "
                "credentials come from the AWS SDK's usual places"
            )
        if not _ENDPOINT.fullmatch(url.options.get("endpoint", "https://default")):
            raise ConfigurationError(f"{url}: the option endpoint is an http:// or https:// URL")
        super().__init__(url, create=create)
        self._wait = url.count("wait", _LONGEST_POLL)
        if self._wait > _LONGEST_POLL:
            raise ConfigurationError(f"{url}: the option wait is at most {_LONGEST_POLL} seconds")
        self.max_payload = MOST_BYTES - OVERHEAD
        self._client = Client(url, self._wait)
        self._queues = Queues(self._client, self.prefix)
        self._pollers: dict[str, Poller] = {}
        self._keeper: asyncio.Task[None] | None = None
        self._slots = 0
        #: How many jobs have been claimed.
        self._turnover = 0
        self._turned = Signal()
        self._receipts: WeakValueDictionary[str, Receipt] = WeakValueDictionary()

    async def open(self) -> None:
        await self._client.open()
        with suppress(SchemaError, DeniedError):  # Either shows that SQS answers.
            await self._queues.find(DEFAULT_QUEUE)

    async def close(self) -> None:
        self._stopping = True
        await cancel_and_wait(self._keeper, *self._polls())
        await self._inbox.close()
        await self._client.close()

    def _now(self) -> float:
        return time.time() + self._client.skew

    # Queues

    async def migrate(self, queues: Sequence[str]) -> list[str]:
        return [
            f"Created the queue {self._queues.name(queue)}"
            for queue in queues
            if await self._queues.create(queue)
        ]

    async def prepare(self, queues: Sequence[str]) -> list[str]:
        return [note for queue in queues for note in await self._queues.hazards(queue)]

    async def _find(self, queue: str) -> None:
        await self._queues.find(queue)

    async def counts(self, queues: Sequence[str], *, only: bool) -> dict[str, Stats]:
        stats = {}
        for queue in queues:
            attributes = await self._queues.attributes(queue)
            ready, delayed, hidden = (
                int(attributes[f"ApproximateNumberOfMessages{which}"])
                for which in ("", "Delayed", "NotVisible")
            )
            stats[queue] = Stats(
                ready + delayed, hidden, None, None, None, None, ready=ready, oldest_ready_age=None
            )
        return stats

    # Sending

    def _hop(self, seconds: float) -> float:
        return min(math.ceil(seconds), _LONGEST_DELAY)

    async def _send(self, parcels: Sequence[Parcel]) -> None:
        entries: dict[Parcel, Entry] = {}
        for parcel in parcels:
            try:
                text, size = _to_text(parcel.body)
            except AqueueError as error:
                parcel.refusal = error
            else:
                fields = {"MessageBody": text, "DelaySeconds": int(parcel.hop)}
                entries[parcel] = Entry(parcel.queue, fields, size)
        try:
            await self._queues.send_all("send_message_batch", list(entries.values()))
        finally:
            for parcel, entry in entries.items():
                parcel.stored = entry.done
        for parcel, entry in entries.items():
            if isinstance(entry.error, UnavailableError):
                raise entry.error
            parcel.refusal = entry.error

    # Receiving

    @property
    def _lease(self) -> float:
        return 60.0 if self._request is None else self._request.lease

    async def _poll(self, queue: str, limit: int, wait: int = 0, hide: float = 0) -> int:
        seconds = min(math.ceil(hide or self._lease), int(LONGEST_ATTEMPT))
        reply = await self._queues.call(
            queue,
            "receive_message",
            MaxNumberOfMessages=min(limit, MOST_ENTRIES),
            WaitTimeSeconds=wait,
            VisibilityTimeout=seconds,
            MessageSystemAttributeNames=["ApproximateReceiveCount"],
        )
        messages = reply.get("Messages", ())
        for message in messages:
            self._take_in(queue, message, seconds)
        return len(messages)

    def _take_in(self, queue: str, message: dict[str, Any], seconds: int) -> None:
        identity, handle = message["MessageId"], message["ReceiptHandle"]
        if (held := self._receipts.get(identity)) is not None and not held.lost:
            if self._wake is not None and not held.came_back:
                # A duplicate, or this worker's loop was blocked: the job is still in hand.
                held.came_back = True
                held.take(handle, seconds)
                return
            held.lost = True
        receipt = self._receipts[identity] = Receipt(handle, seconds)
        receives = int(message.get("Attributes", {}).get("ApproximateReceiveCount", 1))
        body = message["Body"].encode(errors="backslashreplace")
        self._receive(queue, body, max(receives - 1, 0), receipt)

    async def _fetch(self, queue: str, limit: int) -> None:
        most = MOST_ENTRIES  # One request shows whether there is a backlog.
        while (wanted := min(limit, most)) > 0:
            polls = (self._poll(queue, left) for left in range(wanted, 0, -MOST_ENTRIES))
            if await _total(polls) < wanted:
                break
            limit, most = limit - wanted, MOST_ENTRIES * REQUESTS_AT_ONCE

    async def _fetch_for_certain(self, queues: Sequence[str], limit: int, *, brief: bool) -> None:
        """A short poll asks only some of the service's servers. A long poll asks them all."""
        seen = self._arrivals
        if self._is_fed:  # Long polls are open already.
            open_polls = self._polls()
            self._arrived.clear()
            await self._arrived.wait(self._wait)
            for poll in open_polls:  # Silence alone may be an outage.
                if self._arrivals == seen and self._outage is None:
                    await asyncio.shield(poll)
            return
        # What one queue's poll gets has to wait for the other polls, so those are kept short.
        wait = min(self._wait, _BRIEF_POLL) if brief or len(queues) > 1 else self._wait
        hide = self._lease + wait * (len(queues) > 1)
        for _ in range(1 if brief else self._wait // wait):
            await _total(self._poll(queue, limit, wait, hide) for queue in queues)
            if self._arrivals != seen:
                break

    def _polls(self) -> "list[asyncio.Task[None]]":
        return [poll for poller in self._pollers.values() for poll in poller.polls]

    async def claim(self, request: ClaimRequest) -> Claimed:
        claimed = await super().claim(request)
        self._turnover += len(claimed.deliveries)
        self._turned.set()
        for poller in self._pollers.values():
            poller.fill()
        return claimed

    async def _check_link(self, queues: Sequence[str]) -> None:
        await persist(
            lambda _: self._queues.find(queues[0], again=True), self.url.timeout, self.title, ()
        )

    async def _prefetch(self, queues: Sequence[str], slots: int) -> None:
        if self._keeper is None:
            loop = asyncio.get_running_loop()
            self._keeper = loop.create_task(self._keep_hidden(), context=Context())
        self._slots, errors = slots, []
        for queue in queues:
            if queue not in self._pollers:
                self._pollers[queue] = Poller(
                    partial(
                        self._poll, queue, wait=self._wait, hide=self._lease * _PREFETCH_LEASES
                    ),
                    lambda: self._is_fed,
                    partial(self._inbox.count, queue),
                    slots,
                    self._changed.set,
                )
            poller = self._pollers[queue]
            if poller.error is not None:
                errors.append(poller.error)
                poller.error = None
        if errors:
            raise errors[0]
        for poller in self._pollers.values():
            poller.fill()

    async def _stop_prefetch(self) -> None:
        """Lets open polls return: one that is cut off may still be given a message."""
        if polls := self._polls():
            await asyncio.wait(polls)
        self._pollers.clear()

    async def _has_more(self, queue: str) -> bool:
        return queue not in self._pollers or self._pollers[queue].is_behind

    # Holding

    def _holds(self, message: Message) -> bool:
        return not message.handle.lost

    def _is_fresh(self, message: Message) -> bool:
        receipt: Receipt = message.handle
        receipt.lost = receipt.lost or receipt.hidden_until <= time.monotonic()
        return not receipt.lost

    async def _keep_hidden(self) -> None:
        while True:
            await asyncio.sleep(self._lease / 4)
            soon = time.monotonic() + self._lease
            ending = [message for message in self._inbox if message.handle.hidden_until < soon]
            with suppress(AqueueError, TimeoutError):  # Those that lapse are not handed out.
                async with asyncio.timeout(self.url.timeout):
                    await self._hide(ending, self._lease * _PREFETCH_LEASES)

    async def renew(self, deliveries: Sequence[Delivery], lease: float) -> list[Delivery]:
        await self._hide([delivery.receipt for delivery in deliveries], lease)
        return [delivery for delivery in deliveries if not self._holds(delivery.receipt)]

    async def _hide(self, messages: Sequence[Message], seconds: float) -> None:
        now, entries = time.monotonic(), {}
        for message in messages:
            receipt: Receipt = message.handle
            receipt.came_back = False
            # Asking for more than is left of the 12 hours is an error.
            left = math.floor(receipt.received_at + LONGEST_ATTEMPT - now) - 1
            timeout = min(math.ceil(seconds), left)
            if now + timeout > receipt.hidden_until and timeout > 0 and not receipt.lost:
                fields = {"ReceiptHandle": receipt.handle, "VisibilityTimeout": timeout}
                entries[message] = Entry(message.queue, fields)
        try:
            await self._use_receipts("change_message_visibility_batch", entries)
        finally:
            for message, entry in entries.items():
                if entry.done:
                    message.handle.hidden_until = now + entry.fields["VisibilityTimeout"]

    async def settle(
        self, outcomes: Sequence[Outcome], *, keep_completed: bool, repeated: bool
    ) -> list[Outcome]:
        began, until = self._turnover, time.monotonic() + _LONGEST_GATHERING
        lost = await super().settle(outcomes, keep_completed=keep_completed, repeated=repeated)
        # Requests are what SQS charges for. While there is a backlog each claim stands for a job
        # that ended, so taking this long lets a full batch of outcomes gather for the next call.
        while (
            max(len(outcomes), MOST_ENTRIES) <= self._slots
            and (self._turnover == began or (self._turnover - began) % MOST_ENTRIES)
            and self._is_fed
            and any(self._inbox.ready.values())
            and (left := until - time.monotonic()) > 0
        ):
            await self._turned.wait(left)
        return lost

    async def _delete(self, messages: Sequence[Message]) -> None:
        entries = {
            message: Entry(message.queue, {"ReceiptHandle": message.handle.handle})
            for message in messages
            if self._holds(message)
        }
        try:
            await self._use_receipts("delete_message_batch", entries)
        finally:
            for message, entry in entries.items():
                if entry.done:
                    message.deleted = message.handle.lost = True

    async def _use_receipts(self, operation: str, entries: dict[Message, Entry]) -> None:
        """A receipt that SQS refuses is a lost lease. Any other error is raised."""
        await self._queues.send_all(operation, list(entries.values()))
        errors: list[AqueueError] = []
        for message, entry in entries.items():
            if entry.error is None:
                continue
            if not entry.failed_alone or type(entry.error) is not BackendError:
                errors.append(entry.error)
            elif entry.fields["ReceiptHandle"] != message.handle.handle:
                errors.append(TransientError("a message came back under a new receipt"))
            else:
                message.handle.lost = True
        if errors:
            raise errors[0]


async def _total(polls: Iterable[Awaitable[int]]) -> int:
    """Run the polls at once. An error is raised only when all have returned."""
    total = 0
    for result in await asyncio.gather(*polls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        total += result
    return total


def _to_text(body: bytes) -> tuple[str, int]:
    """A message as SQS takes it, and its size."""
    if not body.isascii():  # These two can only be in JSON strings, where an escape is the same.
        body = body.replace("\ufffe".encode(), rb"\ufffe").replace("\uffff".encode(), rb"\uffff")
    if len(body) > MOST_BYTES:
        raise PayloadTooLargeError(
            f"the job's message has {len(body)} bytes, and SQS takes {MOST_BYTES}"
        )
    with suppress(UnicodeDecodeError):
        if not _FORBIDDEN.search(body):
            return body.decode(), len(body)
    raise UnsupportedError("SQS takes only text, and the job's arguments are not JSON")
