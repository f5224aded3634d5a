"""Recovers abandoned jobs and expires overdue ones, by taking them over and settling them."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from aqueue.model.ids import new_token
from aqueue.model.job import FINISHED, Delivery, Status
from aqueue.model.records import MaintenanceReport
from aqueue.runtime import leases, log, reporting
from aqueue.runtime.connection import Connection
from aqueue.runtime.limiter import Limiter
from aqueue.runtime.resources import Resources
from aqueue.runtime.settler import Settler
from aqueue.support.calls import cancel_and_wait

BATCH = 100
PRUNE_BATCH = 1000


class Maintenance:
    def __init__(
        self,
        resources: Resources,
        connection: Connection,
        own_tokens: Callable[[], AbstractContextManager[Sequence[int]]] = lambda: nullcontext(()),
    ) -> None:
        """A worker never reclaims from itself: jobs under `own_tokens()` are left alone."""
        self._resources = resources
        self._connection = connection
        self._own_tokens = own_tokens
        self._settler = Settler(resources, connection, Limiter(connection))
        #: The latest run took a full batch, so more abandoned jobs may be waiting.
        self.has_more = False

    async def run_once(self, stopping: Callable[[], bool] = bool) -> MaintenanceReport:
        """Once `stopping()` is true, no further batch begins."""
        connection, setup = self._connection, self._connection.setup
        if (backend := connection.stateful) is None:
            await connection.open()  # So that success means that it was reached.
            return MaintenanceReport()  # A broker does its own recovering.
        self._resources.store()  # Nothing is taken over unless it can be recorded.

        async def take(_: bool) -> list[Delivery]:
            with self._own_tokens() as spare:
                return await backend.take_abandoned(BATCH, setup.lease, new_token(), spare)

        abandoned = await connection.persist(take)
        self.has_more = len(abandoned) == BATCH
        report = await self._settle(abandoned, "abandoned")
        while not stopping() and (
            overdue := await connection.call(backend.take_overdue, BATCH, setup.lease, new_token())
        ):
            report.expired += (await self._settle(overdue, "overdue")).expired
        if setup.retention is not None:
            before = await connection.call(backend.now) - setup.retention
            await prune(connection, before, FINISHED, stopping=stopping)
        return report

    async def _settle(self, deliveries: list[Delivery], kind: str) -> MaintenanceReport:
        if not deliveries:
            return MaintenanceReport()
        attempts = self._connection.attempts(deliveries)
        for attempt in attempts:
            attempt.must_not_run()
        # A slow store mustn't let another process take the same jobs, and record them again.
        keeper = asyncio.create_task(leases.keep_leases(self._connection, attempts))
        try:
            await self._settler.settle_and_report(attempts)
        finally:
            await cancel_and_wait(keeper)
        return reporting.tally(attempts, kind)


async def prune(
    connection: Connection,
    before: float,
    statuses: Sequence[Status],
    on_progress: Callable[[int], None] | None = None,
    stopping: Callable[[], bool] = bool,
) -> int:
    backend, total = connection.require("history"), 0
    for status in statuses:
        pruned = PRUNE_BATCH
        while pruned == PRUNE_BATCH and not stopping():
            pruned = await connection.call(backend.prune, before, status, PRUNE_BATCH)
            total += pruned
            if on_progress is not None:
                on_progress(total)
    if total:
        log.event(logging.INFO, "Pruned finished jobs", count=total)
    return total
