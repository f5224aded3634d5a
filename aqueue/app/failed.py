"""`app.failed`: the records of jobs that were given up on."""

import builtins
import logging
from collections.abc import Callable
from datetime import datetime
from typing import TypedDict, Unpack

from msgspec.structs import replace

from aqueue.failed.store import START, Cursor, Record, Selection
from aqueue.model.codec import load_args
from aqueue.model.durations import Duration, to_datetime, to_seconds, to_timestamp
from aqueue.model.errors import JobNotFoundError, RetryRefusedError
from aqueue.model.ids import normal_id
from aqueue.model.job import to_status
from aqueue.model.names import check_connection, check_count
from aqueue.model.options import readable_options, refuse_unknown
from aqueue.model.records import FailedJob, FailureGroup, RetryReport
from aqueue.model.text import storable
from aqueue.runtime import log
from aqueue.runtime.loops import PerLoop
from aqueue.runtime.retrying import Retrier, pages
from aqueue.runtime.setup import Setup
from aqueue.support.batcher import BATCH_ITEMS


class Filters(TypedDict, total=False):
    """With none, every record is selected. `since` is inclusive and `until` is not."""

    queue: str | None
    connection: str | None
    bound: bool
    status: str | None
    name: str | None
    exception: str | None
    job_id: str | None
    message_contains: str | None
    since: datetime | None
    until: datetime | None


class FailedJobs:
    def __init__(self, setup: Setup, loops: PerLoop, connection: str | None) -> None:
        """With a `connection`, only its records are seen."""
        self._setup = setup
        self._loops = loops
        self._connection = connection

    async def list(
        self, limit: int = 50, after: FailedJob | str | None = None, **filters: Unpack[Filters]
    ) -> builtins.list[FailedJob]:
        """Oldest first. `after` is the last record of the previous page, or its id."""
        check_count(limit, "limit")
        cursor: Cursor = START
        if isinstance(after, FailedJob):
            cursor = after._cursor
        elif after is not None:
            record = await self._require(after)
            cursor = (record.failed_at, record.seq)
        found = pages(self._loops.get().store(), self._select(filters), cursor, limit)
        return [self._show(record) async for page in found for record in page]

    async def count(self, **filters: Unpack[Filters]) -> int:
        store = self._loops.get().store()
        return await store.call(store.service.count, self._select(filters))

    async def groups(
        self, limit: int = 100, **filters: Unpack[Filters]
    ) -> builtins.list[FailureGroup]:
        """Records counted by job and exception, largest group first."""
        store = self._loops.get().store()
        selection = self._select(filters)
        return await store.call(store.service.groups, selection, check_count(limit, "limit"))

    async def get(self, id: str) -> FailedJob | None:
        record = await self._find(id)
        return None if record is None else self._show(record)

    async def retry(
        self, id: str, expires_in: Duration | None = None, *, dry_run: bool = False
    ) -> None:
        """Push the job back with its attempts at zero, then forget the record.

        Raises `RetryRefusedError`, and keeps the record, if the job can't be pushed back.
        """
        retrier = Retrier(self._loops.get(), _seconds(expires_in), 0.0, dry_run)
        record = await self._require(id)
        for reason in (await retrier.retry([record])).values():
            raise RetryRefusedError(f"record {record.id} was kept: {reason}")

    async def retry_all(
        self,
        *,
        expires_in: Duration | None = None,
        spread: Duration = 0,
        dry_run: bool = False,
        on_progress: Callable[[RetryReport], None] | None = None,
        on_kept: Callable[[str, str], None] | None = None,
        **filters: Unpack[Filters],
    ) -> RetryReport:
        """Retry the selected records, oldest first, spacing their jobs over `spread` seconds.

        `on_kept` is given the id of each record that can't be retried, and the reason.
        """
        resources, report = self._loops.get(), RetryReport()
        lifetime, seconds = _seconds(expires_in), to_seconds(spread, "spread")
        store, selection = resources.store(), await self._until_now(filters)
        total = await store.call(store.service.count, selection) if seconds else 0
        retrier = Retrier(resources, lifetime, seconds / max(total, 1), dry_run)
        async for records in pages(store, selection):
            kept = await retrier.retry(records)
            report.retried += len(records) - len(kept)
            report.failed += len(kept)
            for record_id, reason in kept.items():
                if on_kept is None:
                    log.event(logging.WARNING, "Record kept", id=record_id, reason=reason)
                else:
                    on_kept(record_id, reason)
            if on_progress is not None:
                on_progress(report)
        return report

    async def forget(self, id: str) -> bool:
        """Delete a record without retrying it. False if there is none."""
        store, record = self._loops.get().store(), await self._find(id)
        return record is not None and await store.call(store.service.forget, [record.id]) > 0

    async def forget_all(
        self, *, on_progress: Callable[[int], None] | None = None, **filters: Unpack[Filters]
    ) -> int:
        """Delete the selected records, but none made after this began, and count them."""
        store, selection = self._loops.get().store(), await self._until_now(filters)
        total, cursor = 0, START
        while index := await store.call(store.service.index, selection, cursor, BATCH_ITEMS):
            total += await store.call(store.service.forget, [entry[0] for entry in index])
            cursor = index[-1][2]
            if on_progress is not None:
                on_progress(total)
        return total

    async def prune(
        self, before: datetime, *, on_progress: Callable[[int], None] | None = None
    ) -> int:
        """Delete the records made before then, and count them."""
        to_timestamp(before, "before")
        return await self.forget_all(until=before, on_progress=on_progress)

    async def _until_now(self, filters: Filters) -> Selection:
        store, selection = self._loops.get().store(), self._select(filters)
        now = await store.call(store.service.now)
        return replace(
            selection, until=now if selection.until is None else min(now, selection.until)
        )

    def _select(self, filters: Filters) -> Selection:
        refuse_unknown(filters, Filters.__optional_keys__)
        connection, bound = filters.get("connection"), bool(filters.get("bound"))
        if connection is not None and self._connection not in (None, check_connection(connection)):
            raise ValueError(f"these are the records of {self._connection}, not of {connection}")
        connection = connection or self._connection
        if connection is not None and bound:
            raise ValueError("give connection or bound, not both")
        status, job_id = filters.get("status"), filters.get("job_id")
        since, until = filters.get("since"), filters.get("until")
        return Selection(
            queue=_text(filters, "queue"),
            connection=connection,
            bound=bound,
            status=None if status is None else to_status(status, ("failed", "expired")),
            name=_text(filters, "name"),
            exception=_text(filters, "exception"),
            job_id=None if job_id is None else normal_id(job_id) or "",
            message_contains=_text(filters, "message_contains"),
            since=None if since is None else to_timestamp(since, "since"),
            until=None if until is None else to_timestamp(until, "until"),
        )

    async def _find(self, id: str) -> Record | None:
        store, normal = self._loops.get().store(), normal_id(id)
        records = [] if normal is None else await store.call(store.service.get, [normal])
        return next((each for each in records if self._connection in (None, each.connection)), None)

    async def _require(self, id: str) -> Record:
        if (record := await self._find(id)) is None:
            raise JobNotFoundError(f"there is no failed-job record with the id {id!r:.80}")
        return record

    def _show(self, record: Record) -> FailedJob:
        options = readable_options(record.options)
        policy = options.policy(None)
        return FailedJob(
            id=record.id,
            job_id=record.job_id,
            connection=record.connection,
            queue=record.queue,
            name=record.name,
            args=load_args(record.args),
            redacted_args=self._setup.redact(record.name, record.args),
            max_attempts=None if policy is None else policy.max_attempts,
            attempts=record.attempts,
            status=record.status,
            exception=record.exception,
            message=record.message,
            failed_at=to_datetime(record.failed_at),
            expires_at=to_datetime(record.expires_at),
            metadata=dict(options.metadata),
            _cursor=(record.failed_at, record.seq),
        )


def _text(filters: Filters, name: str) -> str | None:
    if not isinstance(text := filters.get(name), str | None):
        raise TypeError(f"the filter {name} takes a string, not {type(text).__name__}")
    return None if text is None else storable(text, 4096)


def _seconds(expires_in: Duration | None) -> float | None:
    return None if expires_in is None else to_seconds(expires_in, "expires_in", positive=True)
