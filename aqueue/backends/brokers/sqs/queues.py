"""Finding, creating and checking SQS queues, and requests that take batches of entries."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from aqueue.backends.brokers.sqs.client import Client, refusal
from aqueue.model.errors import (
    AqueueError,
    ConfigurationError,
    PayloadTooLargeError,
    SchemaError,
    TransientError,
)

#: Of a message, and of a batch of them.
MOST_BYTES = 1024 * 1024
MOST_ENTRIES = 10
REQUESTS_AT_ONCE = 16
RETENTION = 14 * 86400

_LONGEST_NAME = 80


class Entry(Struct):
    """One message's part of a batch request, and the answer to it."""

    queue: str
    fields: dict[str, Any]
    size: int = 0
    done: bool = False
    error: AqueueError | None = None
    #: The error is about this entry, not about the whole request.
    failed_alone: bool = False


class Queues:
    def __init__(self, client: Client, prefix: str) -> None:
        self._client = client
        self._prefix = prefix
        self._urls: dict[str, str] = {}

    def name(self, queue: str) -> str:
        if len(name := self._prefix + queue) > _LONGEST_NAME:
            raise ConfigurationError(
                f"an SQS queue's name has at most {_LONGEST_NAME} characters, prefix included, "
                f"and {name} has {len(name)}"
            )
        return name

    async def find(self, queue: str, *, again: bool = False) -> str:
        if again or queue not in self._urls:
            reply = await self._call(queue, "get_queue_url", QueueName=self.name(queue))
            if "QueueUrl" not in reply:
                raise ConfigurationError("what answers at the endpoint is not SQS")
            self._urls[queue] = reply["QueueUrl"]
        return self._urls[queue]

    async def call(self, queue: str, operation: str, **parameters: Any) -> dict[str, Any]:
        return await self._call(queue, operation, QueueUrl=await self.find(queue), **parameters)

    async def _call(self, queue: str, operation: str, **parameters: Any) -> dict[str, Any]:
        try:
            return await self._client.call(operation, **parameters)
        except SchemaError:
            self._urls.pop(queue, None)
            raise SchemaError(
                f"SQS has no queue {self.name(queue)}; create it with `aqueue migrate`"
            ) from None

    async def create(self, queue: str) -> bool:
        """False if it exists already. Its settings are then its owner's business."""
        try:
            await self.find(queue, again=True)
        except SchemaError:
            attributes = {"MessageRetentionPeriod": str(RETENTION)}
            await self._client.call(
                "create_queue", QueueName=self.name(queue), Attributes=attributes
            )
            return True
        return False

    async def attributes(self, queue: str) -> dict[str, str]:
        reply = await self.call(queue, "get_queue_attributes", AttributeNames=["All"])
        attributes: dict[str, str] = reply.get("Attributes", {})
        return attributes

    async def hazards(self, queue: str) -> list[str]:
        name, attributes, notes = self.name(queue), await self.attributes(queue), []
        if (retention := int(attributes.get("MessageRetentionPeriod", RETENTION))) < RETENTION:
            notes.append(
                f"the queue {name} has a retention of {retention / 86400:.3g} days, after which "
                f"SQS deletes a waiting job unrecorded; set MessageRetentionPeriod to {RETENTION}"
            )
        if attributes.get("RedrivePolicy"):
            notes.append(
                f"the queue {name} has a redrive policy, which moves jobs away unrecorded; "
                "remove it"
            )
        return notes

    async def send_all(self, operation: str, entries: Sequence[Entry]) -> None:
        """Send the entries in as few requests as will hold them, and mark each as replies come."""
        batches = list(_group(entries))
        waiting = iter(batches)

        async def send_each() -> None:
            for batch in waiting:
                await self._send_batch(operation, batch)

        await asyncio.gather(*(send_each() for _ in batches[:REQUESTS_AT_ONCE]))

    async def _send_batch(self, operation: str, batch: list[Entry]) -> None:
        listed = [{"Id": str(index), **entry.fields} for index, entry in enumerate(batch)]
        try:
            reply = await self.call(batch[0].queue, operation, Entries=listed)
        except AqueueError as error:
            for entry in batch:
                if isinstance(error, PayloadTooLargeError) and len(batch) > 1:
                    await self._send_batch(operation, [entry])  # To refuse only the large ones.
                else:
                    entry.error = error
            return
        for answer in reply.get("Successful", ()):
            batch[int(answer["Id"])].done = True
        for answer in reply.get("Failed", ()):
            entry = batch[int(answer["Id"])]
            entry.error = refusal(answer, is_ours=answer.get("SenderFault", False))
            entry.failed_alone = True
        for entry in batch:
            if not entry.done and entry.error is None:
                entry.error = TransientError("SQS left an entry of a batch unanswered")


def _group(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    filling: dict[str, list[Entry]] = {}
    for entry in entries:
        batch = filling.setdefault(entry.queue, [])
        size = entry.size + sum(other.size for other in batch)
        if batch and (len(batch) == MOST_ENTRIES or size > MOST_BYTES):
            yield batch
            batch = filling[entry.queue] = []
        batch.append(entry)
    yield from filling.values()
