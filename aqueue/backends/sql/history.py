"""Looking at jobs in a table, and deleting old ones."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from aqueue.backends.sql.leases import SqlLeases
from aqueue.backends.sql.statements import CLAIM_ORDER, IN_TIME, where
from aqueue.db.link import Row, Session, clock
from aqueue.model.job import FINISHED, Status, StoredJob
from aqueue.model.records import Stats
from aqueue.support.batcher import chunks

#: In the order of `StoredJob`'s fields.
_STORED = """
    id, name, queue,
    CASE WHEN state IN ('ready', 'scheduled', 'held') THEN 'pending' ELSE state END,
    attempts, args, options, worker_retry, error, result, progress,
    run_at, expires_at, created_at, finished_at
"""
_UNPAUSED = "queue NOT IN (SELECT queue FROM aqueue_paused)"
_PENDING_STATES = ("ready", "scheduled", "held")


class SqlHistory(SqlLeases):
    async def get(self, ids: Sequence[str]) -> list[StoredJob]:
        rows = await self.link.fetch(f"SELECT {_STORED} FROM aqueue_jobs WHERE id IN :ids", ids=ids)
        return [StoredJob(*row) for row in rows]

    async def ready(self, queue: str | None, limit: int) -> list[StoredJob]:
        def first(state: str) -> str:
            order = self.indexes.claim_order if state == "ready" else CLAIM_ORDER
            return f"""SELECT * FROM (
                SELECT id, priority, run_at FROM aqueue_jobs
                WHERE {self._in_state(state, queue)} AND {self._claimable()} AND {_UNPAUSED}
                ORDER BY {order} LIMIT :limit
            ) AS {state}_jobs"""

        rows = await self.link.fetch(
            f"{first('ready')} UNION ALL {first('scheduled')} ORDER BY {CLAIM_ORDER} LIMIT :limit",
            queue=queue,
            limit=limit,
        )
        return await self._in_order(rows)

    async def history(
        self, status: Status, queue: str | None, name: str | None, limit: int
    ) -> list[StoredJob]:
        indexes = self.indexes
        if status == "pending":
            orders = {
                "ready": f"{indexes.queue}, {indexes.claim_order}",
                "scheduled": indexes.run_at,
                "held": f"{indexes.gate}, {indexes.claim_order}",
            }
        else:
            running = status == "in_progress"
            orders = {status: indexes.lease_until if running else indexes.newest_first}
        rows: list[Row] = []
        for state, order in orders.items():
            which = self._in_state(state, queue) + where(name=name)
            # The ids first: MySQL then reads only its index for the jobs that a filter drops.
            rows += await self.link.fetch(
                f"SELECT id FROM aqueue_jobs WHERE {which} ORDER BY {order} LIMIT :limit",
                queue=queue,
                name=name,
                limit=limit - len(rows),
            )
        return [job for job in await self._in_order(rows) if job.status == status]

    async def counts(self, queues: Sequence[str], *, only: bool) -> dict[str, Stats]:
        return await self._count(queues, only, FINISHED)

    async def backlog(self, queues: Sequence[str]) -> dict[str, Stats]:
        return await self._count(queues, False, ())

    async def _count(
        self, queues: Sequence[str], only: bool, finished: Sequence[Status]
    ) -> dict[str, Stats]:
        chosen = " AND queue IN :queues" if only else ""
        claimable = (
            f"CASE WHEN {self._claimable()} AND state <> 'held' AND {_UNPAUSED} "
            f"THEN {self.indexes.run_at} END"
        )
        parts = [
            f"SELECT queue, 'pending', count(*), count({claimable}), min({claimable}) "
            f"FROM aqueue_jobs WHERE state = '{state}'{chosen} GROUP BY queue"
            for state in _PENDING_STATES
        ] + [
            f"SELECT queue, '{state}', count(*), 0, NULL FROM aqueue_jobs "
            f"WHERE {self._in_state(state)}{chosen} GROUP BY queue"
            for state in ("in_progress", *finished)
        ]

        async def count(session: Session) -> dict[str, Stats]:
            # One statement is one snapshot, so a job that moves meanwhile is counted once.
            rows = await session.fetch(" UNION ALL ".join(parts), queues=queues)
            now = await clock(session)
            totals: dict[str, Counter[str]] = defaultdict(Counter)
            ages: dict[str, float] = defaultdict(float)
            for queue, status, jobs, ready, oldest in rows:
                totals[queue].update({status: jobs, "ready": ready})
                if oldest is not None:
                    ages[queue] = max(ages[queue], now - oldest)
            return {
                queue: Stats(**figures, oldest_ready_age=ages[queue])
                for queue, figures in totals.items()
            }

        return await self.link.run(count)

    async def throughput(self, start: float, step: float, steps: int) -> list[dict[Status, int]]:
        counts = ", ".join(
            f"(SELECT count(*) FROM aqueue_jobs WHERE {self._in_state(status)} "
            f"AND {self.indexes.finished_at} >= :start AND {self.indexes.finished_at} < :end)"
            for status in FINISHED
        )

        async def count(session: Session) -> list[dict[Status, int]]:
            intervals = []
            for begin in (start + step * index for index in range(steps)):
                rows = await session.fetch(f"SELECT {counts}", start=begin, end=begin + step)
                intervals.append(dict(zip(FINISHED, rows[0], strict=True)))
            return intervals

        return await self.link.run(count)

    async def prune(self, before: float, status: Status, limit: int) -> int:
        finished_at = self.indexes.finished_at
        which = f"{self._in_state(status)} AND {finished_at} < :before ORDER BY {finished_at}"
        return await self._delete_first(which, limit, before=before)

    async def clear(self, queue: str, limit: int) -> int:
        cleared = 0
        for state in _PENDING_STATES:
            which = self._in_state(state, queue)
            cleared += await self._delete_first(which, limit - cleared, queue=queue)
        return cleared

    def _in_state(self, state: str, queue: str | None = None) -> str:
        """A condition that the state's index serves. With a `queue` it takes `:queue`."""
        which, indexes = f"state = '{state}'", self.indexes
        if state not in ("ready", "held"):
            which += indexes.timed
        if state in FINISHED:
            which += f" AND {indexes.finished_at} IS NOT NULL"
        if queue is not None:
            which += f" AND {indexes.queue if state == 'ready' else 'queue'} = :queue"
        return which

    def _claimable(self) -> str:
        return f"{self.indexes.run_at} <= :now AND {IN_TIME}"

    async def _delete_first(self, which: str, limit: int, **values: Any) -> int:
        async def delete(session: Session) -> int:
            rows = await session.fetch(
                f"SELECT id FROM aqueue_jobs WHERE {which} LIMIT :limit FOR UPDATE SKIP LOCKED",
                limit=limit,
                **values,
            )
            if not rows:
                return 0
            ids = [row[0] for row in rows]
            return await session.execute("DELETE FROM aqueue_jobs WHERE id IN :ids", ids=ids)

        return await self.link.transact(delete) if limit else 0

    async def _in_order(self, rows: Sequence[Row]) -> list[StoredJob]:
        """The jobs whose ids lead `rows`, as far as they still exist."""
        ids = list(dict.fromkeys(row[0] for row in rows))
        pages = [await self.get(page) for page in chunks(ids, len)]
        found = {job.id: job for page in pages for job in page}
        return [found[job_id] for job_id in ids if job_id in found]
