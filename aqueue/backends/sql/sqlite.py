"""Jobs in SQLite."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from aqueue.backends.sql.base import SqlBackend
from aqueue.backends.sql.statements import by_plan, insert_jobs
from aqueue.db.link import Session, Work
from aqueue.db.sqlite import SqliteLink
from aqueue.model.job import Job

T = TypeVar("T")

# One statement for many jobs, because the driver waits for the GIL after each statement that it
# runs. `:spans` maps each id to where its arguments lie in `:packed`: offset << 32 | length.
_INSERT = f"""
    {insert_jobs(job_id="key", args="substr(:packed, value >> 32, value & 0xFFFFFFFF)", plan=":")}
    FROM json_each(:spans) WHERE TRUE
"""


class SqliteBackend(SqlBackend):
    title = "SQLite"
    link: SqliteLink

    async def write(self, work: Work[T], *, alike: bool) -> T:
        return await (self.link.write_once if alike else self.link.transact)(work)

    async def insert(self, session: Session, jobs: Sequence[Job], *, skip_conflicts: bool) -> None:
        for plan, group in by_plan(jobs):
            spans, offset = {}, 1
            for job in group:
                spans[job.id] = offset << 32 | len(job.args)
                offset += len(job.args)
            await session.execute(
                f"{_INSERT} ON CONFLICT DO NOTHING" if skip_conflicts else _INSERT,
                spans=msgspec.json.encode(spans).decode(),
                packed=b"".join([job.args for job in group]),
                **msgspec.structs.asdict(plan),
            )

    async def watch(self, queues: Sequence[str], slots: int, wake: Callable[[], None]) -> None:
        await self.link.watch_commits(wake)
