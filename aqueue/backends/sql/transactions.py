"""Pushing inside a caller's transaction."""

from collections.abc import Mapping, Sequence

from aqueue.backends.base import NotStored
from aqueue.backends.sql.leases import SqlLeases
from aqueue.backends.sql.statements import PENDING
from aqueue.db.link import Session
from aqueue.model.job import Job
from aqueue.support.calls import persist

# Claims pass over a locked row.
_HOLD_BACK = f"SELECT id FROM aqueue_jobs WHERE id IN :ids AND {PENDING} ORDER BY id FOR SHARE"
_CLAIMABLE = "SELECT id FROM aqueue_jobs WHERE id IN :ids FOR UPDATE SKIP LOCKED"


class SqlTransactions(SqlLeases):
    async def push_in(self, tx: object, jobs: Sequence[Job]) -> NotStored:
        from aqueue.db.callers import join

        session = await join(tx, self.url)
        if not session.is_transactional:  # There is nothing to join, so this is a plain push.
            return await persist(
                lambda repeated: self.push(jobs, repeated=repeated), self.url.timeout, self.url
            )
        if not any(job.plan.unique_slot for job in jobs):
            await self.insert(session, jobs, skip_conflicts=False)
            return {}
        duplicates = await self.insert_unique(session, jobs)
        await self._hold_back(session, jobs, duplicates)
        return duplicates

    async def _hold_back(
        self, session: Session, jobs: Sequence[Job], duplicates: NotStored
    ) -> None:
        """A waiting job that stands in for a push has to see what the caller commits."""
        unsure = [job for job in jobs if job.plan.unique_waiting and job.id in duplicates]
        while unsure:
            rows = await session.fetch(_HOLD_BACK, ids=[duplicates[job.id] for job in unsure])
            held = {row[0] for row in rows}
            if not (missed := [job for job in unsure if duplicates[job.id] not in held]):
                return
            # Their stand-ins have just started, and so have most likely freed their keys.
            started = {job.id: duplicates.pop(job.id) for job in missed}
            duplicates |= await self.insert_unique(session, missed)
            unsure = [
                job for job in missed if duplicates.get(job.id) not in (None, started[job.id])
            ]

    async def announce_committed(self, queues: Mapping[str, str]) -> list[str]:
        committed = [row[0] for row in await self.link.fetch(_CLAIMABLE, ids=list(queues))]
        if committed:
            self.announce({queues[job_id] for job_id in committed})
        return committed
