"""Marks in a table of their own, so that a failed-jobs database can keep them for a broker."""

from aqueue.backends.base import Marks
from aqueue.db import schema
from aqueue.db.link import Link, Session, clock


class SqlMarks(Marks):
    def __init__(self, link: Link, *, create: bool) -> None:
        self._link = link
        self._create = create
        self._checked = False

    async def read(self) -> tuple[float, dict[str, bytes]]:
        async def read(session: Session) -> tuple[float, dict[str, bytes]]:
            rows = await session.fetch("SELECT name, value FROM aqueue_marks")
            return await clock(session), {row[0]: row[1] for row in rows}

        await self._ensure_table()
        return await self._link.run(read)

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        async def swap(session: Session) -> bool:
            await session.execute(
                "INSERT INTO aqueue_marks (name, value) VALUES (:name, :new) ON CONFLICT DO NOTHING"
                if old is None
                else "UPDATE aqueue_marks SET value = :new WHERE name = :name AND value = :old",
                name=name,
                old=old,
                new=new,
            )
            rows = await session.fetch(
                "SELECT value FROM aqueue_marks WHERE name = :name", name=name
            )
            return bool(rows) and rows[0][0] == new

        await self._ensure_table()
        return await self._link.transact(swap)

    async def _ensure_table(self) -> None:
        if not self._checked:
            await schema.ensure(self._link, "marks", create=self._create)
            self._checked = True
