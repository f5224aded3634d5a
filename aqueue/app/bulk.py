"""`push_many`: a stream of prepared jobs, stored a chunk at a time."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from typing import Any

from aqueue.app.jobs import JobRef, PreparedJob, Route
from aqueue.model.errors import AqueueError, PartialPushError
from aqueue.model.ids import new_job_id
from aqueue.model.job import Job
from aqueue.runtime.loops import PerLoop
from aqueue.support.batcher import BATCH_BYTES, BATCH_ITEMS
from aqueue.support.calls import cancel_and_wait

Source = Iterable[PreparedJob[Any]] | AsyncIterable[PreparedJob[Any]]


class _Chunk:
    """Jobs for one connection and one transaction, which are stored all or none."""

    def __init__(self, connection: str | None, tx: object) -> None:
        self.connection = connection
        self.tx = tx
        self.jobs: list[Job] = []
        self.refs: list[JobRef[Any]] = []
        self.size = 0


class BulkPush:
    def __init__(self, loops: PerLoop, connection: str | None, tx: object) -> None:
        """`connection` and `tx`, where given, apply to every job."""
        self._loops = loops
        self._connection = connection
        self._tx = tx
        self._open: dict[tuple[str | None, int], _Chunk] = {}
        self._route: Route | None = None
        self._chunk = _Chunk(None, None)
        self._refs: list[JobRef[Any]] = []
        self._stored: list[JobRef[Any]] = []

    async def run(self, source: Source) -> list[JobRef[Any]]:
        sending: asyncio.Task[None] | None = None
        try:
            try:
                async for chunk in self._chunks(source):
                    if sending is not None:
                        await sending
                    if chunk.tx is not None:  # The source may be reading from the same connection.
                        await self._send(chunk)
                        continue
                    # The server stores this chunk while the next one is prepared.
                    sending = asyncio.create_task(self._send(chunk))
                    for _ in range(3):
                        await asyncio.sleep(0)
            except Exception:
                if sending is not None:
                    await asyncio.wait([sending])
                raise
            if sending is not None:
                await sending
        except Exception as error:
            if not self._stored:
                raise
            raise PartialPushError(
                f"push_many stopped after storing {len(self._stored):,} jobs, which are in this "
                f"error's `stored`: {type(error).__name__}"
                + (f": {error}" if isinstance(error, AqueueError) else ""),
                self._stored,
            ) from error
        finally:
            await cancel_and_wait(sending)
        return self._refs

    async def _chunks(self, source: Source) -> AsyncIterator[_Chunk]:
        if isinstance(source, AsyncIterable):
            async for prepared in source:
                if (full := self._add(prepared)) is not None:
                    yield full
        else:
            for prepared in source:
                if (full := self._add(prepared)) is not None:
                    yield full
        for chunk in self._open.values():
            yield chunk

    def _add(self, prepared: PreparedJob[Any]) -> _Chunk | None:
        if type(prepared) is not PreparedJob:
            raise TypeError(
                f"push_many takes job.prepare(...) items, not {type(prepared).__name__}"
            )
        route, args = prepared._route, prepared._args
        if route is not self._route:
            self._route, self._chunk = route, self._chunk_for(route)
        chunk, job_id = self._chunk, new_job_id()
        ref: JobRef[Any] = JobRef(job_id, False, route)
        chunk.jobs.append(Job(job_id, args, route.plan))
        chunk.refs.append(ref)
        self._refs.append(ref)
        chunk.size += len(args)
        if chunk.size < BATCH_BYTES and len(chunk.jobs) < BATCH_ITEMS:
            return None
        self._route = None
        return self._open.pop((chunk.connection, id(chunk.tx)))

    def _chunk_for(self, route: Route) -> _Chunk:
        if route.loops is not self._loops:
            raise ValueError(f"job {route.plan.name} belongs to another JobQueue")
        if self._connection is not None and route.connection != self._connection:
            raise ValueError(
                f"job {route.plan.name} was not prepared for the connection {self._connection}; "
                f"use job.using(connection={self._connection!r}).prepare(...)"
            )
        tx = route.tx if self._tx is None else self._tx
        key = (route.connection, id(tx))
        if key not in self._open:
            self._open[key] = _Chunk(route.connection, tx)
        return self._open[key]

    async def _send(self, chunk: _Chunk) -> None:
        pusher = self._loops.get().pusher(chunk.connection)
        not_stored = await pusher.push_chunk(chunk.jobs, chunk.tx)
        if not not_stored:
            self._stored += chunk.refs
            return
        refusal = None
        for ref in chunk.refs:
            answer = not_stored.get(ref.id, ref.id)
            if isinstance(answer, str):
                ref.id, ref.duplicate = answer, answer != ref.id
                self._stored.append(ref)
            else:
                refusal = answer
        if refusal is not None:
            raise refusal
