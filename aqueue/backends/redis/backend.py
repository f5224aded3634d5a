"""The backend's operations, most of them one script each."""

from collections.abc import Callable, Sequence
from typing import Any

from aqueue.backends.base import Claimed, ClaimRequest, NotStored, StatefulBackend
from aqueue.backends.redis import browsing, server
from aqueue.backends.redis.coordination import Gates, RedisMarks, by_token
from aqueue.backends.redis.link import Link
from aqueue.backends.redis.reading import read_deliveries, read_jobs
from aqueue.backends.redis.settings import Settings
from aqueue.backends.redis.stored import FORMAT, Entry, pack_jobs, read_entries
from aqueue.model.gates import Revise
from aqueue.model.job import Delivery, Job, Outcome, Status, StoredJob
from aqueue.model.records import Stats
from aqueue.support.batcher import chunks
from aqueue.support.urls import Url


class RedisBackend(StatefulBackend):
    title = "Redis"

    def __init__(self, url: Url, *, create: bool) -> None:
        super().__init__(url, create=create)
        self._settings = Settings(url)
        self._link = Link(self._settings)
        self._gates = Gates(self._link)
        self.marks = RedisMarks(self._link)
        self._bound_history(maxmemory=0)

    async def open(self) -> None:
        await self.migrate(())

    async def close(self) -> None:
        await self._link.close()

    async def migrate(self, queues: Sequence[str]) -> list[str]:
        info = await server.read_info(self._link)
        await server.check_server(self._link, info)
        self._bound_history(int(info.get("maxmemory", 0)))
        if await server.adopt_format(self._link):
            return [f"Noted format {FORMAT} under {self._link.prefix}"]
        return []

    async def prepare(self, queues: Sequence[str]) -> list[str]:
        return server.risks(await server.read_info(self._link))

    def _bound_history(self, maxmemory: int) -> None:
        self._history = (self._settings.history_count, self._settings.history_bytes(maxmemory))

    async def now(self) -> float:
        seconds, microseconds = await self._link.call(("TIME",))
        return int(seconds) + int(microseconds) / 1e6

    async def push(self, jobs: Sequence[Job], *, repeated: bool) -> NotStored:
        groups, envelopes = pack_jobs(jobs)
        duplicates = await self._link.run("push", groups, repeated, opaque=envelopes)
        return {job_id.decode(): holder.decode() for job_id, holder in duplicates}

    async def requeue(self, jobs: Sequence[Job]) -> dict[str, str]:
        groups, envelopes = pack_jobs(jobs)
        return {
            job_id.decode(): (
                f"its unique key is taken by job {holder.decode()}"
                if holder
                else "the job is in progress"
            )
            for job_id, holder in await self._link.run("requeue", groups, opaque=envelopes)
        }

    async def claim(self, request: ClaimRequest) -> Claimed:
        reply = await self._link.run(
            "claim",
            list(request.queues),
            request.limit,
            request.lease,
            request.token,
            request.worker_retry,
        )
        next_due_in = None if reply[3] is None else float(reply[3]) - float(reply[0])
        return Claimed(await read_deliveries(self._link, reply, "claimed"), next_due_in)

    async def settle(
        self, outcomes: Sequence[Outcome], *, keep_completed: bool, repeated: bool
    ) -> list[Outcome]:
        lost = []
        for chunk in chunks(outcomes, lambda outcome: len(outcome.result or b"")):
            groups, results = _pack_outcomes(chunk)
            refused = await self._link.run(
                "settle", groups, keep_completed, repeated, self._history, opaque=results
            )
            if refused:
                claims = _claims(refused)
                lost += [one for one in chunk if (one.delivery.token, one.delivery.id) in claims]
        return lost

    async def renew(self, deliveries: Sequence[Delivery], lease: float) -> list[Delivery]:
        lost: set[tuple[int, str]] = set()
        for chunk in chunks(deliveries, _weightless):
            lost |= _claims(await self._link.run("renew", by_token(chunk), lease))
        return [delivery for delivery in deliveries if (delivery.token, delivery.id) in lost]

    async def watch(self, queues: Sequence[str], slots: int, wake: Callable[[], None]) -> None:
        await self._link.listen([f"{self._link.prefix}wake:{queue}" for queue in queues], wake)

    async def counts(self, queues: Sequence[str], *, only: bool) -> dict[str, Stats]:
        names = list(queues) if only else await browsing.names_in(self._link, "queues")
        return await browsing.count_jobs(self._link, names)

    async def clear(self, queue: str, limit: int) -> int:
        return int(await self._link.run("clear", queue, limit))

    # Recovery

    async def take_abandoned(
        self, limit: int, lease: float, token: int, spare: Sequence[int]
    ) -> list[Delivery]:
        reply = await self._link.run("take_abandoned", limit, lease, token, list(spare))
        return await read_deliveries(self._link, reply, "abandoned")

    async def take_overdue(self, limit: int, lease: float, token: int) -> list[Delivery]:
        reply = await self._link.run("take_overdue", limit, lease, token)
        return await read_deliveries(self._link, reply, "overdue")

    # History

    async def get(self, ids: Sequence[str]) -> list[StoredJob]:
        return await read_jobs(self._link, await self._entries(ids))

    async def _entries(self, ids: Sequence[str]) -> list[Entry]:
        entries = []
        for chunk in chunks(dict.fromkeys(ids), _weightless):
            entries += read_entries(await self._link.run("states", chunk))
        return entries

    async def ready(self, queue: str | None, limit: int) -> list[StoredJob]:
        return await read_jobs(self._link, await browsing.list_ready(self._link, queue, limit))

    async def history(
        self, status: Status, queue: str | None, name: str | None, limit: int
    ) -> list[StoredJob]:
        entries = await browsing.list_by_status(self._link, status, queue, name, limit)
        return await read_jobs(self._link, [one for one in entries if one[1].status == status])

    async def throughput(self, start: float, step: float, steps: int) -> list[dict[Status, int]]:
        edges = [start + step * number for number in range(steps + 1)]
        return await browsing.count_finished(self._link, edges)

    async def prune(self, before: float, status: Status, limit: int) -> int:
        pruned = 0
        for queue in await browsing.names_in(self._link, "queues"):
            if pruned < limit:
                pruned += await self._link.run("prune", queue, status, before, limit - pruned)
        return pruned

    # Control

    async def cancel(self, job_id: str) -> bool:
        return bool(await self._link.run("cancel", job_id, self._history))

    async def cancel_requested(self, ids: Sequence[str]) -> list[str]:
        return [job_id for job_id, state in await self._entries(ids) if state.cancel_requested]

    async def save_progress(self, reports: Sequence[tuple[Delivery, bytes]]) -> None:
        for chunk in chunks(reports, lambda report: len(report[1])):
            claims = [(delivery.id, delivery.token) for delivery, _ in chunk]
            await self._link.run("save_progress", claims, opaque=[packed for _, packed in chunk])

    async def set_paused(self, queue: str, paused: bool) -> None:
        await self._link.run("set_paused", queue, paused)

    async def paused(self) -> list[str]:
        return await browsing.names_in(self._link, "paused")

    # Limits

    async def revise_gates(self, keys: Sequence[str], revise: Revise) -> int:
        return await self._gates.revise(keys, revise, self._history)

    async def gates_to_review(self, *, due_only: bool, after: str, limit: int) -> list[str]:
        keys = await self._link.run("gates_to_review", due_only, after, limit)
        return [key.decode() for key in keys]


def _pack_outcomes(outcomes: Sequence[Outcome]) -> tuple[list[Any], list[bytes]]:
    """The groups and the results that `settle` in `lua/settle.lua` takes."""
    groups: dict[tuple[object, ...], list[str]] = {}
    results = []
    for one in outcomes:
        result = None
        if one.result is not None:
            results.append(one.result)
            result = len(results)
        shared = (
            one.delivery.token,
            one.status,
            one.delay,
            one.error,
            one.refund,
            one.died,
            result,
        )
        groups.setdefault(shared, []).append(one.delivery.id)
    return [(*shared, ids) for shared, ids in groups.items()], results


def _claims(pairs: list[tuple[int, bytes]]) -> set[tuple[int, str]]:
    return {(token, job_id.decode()) for token, job_id in pairs}


def _weightless(_: object) -> int:
    return 0
