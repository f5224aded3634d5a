"""Keeps a crew's slots full."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic

from aqueue.model.errors import UnavailableError
from aqueue.runtime.connection import Connection
from aqueue.runtime.crew import Crew
from aqueue.runtime.manual import take_turns
from aqueue.support.calls import pauses


class Fetcher:
    def __init__(
        self,
        connection: Connection,
        crew: Crew,
        queues: Sequence[str],
        *,
        fair: bool,
        max_jobs: int | None,
        until_empty: bool,
    ) -> None:
        self._connection = connection
        self._crew = crew
        self._queues = list(queues)
        self._fair = fair and len(queues) > 1
        self._max_jobs = max_jobs
        self._until_empty = until_empty
        self._stopped = False
        crew.wake_when_idle = until_empty
        #: While other services may still make jobs ready, an empty queue isn't final.
        self.is_settled: Callable[[], bool] = lambda: True

    def stop(self) -> None:
        """A claim that is under way still returns: dropping it would strand its jobs."""
        self._stopped = True
        self._crew.wake.set()
        self._crew.changed.set()

    async def run(self) -> str | None:
        """Claim until stopped. Returns the reason if it ended by itself."""
        crew, connection = self._crew, self._connection
        waits = pauses(0.05, 2.0)
        while not self._stopped and crew.error is None:
            limit = crew.room
            if self._max_jobs is not None:
                if crew.slots.started >= self._max_jobs:
                    return "max_jobs"
                limit = min(limit, self._max_jobs - crew.slots.started - crew.waiting)
            if limit <= 0:
                await crew.changed.wait()
                continue
            could_end = self._until_empty and not crew.held and self._is_quiet()
            crew.wake.clear()
            try:
                claimed = await crew.claim(tuple(self._queues), limit, certain=could_end)
            except UnavailableError as error:
                connection.note_outage(error)
                await crew.wake.wait(next(waits))
                continue
            if connection.note_recovery():
                waits = pauses(0.05, 2.0)
            if not claimed.deliveries and could_end:
                return "until_empty"
            if self._fair:
                take_turns(self._queues, {delivery.queue for delivery in claimed.deliveries})
            if len(claimed.deliveries) < limit and not self._stopped:
                await self._wait_for_work(claimed.next_due_in)
        return None

    async def watch(self) -> None:
        """Keep the backend's wake-ups coming. Polling covers the gaps."""
        backend, crew, queues = self._connection.backend, self._crew, tuple(self._queues)
        waits = pauses(0.05, 2.0)
        while True:
            began = monotonic()
            try:
                await backend.watch(queues, crew.slots.size, crew.wake.set)
            except UnavailableError:
                crew.wake.set()  # The claim finds out whether it is an outage.
            if monotonic() - began > 10:
                waits = pauses(0.05, 2.0)
            await asyncio.sleep(next(waits))

    def _is_quiet(self) -> bool:
        return self.is_settled() and monotonic() >= self._crew.expects_jobs_at

    async def _wait_for_work(self, next_due_in: float | None) -> None:
        crew, seconds = self._crew, self._connection.backend.poll_interval
        if next_due_in is not None:
            seconds = min(seconds, max(next_due_in, 0.001))
        if self._until_empty and not crew.held and self.is_settled():
            seconds = min(seconds, max(crew.expects_jobs_at - monotonic(), 0))
        await crew.wake.wait(seconds)
