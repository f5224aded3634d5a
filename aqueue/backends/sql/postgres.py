"""Jobs in PostgreSQL: a push, a claim and a settle are one round trip each."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import msgspec

from aqueue.backends.base import Claimed, ClaimRequest
from aqueue.backends.sql.base import SqlBackend
from aqueue.backends.sql.leases import DUE, NEXT_DUE
from aqueue.backends.sql.postgres_bookmarks import Bookmarks
from aqueue.backends.sql.postgres_wakeups import Wakeups
from aqueue.backends.sql.statements import (
    CLAIM,
    CLAIM_ORDER,
    DELIVERY,
    IN_TIME,
    LEASED,
    Change,
    Ending,
    are_alike,
    by_plan,
    end_lease,
    insert_jobs,
)
from aqueue.db.link import Session
from aqueue.db.postgres import PostgresLink
from aqueue.model.job import Delivery, Job, Plan
from aqueue.support.urls import Url

# Each plan is sent once, with the range of `:ids` and `:args` that follows it. The ids are one
# text, because the driver looks at each item of a list, slowly.
INSERT = f"""
    {insert_jobs(job_id="job.id", args="job.args", plan="plan.")}
    FROM unnest(
        :name::text[], :queue::text[], :options::bytea[], :priority::int[], :run_at::float8[],
        :delay::float8[], :expires_at::float8[], :expires_in::float8[], :scheduled_for::float8[],
        :unique_slot::text[], :unique_waiting::bool[], :first::int[], :last::int[]
    ) AS plan({", ".join(Plan.__struct_fields__)}, first, last),
    string_to_array(:ids, ' ') AS ids,
    LATERAL (
        SELECT unnest(ids[plan.first : plan.last]) AS id,
            unnest((:args::bytea[])[plan.first : plan.last]) AS args
    ) AS job
"""


def _claim(*ranges: str) -> str:
    """A claim that reads each queue's `ranges` of the ready index, in order.

    The pick is MATERIALIZED, or the planner may rerun it and lease more jobs than were asked for.
    It stops at the limit, so a later queue or range is read only if the earlier ones ran out.
    While scheduled jobs are due nothing is picked, since one of them may have to go first.
    The last row is no job: it carries the clock and the next due time.
    """
    picks = " UNION ALL ".join(
        f"""SELECT * FROM (
            SELECT ctid FROM aqueue_jobs
            WHERE state = 'ready' AND queue = served.name AND {within} AND {IN_TIME}
            ORDER BY {CLAIM_ORDER} LIMIT :limit FOR UPDATE SKIP LOCKED
        ) AS part"""
        for within in ranges
    )
    bookmarks = ", :priorities::int[], :run_ats::float8[], :job_ids::text[]"
    served = (
        f"unnest(:queues::text[]{bookmarks}) AS served(name, mark_priority, mark_run_at, mark_id)"
        if len(ranges) > 1
        else "unnest(:queues::text[]) AS served(name)"
    )
    columns = f"{DELIVERY.format(attempt='attempts')}, priority, run_at"
    return f"""
        WITH clock AS MATERIALIZED (SELECT :now AS moment, ({NEXT_DUE}) AS next_due),
        picked AS MATERIALIZED (
            SELECT job.ctid AS place, row_number() OVER () AS turn
            FROM {served}, LATERAL ({picks}) AS job
            WHERE (:promoted OR NOT EXISTS (SELECT FROM clock WHERE next_due <= moment))
                AND served.name <> ALL (ARRAY(SELECT queue FROM aqueue_paused))
            LIMIT :limit
        ),
        claimed AS (
            UPDATE aqueue_jobs SET {CLAIM} FROM picked WHERE ctid = picked.place
            RETURNING turn, {columns}
        )
        (SELECT {columns} FROM claimed ORDER BY turn)
        UNION ALL
        SELECT NULL, NULL, NULL, NULL, NULL, NULL, moment, next_due, NULL, NULL, NULL, NULL, NULL
        FROM clock
    """


_CLAIM_FROM_HEAD = _claim("TRUE")
_CLAIM_FROM_BOOKMARK = _claim(
    "priority > mark_priority",
    "priority = mark_priority AND (run_at, id) > (mark_run_at, mark_id)",
    "priority < mark_priority",
)

# An array and not a join, which behind a pooler can be planned as a read of the whole table.
_PROMOTE = f"UPDATE aqueue_jobs SET state = 'ready' WHERE id = ANY(ARRAY({DUE}))"

_CHANGE = """
    :next_state::text[], :waits::bool[], :delay::float8[], :refund::int[], :next_error::text[],
    :next_died::bool[], :next_result::bytea[], :next_gate::text[]
"""
_END_ALIKE = f"""
    UPDATE aqueue_jobs SET {end_lease("ending.")}
    FROM (VALUES ({_CHANGE.replace("[]", "")})) AS ending({", ".join(Change._fields)})
    WHERE id IN :ids AND token = :token AND {LEASED}
"""
_END_LEASES = f"""
    UPDATE aqueue_jobs SET {end_lease("ending.")}
    FROM unnest(:ids::text[], :tokens::bigint[], {_CHANGE})
        AS ending(job_id, job_token, {", ".join(Change._fields)})
    WHERE id = ending.job_id AND token = ending.job_token AND {LEASED}
"""


class PostgresBackend(SqlBackend):
    title = "PostgreSQL"
    announces = True
    link: PostgresLink

    def __init__(self, url: Url, *, create: bool) -> None:
        super().__init__(url, create=create)
        self._wakeups = Wakeups(self.link)
        self._bookmarks = Bookmarks()

    async def close(self) -> None:
        try:
            await self._wakeups.close()
        finally:
            await super().close()

    async def prepare(self, queues: Sequence[str]) -> list[str]:
        rows = await self.link.fetch(
            "SELECT name FROM unnest(ARRAY['fsync', 'synchronous_commit']) AS name "
            "WHERE current_setting(name) = 'off'"
        )
        return [f"{row[0]} is off, so a crash can lose jobs that were pushed" for row in rows]

    def announce(self, queues: Iterable[str] | None) -> None:
        self._wakeups.send(queues)

    async def watch(self, queues: Sequence[str], slots: int, wake: Callable[[], None]) -> None:
        await self._wakeups.listen(queues, wake)

    async def insert(self, session: Session, jobs: Sequence[Job], *, skip_conflicts: bool) -> None:
        plans, groups = zip(*by_plan(jobs), strict=True)
        ends = list(accumulate(map(len, groups), initial=0))
        columns = zip(*map(msgspec.structs.astuple, plans), strict=True)
        await session.execute(
            f"{INSERT} ON CONFLICT DO NOTHING" if skip_conflicts else INSERT,
            ids=" ".join([job.id for group in groups for job in group]),
            args=[job.args for group in groups for job in group],
            first=[end + 1 for end in ends[:-1]],
            last=ends[1:],
            **dict(zip(Plan.__struct_fields__, map(list, columns), strict=True)),
        )

    async def claim(self, request: ClaimRequest) -> Claimed:
        token, retry = request.token, request.worker_retry

        async def claim(session: Session, promoted: bool = False) -> Claimed:
            bookmarks = {} if request.certain else self._bookmarks.for_claim(request.queues)
            *rows, clock = await session.fetch(
                _CLAIM_FROM_BOOKMARK if bookmarks else _CLAIM_FROM_HEAD,
                queues=request.queues,
                limit=request.limit,
                token=token,
                lease=request.lease,
                worker_retry=retry,
                promoted=promoted,
                **bookmarks,
            )
            now, next_due = clock[6:8]
            if next_due is not None and next_due <= now and not promoted:
                await session.execute(_PROMOTE)
                return await claim(session, promoted=True)
            deliveries = [Delivery(token, now, retry, *row[:-2]) for row in rows]
            if len(rows) == request.limit:
                last, (priority, run_at) = deliveries[-1], rows[-1][-2:]
                self._bookmarks.advance(len(rows), last.queue, priority, run_at, last.id)
            else:
                self._bookmarks.drop()
                if bookmarks:
                    next_due = now  # Look again at once, from the head.
            return Claimed(deliveries, None if next_due is None else next_due - now)

        return await self.link.run(claim)

    async def end_leases(self, session: Session, endings: Sequence[Ending]) -> int:
        ids, tokens, changes = zip(*endings, strict=True)
        if are_alike(endings):
            change = changes[0]._asdict()
            return await session.execute(_END_ALIKE, ids=ids, token=tokens[0], **change)
        columns = dict(zip(Change._fields, zip(*changes, strict=True), strict=True))
        return await session.execute(_END_LEASES, ids=ids, tokens=tokens, **columns)
