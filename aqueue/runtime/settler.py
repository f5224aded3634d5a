"""Stores outcomes. This is the only place where a job is given up on: record first, then delete."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from aqueue.failed.store import Record
from aqueue.model.errors import AqueueError, FailedJobWriteError, UnavailableError
from aqueue.model.ids import new_record_id
from aqueue.model.job import Outcome
from aqueue.model.text import storable
from aqueue.runtime import reporting
from aqueue.runtime.attempt import Attempt
from aqueue.runtime.connection import Connection
from aqueue.runtime.limiter import Limiter
from aqueue.runtime.resources import Resources
from aqueue.support.batcher import chunks

RECORD_SECONDS = 10.0


class Settler:
    def __init__(self, resources: Resources, connection: Connection, limiter: Limiter) -> None:
        self._resources = resources
        self._connection = connection
        self._limiter = limiter

    async def settle(self, attempts: Sequence[Attempt]) -> None:
        """Store the outcomes, and mark the attempts that turn out to be lost.

        Safe to call again after any error. After `FailedJobWriteError` nothing has been deleted,
        and a second call hands back the jobs that have no record.
        """
        await self._record([each for each in attempts if each.failure and each.gives_up])
        await self._store(attempts)  # Second: a crash in between must leave both, never neither.
        await self._limiter.release(attempts)

    async def settle_and_report(self, attempts: Sequence[Attempt]) -> None:
        """For callers that don't ride out an outage. Raises a listener's error at the end."""
        errors: list[BaseException] = []
        try:
            await self.settle(attempts)
        except FailedJobWriteError as error:
            errors.append(error)
            with suppress(AqueueError):
                await self.settle(attempts)
        stored = [attempt for attempt in attempts if attempt.stored]
        await reporting.report(self._connection.setup.listeners, stored, errors.append)
        if errors:
            raise errors[0]

    async def _record(self, attempts: list[Attempt]) -> None:
        unrecorded = (attempt for attempt in attempts if attempt.record_id is None)
        try:
            for chunk in chunks(unrecorded, lambda attempt: len(attempt.delivery.args)):
                records = [self._record_of(attempt) for attempt in chunk]
                store = self._resources.store()
                await store.persist(
                    lambda _: store.service.add(records),  # noqa: B023
                    seconds=RECORD_SECONDS,
                    repeat_on=UnavailableError,
                )
                for attempt, record in zip(chunk, records, strict=True):
                    attempt.record_id = record.id
        except Exception as error:
            kept = [attempt for attempt in attempts if attempt.record_id is None]
            for attempt in kept:
                self._keep(attempt)
            others = f" and {len(kept) - 1} more" if len(kept) > 1 else ""
            raise FailedJobWriteError(
                f"job {kept[0].delivery.id}{others} could not be recorded as failed, and so "
                f"stayed in the queue: {error}"
            ) from error

    def _keep(self, attempt: Attempt) -> None:
        reporting.log_failure(logging.ERROR, "Job could not be recorded", attempt)
        if attempt.delivery.kind == "claimed":
            attempt.hand_back(self._connection.setup.lease)
        else:
            attempt.outcome = None  # It stays leased, and is taken over again when that ends.

    def _record_of(self, attempt: Attempt) -> Record:
        delivery, outcome, failure = attempt.delivery, attempt.outcome, attempt.failure
        assert outcome is not None and failure is not None
        return Record(
            id=new_record_id(),
            job_id=storable(delivery.id, 64),
            connection=self._connection.name,
            queue=delivery.queue,
            name=storable(delivery.name, 200),
            args=delivery.args,
            options=delivery.options,
            attempts=delivery.attempt - outcome.refund,
            status=outcome.status,
            exception=failure.exception,
            message=failure.message,
            scheduled_for=delivery.scheduled_for,
            expires_at=delivery.expires_at,
        )

    async def _store(self, attempts: Sequence[Attempt]) -> None:
        connection = self._connection
        await connection.save_progress(attempts)  # While the token still holds the job.
        unstored = [each for each in attempts if not each.stored and each.outcome is not None]
        for chunk in chunks(unstored, _weight):
            lost = set(await connection.persist(lambda _: self._send(chunk)))  # noqa: B023
            for attempt in chunk:
                attempt.stored = True
                attempt.lost = attempt.outcome in lost
            if connection.setup.meter is not None:
                connection.setup.meter(connection.name, chunk)

    async def _send(self, attempts: list[Attempt]) -> list[Outcome]:
        repeated, attempts[0].sent = attempts[0].sent, True
        return await self._connection.backend.settle(
            [attempt.outcome for attempt in attempts if attempt.outcome is not None],
            keep_completed=self._connection.setup.keep_completed,
            repeated=repeated,
        )


def _weight(attempt: Attempt) -> int:
    outcome = attempt.outcome
    return len(outcome.result) if outcome is not None and outcome.result else 0
