"""Jobs in MySQL and MariaDB: a push and a settle are one round trip each, and a claim is two."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

from aqueue.backends.base import Claimed, ClaimRequest, NotStored
from aqueue.backends.sql.base import SqlBackend
from aqueue.backends.sql.mysql_rows import PICKED, inserts, read_picked
from aqueue.backends.sql.mysql_slots import Slots
from aqueue.backends.sql.statements import (
    CLAIM,
    IN_TIME,
    LEASED,
    Change,
    Ending,
    Indexes,
    end_lease,
)
from aqueue.db.link import Row, Session
from aqueue.db.mysql import MysqlLink, MysqlSession
from aqueue.db.mysql_sql import PACKET_BYTES, Sql, literal, render
from aqueue.model.job import Delivery, Job
from aqueue.support.batcher import chunks
from aqueue.support.urls import Url

# One index serves every state, through the generated columns `lane`, `turn` and `moment`.
_INDEXES = Indexes(
    queue="lane",
    gate="lane",
    claim_order="turn, moment, id",
    timed=" AND lane = '' AND turn = 0",
    run_at="moment",
    lease_until="moment",
    finished_at="moment",
    newest_first="moment DESC, id DESC",
    overdue="deadline <= :now ORDER BY deadline",
)
_CLOCK = f"""SELECT :now, (
    SELECT moment FROM aqueue_jobs WHERE state = 'scheduled'{_INDEXES.timed} ORDER BY moment LIMIT 1
)"""
# The pause is a scalar, which is read once. NOT EXISTS can become a join, and then a sort.
_READY = f"""
    FROM aqueue_jobs WHERE state = 'ready' AND lane = :queue AND {IN_TIME}
        AND (SELECT count(*) FROM aqueue_paused WHERE queue = :queue) = 0
"""
_HAS_READY = f"EXISTS (SELECT 1 {_READY})"
_PICK = f"""
    SELECT {PICKED} {_READY} ORDER BY {_INDEXES.claim_order} LIMIT :limit FOR UPDATE SKIP LOCKED
"""
_LEASE = f"UPDATE aqueue_jobs SET {CLAIM} WHERE id IN :ids"
_END_LEASES = f"""
    UPDATE aqueue_jobs SET {end_lease(":")} WHERE id IN :ids AND token = :token AND {LEASED}
"""
# A CASE is searched from its start for each row, so it is kept short.
_CASES = 100


class MysqlBackend(SqlBackend):
    title = "MySQL"
    default_poll_interval = 0.1
    indexes = _INDEXES
    link: MysqlLink

    def __init__(self, url: Url, *, create: bool) -> None:
        super().__init__(url, create=create)
        self._slots = Slots(self.link)
        #: The queues that the latest claim took jobs from.
        self._busy: set[str] = set()

    async def prepare(self, queues: Sequence[str]) -> list[str]:
        ((flush, logged, synced),) = await self.link.fetch(
            "SELECT @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog"
        )
        risks = []
        if flush in (0, 2):
            risks.append(
                f"innodb_flush_log_at_trx_commit is {flush}, so a crash can lose jobs that were "
                "pushed"
            )
        if logged and synced != 1:
            risks.append(
                f"sync_binlog is {synced}, so after a crash a replica can lack pushed jobs"
            )
        return risks

    async def insert(self, session: Session, jobs: Sequence[Job], *, skip_conflicts: bool) -> None:
        await cast(MysqlSession, session).execute_all(inserts(jobs, skip_conflicts))

    async def insert_unique(self, session: Session, jobs: Sequence[Job]) -> NotStored:
        duplicates = await self._slots.take(session, jobs)
        if fresh := [job for job in jobs if job.id not in duplicates]:
            await self.insert(session, fresh, skip_conflicts=True)
        return duplicates

    async def slot_holders(self, session: Session, jobs: Sequence[Job]) -> dict[str | None, str]:
        return await self._slots.holders(session, jobs)

    async def lock_first(
        self, session: Session, columns: str, which: str, **values: Any
    ) -> Sequence[Row]:
        # A locking scan of a range also locks the job just past it, which a claim would then skip.
        rows = await session.fetch(
            f"SELECT id FROM aqueue_jobs WHERE {which} LIMIT :limit", **values
        )
        if not (ids := [row[0] for row in rows]):
            return ()
        which = f"id IN :ids AND {which}"
        return await super().lock_first(session, columns, which, ids=ids, **values)

    async def take_overdue(self, limit: int, lease: float, token: int) -> list[Delivery]:
        await self._slots.sweep()  # Maintenance is what calls this.
        return await super().take_overdue(limit, lease, token)

    async def claim(self, request: ClaimRequest) -> Claimed:
        claimed = await self.link.run(lambda session: self._claim(session, request))
        self._busy = {delivery.queue for delivery in claimed.deliveries}
        return claimed

    async def _claim(
        self, session: MysqlSession, request: ClaimRequest, promoted: bool = False
    ) -> Claimed:
        """One read finds the queues with jobs, and is all that an idle poll costs.

        If the first queue was busy it is picked from at once, in the same round trip.
        """
        queues = list(request.queues)
        statements = []
        if queues[0] in self._busy and not promoted:
            session.begin()
            statements.append(render(_PICK, {"queue": queues.pop(0), "limit": request.limit}))
        survey = [render(_CLOCK, {}), *(render(_HAS_READY, {"queue": each}) for each in queues)]
        *picks, (found,) = await session.fetch_all([*statements, ", ".join(survey)])
        now, next_due, *has_ready = found
        if next_due is not None and next_due <= now and not promoted:
            session.begin()
            await self.promote(session)  # One of these jobs may have to go first.
            return await self._claim(session, request, promoted=True)
        rows = list(picks[0]) if picks else []
        for queue, ready in zip(queues, has_ready, strict=True):
            if ready and len(rows) < request.limit:
                session.begin()
                rows += await session.fetch(_PICK, queue=queue, limit=request.limit - len(rows))
        deliveries = read_picked(rows, request, now)
        values = {
            "ids": [delivery.id for delivery in deliveries],
            "token": request.token,
            "lease": request.lease,
            "worker_retry": request.worker_retry,
        }
        await session.commit(*([render(_LEASE, values)] if deliveries else []))
        return Claimed(deliveries, None if next_due is None else next_due - now)

    async def end_leases(self, session: Session, endings: Sequence[Ending]) -> int:
        groups: dict[tuple[int, str, int], list[Ending]] = defaultdict(list)
        for each in endings:
            groups[each[1], each[2].next_state, each[2].refund].append(each)
        statements = []
        for group in groups.values():
            alike = all(each[2] == group[0][2] for each in group)
            for chunk in [group] if alike else chunks(group, _weigh, PACKET_BYTES):
                ids, tokens, changes = zip(*chunk, strict=True)
                columns = zip(*(changes[:1] if alike else changes), strict=True)
                values = {
                    name: _by_id(ids, column)
                    for name, column in zip(Change._fields, columns, strict=True)
                }
                statements.append(render(_END_LEASES, values | {"ids": ids, "token": tokens[0]}))
        return await cast(MysqlSession, session).execute_all(statements)


def _weigh(ending: Ending) -> int:
    return max(2 * len(ending[2].next_result or b""), PACKET_BYTES // _CASES)


def _by_id(ids: Sequence[str], values: Sequence[Any]) -> Any:
    """The value that all the jobs share, or an expression that gives each its own."""
    if values.count(values[0]) == len(values):
        return values[0]
    cases = (f"WHEN '{key}' THEN {literal(value)}" for key, value in zip(ids, values, strict=True))
    return Sql(f"CASE id {' '.join(cases)} END")
