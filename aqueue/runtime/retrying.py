"""Retrying records: push the job back, and only then forget its record."""

import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence

from aqueue.failed.store import START, Cursor, FailedStore, Record, Selection
from aqueue.model.errors import AqueueError, RetryRefusedError, UnavailableError
from aqueue.model.job import Job, Plan
from aqueue.model.options import unique_slot, unpack_options
from aqueue.runtime import log, pushing
from aqueue.runtime.connection import Connection
from aqueue.runtime.remote import Remote
from aqueue.runtime.resources import Resources
from aqueue.support.batcher import BATCH_ITEMS, chunks


async def pages(
    store: Remote[FailedStore],
    selection: Selection,
    after: Cursor = START,
    limit: int | None = None,
) -> AsyncIterator[list[Record]]:
    """Records oldest first, a bounded number of them and of their bytes at a time."""
    while limit is None or limit > 0:
        wanted = min(limit or BATCH_ITEMS, BATCH_ITEMS)
        index = await store.call(store.service.index, selection, after, wanted)
        for chunk in chunks(index, lambda entry: entry[1]):
            yield await store.call(store.service.get, [entry[0] for entry in chunk])
        if len(index) < wanted:
            return
        after = index[-1][2]
        limit = None if limit is None else limit - wanted


class Retrier:
    def __init__(
        self, resources: Resources, expires_in: float | None, spacing: float, dry_run: bool
    ) -> None:
        """Each job is due `spacing` seconds after the one before. A dry run changes nothing."""
        self._resources = resources
        self._expires_in = expires_in
        self._spacing = spacing
        self._dry_run = dry_run
        self._delay = 0.0
        self._plans: dict[Plan, Plan] = {}
        # So that 100,000 records don't each wait for the same server.
        self._unreachable: dict[str | None, str] = {}

    async def retry(self, records: Sequence[Record]) -> dict[str, str]:
        """Returns the reason, by record id, for each record that is kept."""
        store = self._resources.store()
        now = await store.call(store.service.now)
        groups: dict[str | None, list[Record]] = defaultdict(list)
        for record in records:
            groups[record.connection].append(record)
        kept: dict[str, str] = {}
        for name, group in groups.items():
            try:
                if name in self._unreachable:
                    raise UnavailableError(self._unreachable[name])
                kept |= await self._requeue(self._resources.connection(name), group, now)
            except AqueueError as error:
                if isinstance(error, UnavailableError):
                    self._unreachable[name] = str(error)
                kept |= {record.id: str(error) for record in group}
        retried = [record for record in records if record.id not in kept]
        if retried and not self._dry_run:
            await store.call(store.service.forget, [record.id for record in retried])
            for record in retried:
                log.event(logging.INFO, "Job re-queued", id=record.job_id)
        return kept

    async def _requeue(
        self, connection: Connection, records: list[Record], now: float
    ) -> dict[str, str]:
        await connection.open()
        self._plans.clear()
        kept: dict[str, str] = {}
        jobs: dict[str, Job] = {}  # A job that was recorded twice goes back once.
        for record in records:
            try:
                job = self._job_of(record, now)
                pushing.check(connection, [job])
            except AqueueError as error:
                kept[record.id] = str(error)
            else:
                jobs[job.id] = job
                self._delay += self._spacing
        if jobs and not self._dry_run:
            refused = await connection.call(connection.backend.requeue, list(jobs.values()))
            kept |= {each.id: refused[each.job_id] for each in records if each.job_id in refused}
            connection.setup.wake_workers(connection.name, {each.queue for each in records})
        return kept

    def _job_of(self, record: Record, now: float) -> Job:
        definition = self._resources.setup.definitions.get(record.name)
        if definition is None:
            raise RetryRefusedError(f"no job named {record.name!r} is registered in this process")
        definition.codec.decode(record.args)
        options = unpack_options(record.options)
        expires_at = record.expires_at if self._expires_in is None else None
        if expires_at is not None and expires_at <= now + self._delay:
            raise RetryRefusedError("its deadline has passed; give it a new one with expires_in")
        plan = Plan(
            name=record.name,
            queue=record.queue,
            options=record.options,
            priority=options.priority,
            delay=self._delay,
            expires_at=expires_at,
            expires_in=None if self._expires_in is None else self._delay + self._expires_in,
            scheduled_for=record.scheduled_for,
            unique_slot=unique_slot(record.name, options.unique_key),
            unique_waiting=options.unique_while == "waiting",
        )
        return Job(record.job_id, record.args, self._plans.setdefault(plan, plan))
