"""What both brokers do alike with messages: push, settle, delay by hops, clear.

A broker can't change a message, so a retry, a hand-back and each hop of a long delay send a
replacement. The original is deleted only once the broker has confirmed that.
"""

import re
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import ClassVar

from msgspec.structs import replace

from aqueue.backends.base import Backend, NotStored
from aqueue.backends.brokers import envelope
from aqueue.backends.brokers.envelope import Stamp
from aqueue.backends.brokers.messages import Message, Parcel
from aqueue.model.errors import (
    AqueueError,
    ConfigurationError,
    TransientError,
    UnavailableError,
    UnsupportedError,
)
from aqueue.model.job import Job, Outcome
from aqueue.support.urls import Url

LONGEST_ATTEMPT = 12 * 3600.0

_PREFIX = re.compile(r"[A-Za-z0-9_-]{0,64}")
_MOST_REMEMBERED = 10_000
_SHORT_DELAY = 5.0
#: Seconds that a message is given to reach the broker, and later to leave its delay.
_LANDING = 0.25


class Broker(Backend):
    clears_delayed: ClassVar[bool] = False

    def __init__(self, url: Url, *, create: bool) -> None:
        super().__init__(url, create=create)
        self.prefix = url.options.get("prefix", "")
        if not _PREFIX.fullmatch(self.prefix):
            raise ConfigurationError(
                f"{url}: the option prefix is at most 64 letters, digits, '-' or '_'"
            )
        self.longest_attempt = LONGEST_ATTEMPT
        #: By job id, what became of the pushes that were interrupted and may be repeated.
        self._interrupted: dict[str, Parcel] = {}
        #: When the latest few are due and when they land, as a broker rounds a delay up.
        self._short_delays: deque[tuple[float, float]] = deque(maxlen=100)

    # What each broker provides

    def _now(self) -> float:
        return time.time()

    @abstractmethod
    def _hop(self, seconds: float) -> float:
        """The delay to ask for on the way to `seconds`: a part of it, or all and little more."""

    @abstractmethod
    async def _find(self, queue: str) -> None:
        """Make sure that the queue exists. Quick once that is known."""

    @abstractmethod
    async def _send(self, parcels: Sequence[Parcel]) -> None:
        """Mark each parcel stored or refused; or mark those that are known, and raise."""

    @abstractmethod
    async def _delete(self, messages: Sequence[Message]) -> None:
        """Mark each message deleted, unless it turns out to be lost."""

    @abstractmethod
    def _holds(self, message: Message) -> bool:
        """False once the message is known to have gone back to the broker."""

    # Pushing

    async def push(self, jobs: Sequence[Job], *, repeated: bool) -> NotStored:
        missing: dict[str, AqueueError] = {}
        for queue in {job.plan.queue for job in jobs}:
            try:
                await self._find(queue)
            except UnavailableError:
                raise
            except AqueueError as error:
                missing[queue] = error
        refused: NotStored = {}
        parcels: dict[str, Parcel] = {}
        now = self._now()
        for job in jobs:
            plan = job.plan
            if plan.priority:
                refused[job.id] = UnsupportedError(
                    f"{self.title} has no strict priority; give urgent jobs a queue of their own, "
                    "and list it first in the worker's queues"
                )
            elif plan.queue in missing:
                refused[job.id] = missing[plan.queue]
            elif repeated and job.id in self._interrupted:
                parcels[job.id] = self._interrupted.pop(job.id)
            elif plan.delay or plan.run_at is not None:
                wait = plan.delay + (0 if plan.run_at is None else plan.run_at - now)
                hop, due = self._next_hop(wait, now)
                parcels[job.id] = Parcel(plan.queue, envelope.pack(job, now, due), hop)
            else:
                parcels[job.id] = Parcel(plan.queue, envelope.pack(job, now))
        try:
            await self._send_unstored(list(parcels.values()))
        except TransientError:
            self._remember(parcels)
            raise
        for job_id, parcel in parcels.items():
            if parcel.refusal is not None:
                refused[job_id] = parcel.refusal
        return refused

    def _remember(self, parcels: dict[str, Parcel]) -> None:
        """So that repeating the push doesn't store a second copy of what did go through."""
        if len(self._interrupted) > _MOST_REMEMBERED:
            self._interrupted.clear()
        for job_id, parcel in parcels.items():
            if parcel.stored:
                self._interrupted[job_id] = Parcel(parcel.queue, b"", stored=True)

    def _next_hop(self, wait: float, now: float) -> tuple[float, float]:
        """The delay to ask of the broker, and the due time to stamp if that falls short."""
        hop = self._hop(wait) if wait > 0 else 0.0
        if 0 < wait <= _SHORT_DELAY:
            sent = time.monotonic()
            self._short_delays.append((sent + wait, sent + hop + _LANDING))
        return hop, now + wait if hop < wait else 0.0

    def _is_any_overdue(self) -> bool:
        """Whether a job that this process delayed a moment ago is due, and may not have landed."""
        now = time.monotonic()
        return any(due <= now < lands for due, lands in self._short_delays)

    async def _send_unstored(self, parcels: Sequence[Parcel]) -> None:
        if unstored := [parcel for parcel in parcels if not parcel.stored]:
            await self._send(unstored)

    # Settling

    async def settle(
        self, outcomes: Sequence[Outcome], *, keep_completed: bool, repeated: bool
    ) -> list[Outcome]:
        now = self._now()
        chosen: dict[Message, Outcome] = {}
        finished, moving = [], []
        for outcome in outcomes:
            message: Message = outcome.delivery.receipt
            if message in chosen or (message.deleted and not repeated):
                continue
            chosen[message] = outcome
            if message.deleted or not self._holds(message):
                continue
            if outcome.status == "pending":
                self._replace(message, message.stamp_after(outcome), outcome.delay, now)
                moving.append(message)
            else:
                finished.append(message)
        if finished:  # First, because a broker that takes no messages still takes deletes.
            await self._delete(finished)
        if moving:
            await self._move(moving)
        return [
            outcome
            for outcome in outcomes
            if chosen.get(message := outcome.delivery.receipt) is not outcome
            or not (message.deleted or (message.replacement and message.replacement.stored))
        ]

    def _replace(self, message: Message, stamp: Stamp, wait: float, now: float) -> None:
        if message.replacement is None:
            hop, due = self._next_hop(wait, now)
            body = message.body
            if not message.is_foreign:
                body = envelope.restamp(body, replace(stamp, due=due))
            message.replacement = Parcel(message.queue, body, hop)

    async def _move(self, messages: Sequence[Message]) -> None:
        """Send each message's replacement, and delete the originals of those that are stored."""
        parcels = {message: message.replacement for message in messages if message.replacement}
        for parcel in parcels.values():
            parcel.refusal = None
        await self._send_unstored(list(parcels.values()))
        if replaced := [message for message, parcel in parcels.items() if parcel.stored]:
            await self._delete(replaced)
        for parcel in parcels.values():
            if not parcel.stored:
                raise UnavailableError(f"a job can't be sent on yet, and is kept: {parcel.refusal}")

    async def _pass_on(self, messages: Sequence[Message]) -> None:
        """Give back messages that nobody claimed: early ones for their next hop."""
        now = self._now()
        held = [message for message in messages if not message.deleted and self._holds(message)]
        for message in held:
            stamp = message.stamp_unclaimed(now)
            self._replace(message, stamp, stamp.due - now, now)
        await self._move(held)
