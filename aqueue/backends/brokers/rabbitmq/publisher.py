"""Confirmed publishes, a batch at a time."""

import asyncio
from collections.abc import Sequence
from typing import Any

from aiormq import PublishError

from aqueue.backends.brokers.messages import Parcel
from aqueue.backends.brokers.rabbitmq import frames
from aqueue.backends.brokers.rabbitmq.link import Link
from aqueue.model.errors import BackendError, TransientError


class Publisher(Link):
    """A connection of its own, because an alarm makes the server stop reading from it."""

    confirms = True

    def abort(self) -> None:
        super().abort()
        if hasattr(self, "channel"):
            for confirmation in self.channel.confirmations.values():
                confirmation.cancel()

    async def publish(self, parcels: Sequence[tuple[str, Parcel]]) -> None:
        """Send each parcel to the queue beside it, and set its `answer`."""
        channel, loop = self.channel, asyncio.get_running_loop()
        if channel.confirmations and await self.is_blocked():
            # It would arrive when the alarm ends, long after its caller was told that it failed.
            raise TransientError(f"{self.url} takes no messages during its memory or disk alarm")
        number, most = channel.number, channel.max_content_size
        tags = range(channel.delivery_tag + 1, channel.delivery_tag + 1 + len(parcels))
        ids = list(map(frames.message_id, tags))
        self.write(
            b"".join(
                [
                    frames.publish(number, queue, identity, parcel.body, most)
                    for identity, (queue, parcel) in zip(ids, parcels, strict=True)
                ]
            )
        )
        # The driver's own bookkeeping, so that it matches confirms and returns to these.
        confirmations = [loop.create_future() for _ in tags]
        channel.delivery_tag += len(tags)
        channel.confirmations.update(zip(tags, confirmations, strict=True))
        channel.message_id_delivery_tag.update(zip(ids, tags, strict=True))
        answer = self.start(self._collect(parcels, ids, confirmations))
        for _, parcel in parcels:
            parcel.answer = answer

    async def _collect(
        self,
        parcels: Sequence[tuple[str, Parcel]],
        ids: Sequence[str],
        confirmations: "Sequence[asyncio.Future[Any]]",
    ) -> None:
        for confirmation in reversed(confirmations):
            if not confirmation.done():
                await asyncio.wait([confirmation])
        forget = self.channel.message_id_delivery_tag.pop
        for (queue, parcel), identity, confirmation in zip(
            parcels, ids, confirmations, strict=True
        ):
            forget(identity)
            parcel.answer = None
            if confirmation.cancelled():
                continue
            error = confirmation.exception()
            if error is None:
                parcel.stored = True
            elif not isinstance(error, PublishError):  # Which says that the queue is gone.
                parcel.refusal = BackendError(
                    f"{self.url} refused a message for {queue}: it is full, or has no leader"
                )
