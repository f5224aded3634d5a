"""Waiting for jobs to finish. All who wait on one connection share their look-ups."""

import asyncio

from aqueue.model.errors import (
    JobFailedError,
    JobNotFoundError,
    ResultTimeoutError,
    UnavailableError,
)
from aqueue.model.job import FINISHED, StoredJob
from aqueue.runtime.connection import Connection
from aqueue.support.batcher import Batcher, chunks
from aqueue.support.calls import pauses

_Lookup = tuple[str, "asyncio.Future[StoredJob | None]"]


class Results:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._backend = connection.require("results")
        self._lookups = Batcher(self._look_up)

    async def wait(self, job_id: str, timeout: float | None) -> bytes | None:
        """The packed return value. Even with a timeout of 0, the job is looked at once."""
        job = await self._get(job_id)
        try:
            async with asyncio.timeout(timeout):
                waits = pauses(0.004, 0.5)
                while job is not None and job.status not in FINISHED:
                    await asyncio.sleep(next(waits))
                    try:
                        job = await self._get(job_id)
                    except UnavailableError:
                        continue
        except TimeoutError:
            raise ResultTimeoutError(f"job {job_id} did not finish in {timeout:g} s") from None
        if job is None:
            raise JobNotFoundError(
                f"there is no job {job_id}; it was pruned or deleted, or its push isn't committed"
            )
        if job.status != "completed" or job.error is not None:
            reason = f": {job.error}" if job.error and job.status != "cancelled" else ""
            raise JobFailedError(f"job {job.name} {job_id} ended as {job.status}{reason}")
        return job.result

    async def _get(self, job_id: str) -> StoredJob | None:
        found: asyncio.Future[StoredJob | None] = asyncio.get_running_loop().create_future()
        self._lookups.add((job_id, found))
        return await found

    async def _look_up(self, lookups: list[_Lookup]) -> None:
        for chunk in chunks(lookups, lambda _: 0):
            failure, jobs = None, {}
            try:
                stored = await self._connection.call(self._backend.get, [each[0] for each in chunk])
                jobs = {job.id: job for job in stored}
            except Exception as error:
                failure = error
            for job_id, found in chunk:
                if found.done():
                    continue
                if failure is None:
                    found.set_result(jobs.get(job_id))
                else:
                    found.set_exception(failure)
