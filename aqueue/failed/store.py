"""The table of jobs that were given up on."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from aqueue.db import create_link, schema
from aqueue.db.link import Session, clock
from aqueue.model.durations import to_datetime
from aqueue.model.job import Status
from aqueue.model.records import FailureGroup
from aqueue.support.urls import Url


class Record(Struct):
    id: str
    job_id: str
    connection: str | None
    queue: str
    name: str
    args: bytes
    options: bytes
    attempts: int
    status: Status
    exception: str
    message: str
    scheduled_for: float
    expires_at: float | None
    #: The store sets these two. Together they order the records, oldest first.
    failed_at: float = 0.0
    seq: int = 0


class Selection(Struct, frozen=True):
    """Which records. A field left at its default selects all."""

    queue: str | None = None
    connection: str | None = None
    bound: bool = False
    status: Status | None = None
    name: str | None = None
    exception: str | None = None
    job_id: str | None = None
    message_contains: str | None = None
    since: float | None = None
    until: float | None = None

    def sql(self) -> tuple[str, dict[str, Any]]:
        values = msgspec.structs.asdict(self)
        conditions = [sql for name, sql in _CONDITIONS.items() if values[name] is not None]
        if self.bound:
            conditions.append("connection IS NULL")
        if self.message_contains is not None:
            escaped = self.message_contains.translate(_LIKE_ESCAPES)
            values["message_contains"] = f"%{escaped}%"
        return " AND ".join(conditions) or "TRUE", values


_CONDITIONS = {
    **{
        column: f"{column} = :{column}"
        for column in ("queue", "connection", "status", "name", "exception", "job_id")
    },
    "message_contains": "lower(message) LIKE lower(:message_contains) ESCAPE '!'",
    "since": "failed_at >= :since",
    "until": "failed_at < :until",
}
_LIKE_ESCAPES = str.maketrans({"!": "!!", "%": "!%", "_": "!_"})

_WRITTEN = Record.__struct_fields__[:-1]
_INSERT = (
    f"INSERT INTO aqueue_failed_jobs ({', '.join(_WRITTEN)}) "
    f"VALUES ({', '.join(f':{column}' for column in _WRITTEN)}) ON CONFLICT DO NOTHING"
)
_SELECT = f"SELECT {', '.join(Record.__struct_fields__)} FROM aqueue_failed_jobs"
_AFTER = "failed_at >= :after_time AND (failed_at > :after_time OR seq > :after_seq)"

#: A place in the order of records: `failed_at`, `seq`.
Cursor = tuple[float, int]
START: Cursor = (-1.0, 0)


class FailedStore:
    """Each method is one try, with errors as a backend's."""

    def __init__(self, url: Url, *, create: bool) -> None:
        self.url = url
        self.link = create_link(url)
        self._create = create

    async def open(self) -> None:
        await schema.ensure(self.link, "failed_jobs", create=self._create)

    async def close(self) -> None:
        await self.link.close()

    async def now(self) -> float:
        return await self.link.run(clock)

    async def add(self, records: Sequence[Record]) -> None:
        """Return once the records are committed. One that is already there stays as it is."""

        async def insert(session: Session) -> None:
            now = await clock(session)
            for record in records:
                record.failed_at = now
            await session.execute_many(_INSERT, list(map(msgspec.structs.asdict, records)))

        await self.link.transact(insert)

    async def get(self, ids: Sequence[str]) -> list[Record]:
        rows = await self.link.fetch(f"{_SELECT} WHERE id IN :ids ORDER BY failed_at, seq", ids=ids)
        return [Record(*row) for row in rows]

    async def index(
        self, selection: Selection, after: Cursor, limit: int
    ) -> list[tuple[str, int, Cursor]]:
        """The id, payload size and place of the next records, so that a page can be sized."""
        which, values = selection.sql()
        rows = await self.link.fetch(
            "SELECT id, length(args), failed_at, seq FROM aqueue_failed_jobs "
            f"WHERE {which} AND {_AFTER} ORDER BY failed_at, seq LIMIT :limit",
            after_time=after[0],
            after_seq=after[1],
            limit=limit,
            **values,
        )
        return [(row[0], row[1], (row[2], row[3])) for row in rows]

    async def count(self, selection: Selection) -> int:
        which, values = selection.sql()
        rows = await self.link.fetch(
            f"SELECT count(*) FROM aqueue_failed_jobs WHERE {which}", **values
        )
        return int(rows[0][0])

    async def count_by_queue(self, selection: Selection) -> dict[tuple[str, Status], int]:
        which, values = selection.sql()
        rows = await self.link.fetch(
            f"SELECT queue, status, count(*) FROM aqueue_failed_jobs WHERE {which} "
            "GROUP BY queue, status",
            **values,
        )
        return {(row[0], row[1]): row[2] for row in rows}

    async def groups(self, selection: Selection, limit: int) -> list[FailureGroup]:
        which, values = selection.sql()
        rows = await self.link.fetch(
            "SELECT name, exception, count(*), min(failed_at), max(failed_at) "
            f"FROM aqueue_failed_jobs WHERE {which} GROUP BY name, exception "
            "ORDER BY count(*) DESC, name, exception LIMIT :limit",
            limit=limit,
            **values,
        )
        return [
            FailureGroup(name, exception, count, to_datetime(first), to_datetime(last))
            for name, exception, count, first, last in rows
        ]

    async def forget(self, ids: Sequence[str]) -> int:
        return await self.link.execute("DELETE FROM aqueue_failed_jobs WHERE id IN :ids", ids=ids)
