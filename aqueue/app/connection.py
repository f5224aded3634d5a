"""What can be done on one connection. `JobQueue` is this, for the bound one."""

import logging
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeVar, Unpack

import msgspec

from aqueue.app.bulk import BulkPush
from aqueue.app.failed import FailedJobs
from aqueue.app.inspection import Inspection
from aqueue.app.jobs import JobRef, PreparedJob, make_route
from aqueue.model.codec import encode_untyped
from aqueue.model.durations import to_timestamp
from aqueue.model.errors import UndecodableJobError
from aqueue.model.ids import normal_id
from aqueue.model.job import FINISHED, to_status
from aqueue.model.names import check_count, check_name, check_queue
from aqueue.model.options import PushOptions, override
from aqueue.model.records import MaintenanceReport
from aqueue.runtime import log, maintenance
from aqueue.runtime.definition import Definition
from aqueue.runtime.loops import PerLoop
from aqueue.runtime.manual import Claim, Manual, take_turns
from aqueue.runtime.setup import Setup

R = TypeVar("R")


class QueueConnection(Inspection):
    def __init__(self, setup: Setup, loops: PerLoop, name: str | None) -> None:
        super().__init__(setup, loops, name)
        self.failed = FailedJobs(setup, loops, name)
        self._turns: list[str] = []

    # Pushing

    async def push(
        self, name: str, args: Mapping[str, Any] | str | None = None, **options: Unpack[PushOptions]
    ) -> JobRef[Any]:
        """Push a job by name, whether or not its code is here. `args` may also be JSON text."""
        definition = self._setup.definitions.get(check_name(name))
        base = PushOptions() if definition is None else definition.options
        if self._name is not None:
            base = override(base, {"connection": self._name})
        route = make_route(self._loops, name, definition, override(base, options))
        return await route.push(_encode(definition, {} if args is None else args))

    async def push_many(
        self, jobs: Iterable[PreparedJob[R]] | AsyncIterable[PreparedJob[R]], *, tx: object = None
    ) -> list[JobRef[R]]:
        """Push a stream of `job.prepare(...)` in chunks, and return their refs in order.

        If it fails after some were stored, `PartialPushError.stored` says which.
        """
        return await BulkPush(self._loops, self._name, tx).run(jobs)

    # Upkeep

    async def maintain(self) -> MaintenanceReport:
        """Recover up to 100 attempts whose lease ended, and expire every overdue job."""
        return await maintenance.Maintenance(self._loops.get(), self._connection()).run_once()

    async def prune(
        self,
        before: datetime,
        statuses: Iterable[str] = ("completed",),
        *,
        on_progress: Callable[[int], None] | None = None,
    ) -> int:
        """Delete the history of jobs that finished before then, and count them."""
        typed = [statuses] if isinstance(statuses, str) else statuses
        chosen = list(dict.fromkeys(to_status(status, FINISHED) for status in typed))
        if not chosen:
            raise ValueError(f"statuses is empty; choose from {', '.join(FINISHED)}")
        moment = to_timestamp(before, "before")
        return await maintenance.prune(self._connection(), moment, chosen, on_progress)

    async def clear(self, queue: str) -> int:
        """Drop the jobs that wait in `queue`, recording nothing, and count them."""
        connection, batch = self._connection(), maintenance.PRUNE_BATCH
        total, cleared = 0, batch
        while cleared == batch:
            cleared = await connection.call(connection.backend.clear, check_queue(queue), batch)
            total += cleared
        if not connection.backend.clears_delayed:
            log.event(logging.WARNING, "Delayed jobs remain", queue=queue, cleared=total)
        return total

    # Control

    async def cancel(self, job_id: str) -> bool:
        """Stop a waiting or running job. False if it had already finished, or is unknown."""
        connection, normal = self._connection(), normal_id(job_id)
        backend = connection.require("cancelling")
        return normal is not None and await connection.call(backend.cancel, normal)

    async def pause(self, queue: str) -> None:
        """Let no worker claim from `queue`. Running jobs go on, and so do pushes."""
        await self._set_paused(queue, True)

    async def resume(self, queue: str) -> None:
        await self._set_paused(queue, False)
        self._setup.wake_workers(self._name, [queue])

    async def _set_paused(self, queue: str, paused: bool) -> None:
        connection = self._connection()
        await connection.call(connection.require("pausing").set_paused, check_queue(queue), paused)

    # A loop of one's own

    async def process_next(self, queue: str | None = None) -> bool:
        """Run one attempt, if a job is ready."""
        return await self._manual(self._name).process(self._queues(queue), 1) > 0

    async def process_jobs(self, limit: int = 10, queue: str | None = None) -> int:
        """Run maintenance once, then up to `limit` attempts in turn. Returns how many ran."""
        check_count(limit, "limit", least=0)
        queues = self._queues(queue)
        await self.maintain()
        return await self._manual(self._name).process(queues, limit)

    async def claim(self, queue: str | None = None) -> Claim | None:
        """Take one ready job under a lease, to be run by the caller."""
        queues = self._queues(queue)
        claim = await self._manual(self._name).claim(queues)
        if claim is not None:
            take_turns(queues, {claim.queue})
        return claim

    async def complete(self, claim: Claim) -> bool:
        """False if the job is no longer the caller's."""
        return await self._holder(claim).settle(claim, None)

    async def fail(self, claim: Claim, error: BaseException | str) -> bool:
        """Fail the attempt as if its handler had raised `error`. False if it is no longer owned."""
        failure = error if isinstance(error, BaseException) else Exception(error)
        return await self._holder(claim).settle(claim, failure)

    async def renew(self, claim: Claim) -> Claim | None:
        """Extend the lease. None if the job was reclaimed or settled."""
        return claim if await self._holder(claim).renew(claim) else None

    def _holder(self, claim: Claim) -> Manual:
        if not isinstance(claim, Claim):
            raise TypeError(f"this takes what claim() returned, not {type(claim).__name__}")
        return self._manual(claim._connection)

    def _manual(self, name: str | None) -> Manual:
        resources = self._loops.get()
        return Manual(resources, resources.connection(name))

    def _queues(self, queue: str | None) -> list[str]:
        if queue is not None:
            return [check_queue(queue)]
        self._turns += [name for name in self._setup.queues() if name not in self._turns]
        return self._turns


def _encode(definition: Definition | None, args: Mapping[str, Any] | str) -> bytes:
    if isinstance(args, str):
        try:
            text = args.encode()
            args = msgspec.json.decode(text, type=dict[str, Any])
            if definition is not None:
                args = definition.codec.decode(text)
        except UndecodableJobError as error:
            raise ValueError(str(error)) from None
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise ValueError(f"the arguments must be a JSON object: {error}") from None
    if not isinstance(args, Mapping):
        raise TypeError(f"args maps parameter names to values; it can't be {type(args).__name__}")
    return encode_untyped(args) if definition is None else definition.codec.encode((), dict(args))
