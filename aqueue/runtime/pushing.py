"""Pushing: concurrent single pushes share a commit, and each returns only once it is durable."""

import asyncio
import logging
from collections import Counter
from collections.abc import Sequence
from time import monotonic, time
from typing import Protocol

from aqueue.backends.base import NotStored
from aqueue.model.errors import (
    AqueueError,
    ConfigurationError,
    PayloadTooLargeError,
    TransientError,
    UnavailableError,
    UnsupportedError,
)
from aqueue.model.job import Delivery, Job
from aqueue.model.options import unpack_options
from aqueue.model.retry import Retry
from aqueue.runtime import log
from aqueue.runtime.attempt import Attempt, current
from aqueue.runtime.commits import CommitWatch
from aqueue.runtime.connection import Connection
from aqueue.runtime.handlers import Handlers, decode
from aqueue.runtime.setup import Setup
from aqueue.support.batcher import Batcher, chunks

_Waiter = tuple[Job, "asyncio.Future[str]", float]


class Pusher(Protocol):
    async def push(self, job: Job, tx: object) -> str:
        """Returns the job's id, or that of the job that holds its unique key."""

    async def push_chunk(self, jobs: Sequence[Job], tx: object) -> NotStored: ...

    async def close(self) -> None: ...


class StoringPusher:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._plain = Batcher(self._send)
        # Apart, because a unique key can wait for somebody's open transaction.
        self._unique = Batcher(self._send)
        self._commits = CommitWatch(connection)

    async def push(self, job: Job, tx: object) -> str:
        if tx is None:
            stored: asyncio.Future[str] = self._loop.create_future()
            (self._unique if job.plan.unique_slot else self._plain).add((job, stored, monotonic()))
            job_id = await stored
        else:
            answer = (await self._store([job], tx)).get(job.id, job.id)
            if not isinstance(answer, str):
                raise answer
            job_id = answer
        if log.logger.isEnabledFor(logging.INFO) and job_id == job.id:
            log.event(
                logging.INFO, "Job queued", id=job_id, name=job.plan.name, queue=job.plan.queue
            )
        return job_id

    async def push_chunk(self, jobs: Sequence[Job], tx: object) -> NotStored:
        not_stored = await self._store(jobs, tx)
        if log.logger.isEnabledFor(logging.INFO):
            counts = Counter(job.plan.queue for job in jobs if job.id not in not_stored)
            for queue, count in counts.items():
                log.event(logging.INFO, "Jobs queued", count=count, queue=queue)
        return not_stored

    async def close(self) -> None:
        await self._plain.flush()
        await self._unique.flush()
        await self._commits.close()

    async def _send(self, waiters: list[_Waiter]) -> None:
        outage: AqueueError | None = None
        try:
            for chunk in chunks(waiters, lambda waiter: len(waiter[0].args)):
                # Once the server is found away, those queued behind needn't each wait to see it.
                if outage is None:
                    outage = await self._send_chunk([each for each in chunk if not each[1].done()])
                else:
                    _refuse(chunk, outage)
        except asyncio.CancelledError:
            _refuse(waiters, UnavailableError("the event loop was shut down during the push"))
            raise

    async def _send_chunk(self, waiters: list[_Waiter]) -> AqueueError | None:
        """Returns the error if it is one that any other job would meet too."""
        if not waiters:
            return None
        # The deadline runs from the push, not from its turn.
        left = max(self._connection.timeout - (monotonic() - waiters[-1][2]), 1.0)
        try:
            not_stored = await self._store([waiter[0] for waiter in waiters], None, left)
        except (UnavailableError, ConfigurationError) as error:
            _refuse(waiters, error)
            return error
        except Exception as error:
            if len(waiters) == 1:
                _refuse(waiters, error)
                return None
            # One caller's job mustn't fail the others: halve until it is alone.
            half = len(waiters) // 2
            first = await self._send_chunk(waiters[:half])
            return await self._send_chunk(waiters[half:]) or first
        for job, stored, _ in waiters:
            if not stored.done():
                answer = not_stored.get(job.id, job.id) if not_stored else job.id
                if isinstance(answer, str):
                    stored.set_result(answer)
                else:
                    stored.set_exception(answer)
        return None

    async def _store(
        self, jobs: Sequence[Job], tx: object, seconds: float | None = None
    ) -> NotStored:
        connection, backend = self._connection, self._connection.backend

        async def push(repeated: bool) -> NotStored:
            check(connection, jobs)
            return await backend.push(jobs, repeated=repeated)

        if tx is not None and connection.setup.settings.captured_in is None:
            try:
                await connection.open()  # Tables are never made in the caller's transaction.
            except TransientError as error:
                raise TransientError(
                    f"{error}; if your transaction is what keeps aqueue from making its tables, "
                    "run `aqueue migrate` first"
                ) from None
            check(connection, jobs)
            not_stored = await backend.push_in(tx, jobs)
            self._commits.add(jobs, not_stored)
            return not_stored
        not_stored = await connection.persist(push, seconds=seconds)
        if connection.setup.wakers:
            connection.setup.wake_workers(connection.name, {job.plan.queue for job in jobs})
        return not_stored


def _refuse(waiters: list[_Waiter], error: Exception) -> None:
    for _, stored, _ in waiters:
        if not stored.done():
            stored.set_exception(error)


def check(connection: Connection, jobs: Sequence[Job]) -> None:
    """Refuse what this backend can't do, so that no option is ignored."""
    backend = connection.backend
    if connection.stateful is not None:
        return
    for plan in {id(job.plan): job.plan for job in jobs}.values():
        if plan.unique_slot:
            connection.require("unique keys")
        definition = connection.setup.definitions.get(plan.name)
        if definition is not None and definition.rules:
            connection.require("limits")
        timeout, longest = unpack_options(plan.options).timeout, backend.longest_attempt
        if isinstance(timeout, float) and longest is not None and timeout > longest:
            raise UnsupportedError(
                f"job {plan.name} has timeout={timeout:g}, but this {backend.title} lets an "
                f"attempt last {longest:g} s"
            )
    for job in jobs:
        if len(job.args) > backend.max_payload:
            raise PayloadTooLargeError(
                f"the arguments of {job.plan.name} take {len(job.args):,} bytes, and "
                f"{backend.title} takes {backend.max_payload:,}"
            )


class InlinePusher:
    """Runs each job inside its push, at once and once, and stores nothing."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._handlers = Handlers(setup, slots=1000)

    async def push(self, job: Job, tx: object) -> str:
        plan, now = job.plan, time()
        delivery = Delivery(
            0, now, None, job.id, plan.name, plan.queue, job.args, plan.options, 1, now, None
        )
        definition, options = self._setup.definitions.get(plan.name), unpack_options(plan.options)
        attempt = Attempt(delivery, definition, options, Retry(1), monotonic(), 0.0, True)
        token = current.set(attempt)
        try:
            async with self._setup.running(reuse=True):
                await self._handlers.call(attempt, *decode(attempt))
        finally:
            current.reset(token)
        return job.id

    async def push_chunk(self, jobs: Sequence[Job], tx: object) -> NotStored:
        for job in jobs:
            await self.push(job, tx)
        return {}

    async def close(self) -> None:
        self._handlers.close()
