"""Wakes workers once a caller's transaction has committed.

Nothing tells aqueue of that commit, and a notification inside it would make the server take such
commits one at a time. So aqueue looks for the jobs, ever less often, and for a while only.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from contextvars import Context
from time import monotonic

from aqueue.backends.base import NotStored
from aqueue.model.errors import AqueueError
from aqueue.model.job import Job
from aqueue.runtime.connection import Connection
from aqueue.support.calls import Signal, cancel_and_wait

_MOST_JOBS = 1000
_LONGEST_WATCH = 30.0
_SHORTEST_PAUSE = 0.003
_LONGEST_PAUSE = 0.25
_LOOK_SECONDS = 1.0


class CommitWatch:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        #: By job id, oldest first: its queue, and when it was pushed.
        self._watched: dict[str, tuple[str, float]] = {}
        self._added = Signal()
        self._task: asyncio.Task[None] | None = None

    def add(self, jobs: Sequence[Job], duplicates: NotStored) -> None:
        if not (self._connection.backend.announces or self._connection.setup.wakers):
            return
        # One job stands for its queue, and a new one is surer than a duplicate's stand-in.
        chosen = {job.plan.queue: str(duplicates[job.id]) for job in jobs if job.id in duplicates}
        chosen |= {job.plan.queue: job.id for job in jobs if job.id not in duplicates}
        for queue, job_id in chosen.items():
            self._watched.pop(job_id, None)
            self._watched[job_id] = queue, monotonic()
        while len(self._watched) > _MOST_JOBS:
            del self._watched[next(iter(self._watched))]
        self._added.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._watch(), context=Context())

    async def close(self) -> None:
        await cancel_and_wait(self._task)
        if self._watched:
            await self._look()

    async def _watch(self) -> None:
        while self._watched:
            self._added.clear()
            _, newest = next(reversed(self._watched.values()))
            await self._added.wait(min((monotonic() - newest) / 4, _LONGEST_PAUSE))
            await asyncio.sleep(_SHORTEST_PAUSE)
            await self._look()

    async def _look(self) -> None:
        connection, oldest = self._connection, monotonic() - _LONGEST_WATCH
        queues = {job_id: queue for job_id, (queue, _) in self._watched.items()}
        with suppress(AqueueError, TimeoutError):  # Workers also poll.
            async with asyncio.timeout(_LOOK_SECONDS):
                committed = await connection.backend.announce_committed(queues)
            connection.setup.wake_workers(connection.name, {queues[each] for each in committed})
            for job_id in committed:
                self._watched.pop(job_id, None)
        self._watched = {key: entry for key, entry in self._watched.items() if entry[1] > oldest}
