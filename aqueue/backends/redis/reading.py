"""Turns what scripts return into deliveries and stored jobs, reading large values outside Lua."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal

from aqueue.backends.redis.link import Link
from aqueue.backends.redis.stored import PLAIN, Entry, open_envelope, read_runs
from aqueue.model.job import Delivery, StoredJob
from aqueue.support.batcher import chunks

#: As in `lua/claim.lua`.
_LARGEST_INLINE = 4096


async def read_deliveries(
    link: Link, reply: list[Any], kind: Literal["claimed", "abandoned", "overdue"]
) -> list[Delivery]:
    now, inline = float(reply[0]), iter(reply[2])
    runs = list(read_runs(reply[1]))
    larger = [
        (job_id, state)
        for state, ids in runs
        if state.size > _LARGEST_INLINE or state.progress
        for job_id in ids
    ]
    values = await _read_values(link, larger, ("", ":progress")) if larger else {}
    deliveries = []
    for state, ids in runs:
        if state.size > _LARGEST_INLINE:
            envelopes = [values[job_id][0] for job_id in ids]
        else:
            envelopes = list(islice(inline, len(ids)))
        worker_retry, expires_at = state.worker_retry or None, state.expires_at
        for job_id, envelope in zip(ids, envelopes, strict=True):
            if envelope and envelope[:3] == PLAIN:
                options, args, problem = b"", envelope[3:], None
            else:
                options, args, problem = open_envelope(envelope)
            deliveries.append(
                Delivery(
                    state.token,
                    now,
                    worker_retry,
                    job_id,
                    state.name,
                    state.queue,
                    args,
                    options,
                    state.attempts,
                    state.scheduled_for,
                    expires_at,
                    state.died,
                    state.cancel_requested,
                    values[job_id][1] if state.progress else None,
                    kind,
                    problem,
                )
            )
    return deliveries


async def read_jobs(link: Link, entries: Sequence[Entry]) -> list[StoredJob]:
    values = await _read_values(link, entries, ("", ":error", ":result", ":progress"))
    jobs = []
    for job_id, state in entries:
        envelope, error, result, progress = values[job_id]
        if envelope is None:  # Deleted since its state was read.
            continue
        options, args, _ = open_envelope(envelope)
        jobs.append(
            StoredJob(
                id=job_id,
                name=state.name,
                queue=state.queue,
                status=state.status,
                attempts=state.attempts,
                args=args,
                options=options,
                worker_retry=state.worker_retry or None,
                error=None if error is None else error.decode(),
                result=result,
                progress=progress,
                run_at=state.due,
                expires_at=state.expires_at,
                created_at=state.created,
                finished_at=state.finished or None,
            )
        )
    return jobs


async def _read_values(
    link: Link, entries: Sequence[Entry], suffixes: Sequence[str]
) -> dict[str, list[bytes | None]]:
    """Each job's fields in `data`, a few megabytes at a time."""
    values = {}
    for chunk in chunks(entries, lambda entry: entry[1].weight):
        fields = [job_id + suffix for job_id, _ in chunk for suffix in suffixes]
        found = iter(await link.call(("HMGET", f"{link.prefix}data", *fields)))
        for job_id, _ in chunk:
            values[job_id] = list(islice(found, len(suffixes)))
    return values
