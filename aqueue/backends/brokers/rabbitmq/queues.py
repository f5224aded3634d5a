"""The queues that hold one job queue: itself, and beside it one for each length of delay.

A message expires only at the head of its queue, so each delay queue has one fixed time to live,
after which the server moves the message to the job queue.
"""

from bisect import bisect_left
from typing import Any

from aqueue.backends.brokers.rabbitmq.link import Link, MissingQueueError, PreconditionError
from aqueue.model.errors import ConfigurationError, SchemaError

#: In seconds, up to 12 days. A longer delay takes several hops.
DELAYS = (0.05, 0.25, *(4.0**power for power in range(11)))
#: How much later than asked a job may be, to save it a hop.
_SLACK = 0.2
#: An attempt's 12 hours, and one for its wait in the worker and for settling it.
_CONSUMER_TIMEOUT_MS = 13 * 3600 * 1000


def next_hop(seconds: float) -> float:
    index = bisect_left(DELAYS, seconds)
    if index < len(DELAYS) and DELAYS[index] - seconds <= _SLACK:
        return DELAYS[index]
    return DELAYS[index - 1]


def delay_queue(name: str, delay: float) -> str:
    return f"{name}.delay.{round(delay * 1000)}ms" if delay else name


def _arguments(name: str, delay: float, version: tuple[int, ...]) -> dict[str, Any]:
    # Without `reject-publish`, a policy's length limit would drop the oldest jobs.
    arguments: dict[str, Any] = {"x-queue-type": "quorum", "x-overflow": "reject-publish"}
    if delay:
        return arguments | {
            "x-message-ttl": round(delay * 1000),
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": name,
            "x-dead-letter-strategy": "at-least-once",
        }
    if version >= (3, 12):
        arguments["x-consumer-timeout"] = _CONSUMER_TIMEOUT_MS
    if version >= (4, 0):  # No limit. On 3.x it would drop a message at its first return.
        arguments["x-delivery-limit"] = -1
    return arguments


async def count(link: Link, name: str) -> int | None:
    """The messages that are ready, or None if there is no such queue."""
    try:
        declared = await link.aside(lambda channel: channel.queue_declare(name, passive=True))
    except MissingQueueError:
        return None
    return declared.message_count or 0


async def declare(link: Link, name: str, delay: float, *, create: bool) -> str | None:
    """Make sure the queue exists. If it differs from what aqueue makes, return how."""
    queue, arguments = delay_queue(name, delay), _arguments(name, delay, link.version)
    if not create and await count(link, queue) is None:
        raise SchemaError(f"{link.url} has no queue {queue}; run `aqueue migrate`")
    try:
        await link.aside(
            lambda channel: channel.queue_declare(queue, durable=True, arguments=arguments)
        )
    except PreconditionError as error:
        return str(error)
    except ConfigurationError as error:  # No privilege to declare.
        if create and await count(link, queue) is None:
            raise SchemaError(f"{error}; run `aqueue migrate` as a user who may") from None
    return None
