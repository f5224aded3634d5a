"""Unique slots in MySQL.

A unique secondary index locks the gaps beside a duplicate at any isolation level, so one open
transaction would hold up pushes of other keys, and of none. A primary key locks only its row.

`aqueue_slots` therefore names the latest job to take each slot, and that job holds it for as long
as its own `unique_slot` says so. Claiming and settling leave the table to maintenance.
"""

from collections.abc import Collection, Sequence
from time import monotonic

from aqueue.backends.base import NotStored
from aqueue.db.link import Link, Session
from aqueue.db.mysql import MysqlSession
from aqueue.model.job import Job
from aqueue.support.calls import persist

_ENTER = "INSERT INTO aqueue_slots (slot, job_id) VALUES (:slot, :job_id) ON CONFLICT DO NOTHING"
_REPLACE = "REPLACE INTO aqueue_slots (slot, job_id) VALUES (:slot, :job_id)"
_TAKERS = "SELECT slot, job_id FROM aqueue_slots WHERE slot IN :slots"
_JOBS = "SELECT id, unique_slot FROM aqueue_jobs WHERE id IN :ids"
_PAGE = """
    SELECT slot, NOT EXISTS (SELECT 1 FROM aqueue_jobs WHERE id = job_id AND unique_slot = slot)
    FROM aqueue_slots WHERE slot > :after ORDER BY slot LIMIT :limit
"""
_PAGE_ROWS = 1000
_SWEEP_SHARE = 0.1  # Of the call's deadline.


class Slots:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._swept_to = ""

    async def take(self, session: Session, jobs: Sequence[Job]) -> NotStored:
        """Lock the jobs' slots and take the free ones. Returns the holder for each duplicate."""
        wanted = {job.plan.unique_slot: job.id for job in reversed(jobs) if job.plan.unique_slot}
        if not wanted:
            return {}
        slots = sorted(wanted)
        await session.execute_many(_ENTER, [{"slot": key, "job_id": wanted[key]} for key in slots])
        rows = await session.fetch(f"{_TAKERS} FOR UPDATE", slots=slots)
        takers = {slot: job_id for slot, job_id in rows if job_id != wanted[slot]}
        held = await self._still_held(session, takers)
        if free := [{"slot": key, "job_id": wanted[key]} for key in takers if key not in held]:
            await session.execute_many(_REPLACE, free)
        holders = wanted | held
        return {
            job.id: holders[slot]
            for job in jobs
            if (slot := job.plan.unique_slot) and holders[slot] != job.id
        }

    async def holders(self, session: Session, jobs: Sequence[Job]) -> dict[str | None, str]:
        if not (slots := [job.plan.unique_slot for job in jobs if job.plan.unique_slot]):
            return {}
        takers = {row[0]: row[1] for row in await session.fetch(_TAKERS, slots=slots)}
        return dict((await self._still_held(session, takers)).items())

    async def sweep(self) -> None:
        """Drop the rows of free slots, carrying on from where the last sweep ran out of time."""
        end = monotonic() + self._link.url.timeout * _SWEEP_SHARE
        while monotonic() < end:
            rows = await self._link.fetch(_PAGE, after=self._swept_to, limit=_PAGE_ROWS)
            if free := [slot for slot, is_free in rows if is_free]:
                await self._drop(free)
            self._swept_to = rows[-1][0] if len(rows) == _PAGE_ROWS else ""
            if not self._swept_to:
                return

    async def _drop(self, slots: list[str]) -> None:
        async def drop(session: Session) -> None:
            rows = await session.fetch(f"{_TAKERS} FOR UPDATE SKIP LOCKED", slots=slots)
            takers = {row[0]: row[1] for row in rows}
            if free := list(takers.keys() - await self._still_held(session, takers)):
                await session.execute("DELETE FROM aqueue_slots WHERE slot IN :free", free=free)

        await self._link.transact(drop)

    async def _still_held(self, session: Session, takers: dict[str, str]) -> dict[str, str]:
        slots = await self._slots_of(session, takers.values()) if takers else {}
        return {slot: job_id for slot, job_id in takers.items() if slots.get(job_id) == slot}

    async def _slots_of(self, session: Session, jobs: Collection[str]) -> dict[str, str | None]:
        ids = list(jobs)
        rows = list(await session.fetch(_JOBS, ids=ids))
        if not isinstance(session, MysqlSession):
            # A caller's transaction may read an old snapshot, and a locking read there would stall
            # the worker that runs the job. So committed jobs are read on aqueue's own link. The
            # rest are either the caller's own, or were deleted since its snapshot.
            url = self._link.url
            committed = await persist(lambda _: self._link.fetch(_JOBS, ids=ids), url.timeout, url)
            seen, rows = rows, list(committed)
            if rest := list({row[0] for row in seen} - {row[0] for row in rows}):
                rows += await session.fetch(f"{_JOBS} FOR SHARE", ids=rest)
        return {row[0]: row[1] for row in rows}
