"""A job's life in a table: push, claim, renew, settle, take over."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from aqueue.backends.base import Claimed, ClaimRequest, NotStored, StatefulBackend
from aqueue.backends.sql.marks import SqlMarks
from aqueue.backends.sql.statements import (
    CLAIM,
    CLAIM_ORDER,
    DELIVERY,
    IN_TIME,
    LEASED,
    Change,
    Ending,
    Indexes,
    are_alike,
    end_lease,
    ending,
)
from aqueue.db import create_link, schema
from aqueue.db.link import Row, Session, Work, clock
from aqueue.model.errors import TransientError
from aqueue.model.job import Delivery, Job, Outcome
from aqueue.support.urls import Url

T = TypeVar("T")

_PICK = f"""
    SELECT {DELIVERY.format(attempt="attempts + 1")} FROM aqueue_jobs
    WHERE state = 'ready' AND queue = :queue AND {IN_TIME}
        AND NOT EXISTS (SELECT 1 FROM aqueue_paused WHERE queue = :queue)
    ORDER BY {CLAIM_ORDER} LIMIT :limit FOR UPDATE SKIP LOCKED
"""
_END_LEASE = f"""
    UPDATE aqueue_jobs SET {end_lease(":")} WHERE id IN :ids AND token = :token AND {LEASED}
"""
# Future jobs wait outside the ready index, so that no claim has to step over them.
DUE = """
    SELECT id FROM aqueue_jobs WHERE state = 'scheduled' AND run_at <= :now
    ORDER BY run_at LIMIT 1000 FOR UPDATE SKIP LOCKED
"""
NEXT_DUE = "SELECT min(run_at) FROM aqueue_jobs WHERE state = 'scheduled'"


class SqlLeases(StatefulBackend):
    indexes = Indexes()

    def __init__(self, url: Url, *, create: bool) -> None:
        super().__init__(url, create=create)
        self.link = create_link(url)
        self.marks = SqlMarks(self.link, create=create)

    async def open(self) -> None:
        await schema.ensure(self.link, "jobs", create=self.create)

    async def close(self) -> None:
        await self.link.close()

    async def migrate(self, queues: Sequence[str]) -> list[str]:
        return [await schema.migrate(self.link, "jobs"), await schema.migrate(self.link, "marks")]

    async def now(self) -> float:
        return await self.link.run(clock)

    # What a dialect provides, or may do better

    @abstractmethod
    async def insert(self, session: Session, jobs: Sequence[Job], *, skip_conflicts: bool) -> None:
        """With `skip_conflicts`, leave out each job whose id or unique slot is taken."""

    def announce(self, queues: Iterable[str] | None) -> None:
        """Wake the workers of `queues` (None: all). Called after the commit."""

    async def write(self, work: Work[T], *, alike: bool) -> T:
        """Run one `insert`, or the ending of leases: writes that need no common transaction.

        `alike` says that the jobs share a plan, or a token and a change.
        """
        return await self.link.run(work)

    async def lock_first(
        self, session: Session, columns: str, which: str, **values: Any
    ) -> Sequence[Row]:
        """Lock and read up to `limit` jobs that nobody has locked. `which` includes their order."""
        return await session.fetch(
            f"SELECT {columns} FROM aqueue_jobs WHERE {which} LIMIT :limit FOR UPDATE SKIP LOCKED",
            **values,
        )

    async def end_leases(self, session: Session, endings: Sequence[Ending]) -> int:
        """Apply each change where the token still holds the job, and count those."""
        groups: dict[tuple[int, Change], list[str]] = defaultdict(list)
        for job_id, token, change in endings:
            groups[token, change].append(job_id)
        changed = 0
        for (token, change), ids in groups.items():
            changed += await session.execute(_END_LEASE, ids=ids, token=token, **change._asdict())
        return changed

    # Pushing

    async def push(self, jobs: Sequence[Job], *, repeated: bool) -> NotStored:
        duplicates: NotStored = {}
        if any(job.plan.unique_slot for job in jobs):
            duplicates = await self.link.transact(lambda session: self.insert_unique(session, jobs))
        else:
            await self.write(
                lambda session: self.insert(session, jobs, skip_conflicts=repeated),
                alike=all(job.plan is jobs[0].plan for job in jobs),
            )
        self.announce({job.plan.queue for job in jobs})
        return duplicates

    async def insert_unique(self, session: Session, jobs: Sequence[Job]) -> NotStored:
        """Insert, and find out which job holds the slot of each one that was left out."""
        duplicates: NotStored = {}
        for _ in range(20):
            await self.insert(session, jobs, skip_conflicts=True)
            keyed = [job for job in jobs if job.plan.unique_slot]
            holders = await self.slot_holders(session, keyed)
            jobs = []
            for job in keyed:
                holder = holders.get(job.plan.unique_slot)
                if holder is None:
                    jobs.append(job)
                elif holder != job.id:
                    duplicates[job.id] = holder
            if jobs:  # Their slots were freed just now, or they were stored by an earlier try.
                stored = await self._tokens(session, [job.id for job in jobs])
                jobs = [job for job in jobs if job.id not in stored]
            if not jobs:
                return duplicates
        raise TransientError(f"{self.url}: a unique key is taken, by a job that can't be seen")

    async def slot_holders(self, session: Session, jobs: Sequence[Job]) -> dict[str | None, str]:
        slots = [job.plan.unique_slot for job in jobs if job.plan.unique_slot]
        if not slots:
            return {}
        rows = await session.fetch(
            "SELECT unique_slot, id FROM aqueue_jobs WHERE unique_slot IN :slots", slots=slots
        )
        return {row[0]: row[1] for row in rows}

    async def requeue(self, jobs: Sequence[Job]) -> dict[str, str]:
        async def replace(session: Session) -> dict[str, str]:
            rows = await session.fetch(
                "SELECT id, state FROM aqueue_jobs WHERE id IN :ids ORDER BY id FOR UPDATE",
                ids=[job.id for job in jobs],
            )
            refused = {row[0]: "the job is in progress" for row in rows if row[1] == "in_progress"}
            holders = await self.slot_holders(session, jobs)
            for job in jobs:
                if job.plan.unique_slot and job.id not in refused:
                    holder = holders.setdefault(job.plan.unique_slot, job.id)
                    if holder != job.id:
                        refused[job.id] = f"its unique key is taken by job {holder}"
            if old := [row[0] for row in rows if row[0] not in refused]:
                await session.execute("DELETE FROM aqueue_jobs WHERE id IN :ids", ids=old)
            accepted = [job for job in jobs if job.id not in refused]
            if accepted and await self.insert_unique(session, accepted):
                raise TransientError(f"{self.url}: a unique key was taken during the retry")
            return refused

        refused = await self.link.transact(replace)
        self.announce({job.plan.queue for job in jobs})
        return refused

    # Claiming

    async def claim(self, request: ClaimRequest) -> Claimed:
        async def pick_and_lease(session: Session) -> Claimed:
            now, next_due = (await session.fetch(f"SELECT :now, ({NEXT_DUE})"))[0]
            if next_due is not None and next_due <= now:
                await self.promote(session)
            token, retry = request.token, request.worker_retry
            deliveries: list[Delivery] = []
            for queue in request.queues:
                if len(deliveries) < request.limit:
                    rows = await session.fetch(
                        _PICK, queue=queue, limit=request.limit - len(deliveries)
                    )
                    deliveries += [Delivery(token, now, retry, *row) for row in rows]
            if deliveries:
                await session.execute(
                    f"UPDATE aqueue_jobs SET {CLAIM} WHERE id IN :ids",
                    ids=[delivery.id for delivery in deliveries],
                    token=token,
                    lease=request.lease,
                    worker_retry=retry,
                )
            return Claimed(deliveries, None if next_due is None else next_due - now)

        return await self.link.transact(pick_and_lease)

    async def promote(self, session: Session) -> None:
        run_at = self.indexes.run_at
        which = f"state = 'scheduled'{self.indexes.timed} AND {run_at} <= :now ORDER BY {run_at}"
        if due := await self.lock_first(session, "id", which, limit=1000):
            await session.execute(
                "UPDATE aqueue_jobs SET state = 'ready' WHERE id IN :ids",
                ids=[row[0] for row in due],
            )

    async def take_abandoned(
        self, limit: int, lease: float, token: int, spare: Sequence[int]
    ) -> list[Delivery]:
        which = (
            f"state = 'in_progress'{self.indexes.timed} AND {self.indexes.lease_until} <= :now "
            f"AND NOT (token IN :spare) ORDER BY {self.indexes.lease_until}"
        )
        taken = await self._take(which, lease, token, limit=limit, spare=[token, *spare])
        for delivery in taken:
            delivery.kind = "abandoned"
        return taken

    async def take_overdue(self, limit: int, lease: float, token: int) -> list[Delivery]:
        taken = await self._take(self.indexes.overdue, lease, token, limit=limit)
        for delivery in taken:
            delivery.kind = "overdue"
        return taken

    async def _take(self, which: str, lease: float, token: int, **values: Any) -> list[Delivery]:
        async def take(session: Session) -> list[Delivery]:
            columns = f":now, worker_retry, {DELIVERY.format(attempt='attempts')}"
            rows = await self.lock_first(session, columns, which, **values)
            deliveries = [Delivery(token, *row) for row in rows]
            if deliveries:
                await session.execute(
                    "UPDATE aqueue_jobs SET state = 'in_progress', token = :token, "
                    "lease_until = :now + :lease WHERE id IN :ids",
                    ids=[delivery.id for delivery in deliveries],
                    token=token,
                    lease=lease,
                )
            return deliveries

        return await self.link.transact(take)

    # Holding and settling

    async def renew(self, deliveries: Sequence[Delivery], lease: float) -> list[Delivery]:
        async def extend(session: Session) -> list[Delivery]:
            rows = await session.fetch(
                f"SELECT id, token FROM aqueue_jobs WHERE id IN :ids AND {LEASED} "
                "ORDER BY id FOR UPDATE",
                ids=[delivery.id for delivery in deliveries],
            )
            tokens = {row[0]: row[1] for row in rows}
            if owned := [each.id for each in deliveries if tokens.get(each.id) == each.token]:
                await session.execute(
                    "UPDATE aqueue_jobs SET lease_until = CASE WHEN lease_until > :now + :lease "
                    "THEN lease_until ELSE :now + :lease END WHERE id IN :ids",
                    ids=owned,
                    lease=lease,
                )
            return [each for each in deliveries if tokens.get(each.id) != each.token]

        return await self.link.transact(extend)

    async def settle(
        self, outcomes: Sequence[Outcome], *, keep_completed: bool, repeated: bool
    ) -> list[Outcome]:
        kept, dropped = outcomes, []
        if not keep_completed:
            kept = [outcome for outcome in outcomes if outcome.status != "completed"]
            dropped = [outcome for outcome in outcomes if outcome.status == "completed"]
        endings = sorted(map(ending, kept), key=lambda each: each[0])  # As `renew` locks them.

        async def store(session: Session) -> list[Outcome]:
            lost = await self._delete(session, dropped, repeated)
            if endings and await self.end_leases(session, endings) < len(endings):
                tokens = await self._tokens(session, [each[0] for each in endings])
                lost += [
                    each for each in kept if tokens.get(each.delivery.id) != each.delivery.token
                ]
            return lost

        lost = await self.write(store, alike=not dropped and are_alike(endings))
        if queues := {each.delivery.queue for each in outcomes if each.status == "pending"}:
            self.announce(queues)
        return lost

    async def _delete(
        self, session: Session, outcomes: Sequence[Outcome], repeated: bool
    ) -> list[Outcome]:
        groups: dict[int, list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            groups[outcome.delivery.token].append(outcome)
        lost = []
        for token, group in groups.items():
            ids = [outcome.delivery.id for outcome in group]
            deleted = await session.execute(
                f"DELETE FROM aqueue_jobs WHERE id IN :ids AND token = :token AND {LEASED}",
                ids=ids,
                token=token,
            )
            if deleted == 0 and not repeated:
                lost += group
            elif deleted < len(group):  # A job that is gone was completed, whoever did it.
                remaining = await self._tokens(session, ids)
                lost += [outcome for outcome in group if outcome.delivery.id in remaining]
        return lost

    async def _tokens(self, session: Session, ids: Sequence[str]) -> dict[str, int | None]:
        rows = await session.fetch("SELECT id, token FROM aqueue_jobs WHERE id IN :ids", ids=ids)
        return {row[0]: row[1] for row in rows}
