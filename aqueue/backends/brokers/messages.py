"""A message on its way out of a broker and back in, and how its attempts are counted."""

import asyncio
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from aqueue.backends.brokers.envelope import MAX_ATTEMPTS, Envelope, Stamp
from aqueue.model.errors import AqueueError, ForeignMessageError
from aqueue.model.job import Delivery, Outcome
from aqueue.model.options import readable_options


class Parcel(Struct, eq=False):
    """A message to be sent, and what came of that."""

    queue: str
    body: bytes
    #: Seconds for which the broker is to hold it back.
    hop: float = 0.0
    stored: bool = False
    refusal: AqueueError | None = None
    #: The broker's answer while it is awaited, so that a repeated call sends no second copy.
    answer: "asyncio.Future[Any] | None" = None


class Message(Struct, eq=False):
    """A message that the broker has handed to this process."""

    queue: str
    body: bytes
    envelope: Envelope
    #: How often the broker handed this copy out before.
    redeliveries: int
    #: By the monotonic clock.
    received_at: float
    #: The broker's own handle on it.
    handle: Any
    replacement: Parcel | None = None
    deleted: bool = False

    @property
    def is_foreign(self) -> bool:
        return isinstance(self.envelope.problem, ForeignMessageError)

    @property
    def dead_attempts(self) -> int:
        """Deliveries that ended with no outcome, and that nobody has decided on yet."""
        dead = self.envelope.stamp.undecided + self.redeliveries
        return min(dead, MAX_ATTEMPTS) if dead and not self.is_foreign else 0

    def is_newer_than(self, moment: float) -> bool:
        head = self.envelope.head
        return max(head.scheduled_for, head.pushed_at) > moment and not self.is_foreign

    def is_suspect(self, worker_retry: str) -> bool:
        """Whether its previous attempt died and the next is its last."""
        stamp = self.envelope.stamp
        if not stamp.died or self.dead_attempts:
            return False
        retry = readable_options(self.envelope.options).policy(worker_retry)
        return retry is not None and stamp.spent + 1 >= retry.max_attempts

    def deliver(self, token: int, now: float, worker_retry: str) -> Delivery:
        envelope = self.envelope
        stamp, head = envelope.stamp, envelope.head
        dead = self.dead_attempts
        delivery = Delivery(
            token,
            now,
            worker_retry,
            head.id,
            head.name,
            self.queue,
            envelope.args,
            envelope.options,
            min(stamp.spent + (dead or 1), MAX_ATTEMPTS),
            head.scheduled_for,
            head.expires_at,
            stamp.died,
            problem=envelope.problem,
            receipt=self,
        )
        if dead:
            delivery.kind = "abandoned"
            delivery.worker_retry = stamp.worker_retry or worker_retry
            delivery.reprieve = not stamp.reprieved
        return delivery

    def stamp_after(self, outcome: Outcome) -> Stamp:
        delivery = outcome.delivery
        reprieved = delivery.reprieve and outcome.refund and outcome.died
        return Stamp(
            spent=delivery.attempt - outcome.refund,
            died=outcome.died,
            reprieved=reprieved or self.envelope.stamp.reprieved,
            worker_retry=delivery.worker_retry,
        )

    def stamp_unclaimed(self, now: float) -> Stamp:
        """For passing it on with nothing spent, and nothing forgiven."""
        stamp = self.envelope.stamp
        # One that is still early can't have started, however often it was delivered.
        return stamp if stamp.due > now else replace(stamp, undecided=self.dead_attempts)
