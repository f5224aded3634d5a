"""Steering jobs in a table: cancel, pause, progress."""

from collections.abc import Sequence

from aqueue.backends.sql.leases import SqlLeases
from aqueue.backends.sql.statements import LEASED
from aqueue.model.job import Delivery


class SqlControl(SqlLeases):
    async def cancel(self, job_id: str) -> bool:
        changed = await self.link.execute(
            f"""
            UPDATE aqueue_jobs SET cancel_requested = TRUE,
                state = CASE WHEN {LEASED} THEN state ELSE 'cancelled' END,
                unique_slot = CASE WHEN {LEASED} THEN unique_slot ELSE NULL END,
                finished_at = CASE WHEN {LEASED} THEN NULL ELSE :now END
            WHERE id = :id AND finished_at IS NULL
            """,
            id=job_id,
        )
        return changed > 0

    async def cancel_requested(self, ids: Sequence[str]) -> list[str]:
        rows = await self.link.fetch(
            "SELECT id FROM aqueue_jobs WHERE id IN :ids AND cancel_requested", ids=ids
        )
        return [row[0] for row in rows]

    async def save_progress(self, reports: Sequence[tuple[Delivery, bytes]]) -> None:
        rows = [
            {"id": delivery.id, "token": delivery.token, "progress": report}
            for delivery, report in sorted(reports, key=lambda pair: pair[0].id)
        ]
        await self.link.transact(
            lambda session: session.execute_many(
                "UPDATE aqueue_jobs SET progress = :progress "
                f"WHERE id = :id AND token = :token AND {LEASED}",
                rows,
            )
        )

    async def set_paused(self, queue: str, paused: bool) -> None:
        if paused:
            await self.link.execute(
                "INSERT INTO aqueue_paused (queue) VALUES (:queue) ON CONFLICT DO NOTHING",
                queue=queue,
            )
        else:
            await self.link.execute("DELETE FROM aqueue_paused WHERE queue = :queue", queue=queue)
            self.announce([queue])

    async def paused(self) -> list[str]:
        rows = await self.link.fetch("SELECT queue FROM aqueue_paused ORDER BY queue")
        return [row[0] for row in rows]
