"""Looking at a connection's jobs."""

import math
from collections.abc import Iterable
from dataclasses import asdict, replace

from aqueue.failed.store import Selection
from aqueue.model.durations import Duration, to_datetime, to_seconds
from aqueue.model.errors import ConfigurationError
from aqueue.model.ids import normal_id
from aqueue.model.job import FINISHED, StoredJob, to_status
from aqueue.model.names import check_count, check_name, check_queue
from aqueue.model.options import readable_options
from aqueue.model.progress import read_progress
from aqueue.model.records import BackendInfo, JobRecord, Schedule, Stats, Throughput
from aqueue.runtime.connection import Connection
from aqueue.runtime.loops import PerLoop
from aqueue.runtime.scheduler import Scheduler
from aqueue.runtime.setup import Setup


class Inspection:
    def __init__(self, setup: Setup, loops: PerLoop, name: str | None) -> None:
        self._setup = setup
        self._loops = loops
        self._name = name

    def _connection(self) -> Connection:
        return self._loops.get().connection(self._name)

    @property
    def backend(self) -> BackendInfo:
        """What this connection is and can do. Needs a running event loop, but does no I/O."""
        connection = self._connection()
        backend = connection.backend
        keeps_history = connection.stateful is not None
        return BackendInfo(backend.title, repr(backend.url), keeps_history, backend.clears_delayed)

    async def stats(self, queue: str | None = None) -> Stats:
        """Jobs by stored status, in one queue or in all."""
        return _add_up((await self._stats(queue)).values())

    async def stats_by_queue(self) -> dict[str, Stats]:
        """`stats` for each queue that holds jobs or that a registered job names."""
        return await self._stats(None)

    async def backlog(self) -> dict[str, Stats]:
        """`stats_by_queue` with None for finished jobs, so a long history doesn't slow it."""
        connection, queues = self._connection(), self._named_queues()
        found = await connection.call(connection.backend.backlog, queues)
        return {
            name: replace(stats, completed=None, failed=None, expired=None, cancelled=None)
            for name, stats in sorted((dict.fromkeys(queues, Stats()) | found).items())
        }

    async def ready(self, limit: int = 10, queue: str | None = None) -> list[JobRecord]:
        """The jobs that could be claimed now, in claim order. Claims nothing."""
        connection = self._connection()
        backend = connection.require("listing jobs")
        jobs = await connection.call(backend.ready, _queue(queue), check_count(limit, "limit"))
        return [self._show(job) for job in jobs]

    async def history(
        self,
        status: str = "failed",
        limit: int = 50,
        queue: str | None = None,
        *,
        name: str | None = None,
    ) -> list[JobRecord]:
        """The jobs with one status. Finished ones come newest first."""
        connection = self._connection()
        jobs = await connection.call(
            connection.require("history").history,
            to_status(status),
            _queue(queue),
            None if name is None else check_name(name),
            check_count(limit, "limit"),
        )
        return [self._show(job) for job in jobs]

    async def get(self, job_id: str) -> JobRecord | None:
        connection, normal = self._connection(), normal_id(job_id)
        backend = connection.require("looking up a job")
        jobs = [] if normal is None else await connection.call(backend.get, [normal])
        return self._show(jobs[0]) if jobs else None

    async def throughput(self, step: Duration = 60, steps: int = 60) -> list[Throughput]:
        """How many stored jobs finished in each of the latest intervals, oldest first."""
        connection, seconds = self._connection(), to_seconds(step, "step", positive=True)
        backend = connection.require("history")
        if not 0 < steps <= 1000:
            raise ValueError(f"steps must be from 1 to 1000, not {steps}")
        start = (math.floor(await connection.call(backend.now) / seconds) + 1 - steps) * seconds
        intervals = await connection.call(backend.throughput, start, seconds, steps)
        return [
            Throughput(to_datetime(start + index * seconds), dict.fromkeys(FINISHED, 0) | counts)
            for index, counts in enumerate(intervals)
        ]

    async def schedules(self) -> list[Schedule]:
        """The registered cron jobs of this connection, by name."""
        return await Scheduler(self._loops.get(), self._name).describe()

    async def paused(self) -> list[str]:
        connection = self._connection()
        return await connection.call(connection.require("pausing").paused)

    def _named_queues(self) -> list[str]:
        # A broker can't say which queues it has, so it is asked about every one that it may have.
        setup = self._setup
        return setup.queues_on(self._name) if self._connection().stateful else setup.queues()

    async def _stats(self, queue: str | None) -> dict[str, Stats]:
        connection = self._connection()
        queues = self._named_queues() if queue is None else [check_queue(queue)]
        found = await connection.call(connection.backend.counts, queues, only=queue is not None)
        if connection.stateful is not None:
            return dict(sorted((dict.fromkeys(queues, Stats()) | found).items()))
        # A broker forgets the jobs that were given up on; the store doesn't.
        try:
            store = self._loops.get().store()
        except ConfigurationError:
            return {name: replace(found[name], failed=None, expired=None) for name in sorted(found)}
        selection = Selection(queue=queue, connection=self._name, bound=self._name is None)
        records = await store.call(store.service.count_by_queue, selection)
        if others := sorted({name for name, _ in records} - found.keys()):
            found |= await connection.call(connection.backend.counts, others, only=True)
        return {
            name: replace(
                found[name],
                failed=records.get((name, "failed"), 0),
                expired=records.get((name, "expired"), 0),
            )
            for name in sorted(found)
        }

    def _show(self, job: StoredJob) -> JobRecord:
        options = readable_options(job.options)
        policy = options.policy(job.worker_retry)
        return JobRecord(
            id=job.id,
            name=job.name,
            queue=job.queue,
            status=job.status,
            attempts=job.attempts,
            max_attempts=None if policy is None else policy.max_attempts,
            error=job.error,
            args=self._setup.redact(job.name, job.args),
            run_at=to_datetime(job.run_at),
            expires_at=to_datetime(job.expires_at),
            created_at=to_datetime(job.created_at),
            finished_at=to_datetime(job.finished_at),
            priority=options.priority,
            metadata=dict(options.metadata),
            progress=read_progress(job.progress),
        )


def _queue(queue: str | None) -> str | None:
    return None if queue is None else check_queue(queue)


def _add_up(parts: Iterable[Stats]) -> Stats:
    total = asdict(Stats())
    for part in parts:
        for field, figure in asdict(part).items():
            if figure is None or total[field] is None:
                total[field] = None
            elif field == "oldest_ready_age":
                total[field] = max(total[field], figure)
            else:
                total[field] += figure
    return Stats(**total)
