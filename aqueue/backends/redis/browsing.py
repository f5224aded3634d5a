"""Listings and figures, gathered in steps so that no script holds up the server."""

from collections.abc import Sequence
from dataclasses import replace

from aqueue.backends.redis.link import Link
from aqueue.backends.redis.stored import Entry, State, read_runs
from aqueue.model.job import FINISHED, Status
from aqueue.model.records import Stats

_PAGE = 1000
_QUEUES_AT_ONCE = 100


async def names_in(link: Link, key: str) -> list[str]:
    return sorted(name.decode() for name in await link.call(("SMEMBERS", link.prefix + key)))


async def count_jobs(link: Link, queues: Sequence[str]) -> dict[str, Stats]:
    counts = {}
    for first in range(0, len(queues), _QUEUES_AT_ONCE):
        some = queues[first : first + _QUEUES_AT_ONCE]
        for queue, row in zip(some, await link.run("counts", some), strict=True):
            if any(row):
                age = await _longest_wait(link, queue) if row[-1] else 0.0
                counts[queue] = replace(Stats(*row), oldest_ready_age=age)
    return counts


async def _longest_wait(link: Link, queue: str) -> float:
    longest, after = 0.0, b"-inf"
    while after:
        wait, after = await link.run("longest_wait", queue, after.decode())
        longest = max(longest, float(wait))
    return longest


async def list_ready(link: Link, queue: str | None, limit: int) -> list[Entry]:
    paused = await names_in(link, "paused")
    entries = []
    for name in await _queues(link, queue):
        if name not in paused:
            await link.run("catch_up", [name])
            entries += await _scan(link, f"ready:{name}", limit)
    return sorted(entries, key=_claim_order)[:limit]


async def list_by_status(
    link: Link, status: Status, queue: str | None, name: str | None, limit: int
) -> list[Entry]:
    if status == "in_progress":
        return await _scan(link, "leases", limit, queue=queue, name=name)
    finished = status in FINISHED
    found: dict[str, State] = {}
    for each in await _queues(link, queue):
        for index in (status,) if finished else ("ready", "scheduled", "aside"):
            found.update(await _scan(link, f"{index}:{each}", limit, name=name, backwards=finished))
    if finished:
        return sorted(found.items(), key=_finish_order, reverse=True)[:limit]
    return sorted(found.items(), key=_claim_order)[:limit]


async def count_finished(link: Link, edges: Sequence[float]) -> list[dict[Status, int]]:
    steps: list[dict[Status, int]] = [dict.fromkeys(FINISHED, 0) for _ in edges[1:]]
    for queue in await names_in(link, "queues"):
        for status, row in zip(FINISHED, await link.run("throughput", queue, edges), strict=True):
            for step, count in zip(steps, row, strict=False):
                step[status] += count
    return steps


async def _queues(link: Link, queue: str | None) -> list[str]:
    return await names_in(link, "queues") if queue is None else [queue]


async def _scan(
    link: Link,
    index: str,
    limit: int,
    *,
    queue: str | None = None,
    name: str | None = None,
    backwards: bool = False,
) -> list[Entry]:
    """The first jobs of an index that match."""
    found: dict[str, State] = {}
    size = _PAGE if queue or name else min(limit, _PAGE)
    offset, read = 0, size
    while len(found) < limit and read == size:
        read, shown = await link.run("page", index, offset, size, backwards)
        offset += read
        for state, ids in read_runs(shown):
            if queue in (None, state.queue) and name in (None, state.name):
                found.update(dict.fromkeys(ids, state))
    return list(found.items())[:limit]


def _claim_order(entry: Entry) -> tuple[float, float, str]:
    job_id, state = entry
    return -state.priority, state.due, job_id


def _finish_order(entry: Entry) -> tuple[float, str]:
    job_id, state = entry
    return state.finished, job_id
