"""What is said about stored outcomes: to the log, and to listeners."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

from aqueue.model.durations import to_datetime
from aqueue.model.errors import ForeignMessageError
from aqueue.model.records import MaintenanceReport
from aqueue.model.sensitive import masked_exception
from aqueue.runtime import log
from aqueue.runtime.attempt import Attempt, RunningJob
from aqueue.runtime.listeners import Listeners

OnError = Callable[[BaseException], None]


async def report(listeners: Listeners, attempts: Sequence[Attempt], on_error: OnError) -> None:
    _log_outcomes(attempts)
    if listeners.hooks:
        await _tell_listeners(listeners, attempts, on_error)


def _log_outcomes(attempts: Sequence[Attempt]) -> None:
    verbose = log.logger.isEnabledFor(logging.INFO)
    taken_over = False
    for attempt in attempts:
        delivery, outcome = attempt.delivery, attempt.outcome
        if outcome is None:
            continue
        taken_over = taken_over or delivery.kind != "claimed"
        if attempt.lost:
            log_lost(attempt)
        elif outcome.status == "completed":
            if verbose:
                log.event(logging.INFO, "Job completed", id=delivery.id)
        elif attempt.failure is None:
            text = "Job cancelled" if outcome.status == "cancelled" else "Job released"
            log.event(logging.INFO, text, id=delivery.id)
        elif isinstance(delivery.problem, ForeignMessageError):
            log.event(
                logging.WARNING,
                "Message is not a job",
                queue=delivery.queue,
                error=attempt.failure.text,
                failed_job_id=attempt.record_id,
            )
        elif outcome.status == "pending":
            log_failure(logging.WARNING, "Job failed, will retry", attempt)
        elif outcome.status == "failed":
            log_failure(logging.ERROR, "Job permanently failed", attempt)
        elif delivery.kind != "overdue":
            log_failure(logging.ERROR, "Job expired after failure", attempt)
    if taken_over:
        if (recovered := tally(attempts, "abandoned")) != MaintenanceReport():
            log.event(
                logging.WARNING,
                "Reclaimed stuck jobs",
                requeued=recovered.requeued,
                failed=recovered.failed,
                expired=recovered.expired,
            )
        if expired := tally(attempts, "overdue").expired:
            log.event(logging.WARNING, "Pending jobs expired", count=expired)


def log_lost(attempt: Attempt) -> None:
    before = "completion" if attempt.failure is None else "failure"
    log.event(logging.WARNING, f"Job ownership lost before {before}", id=attempt.delivery.id)


def log_failure(level: int, text: str, attempt: Attempt) -> None:
    delivery, outcome, failure = attempt.delivery, attempt.outcome, attempt.failure
    if outcome is None or failure is None or not log.logger.isEnabledFor(level):
        return
    again = outcome.status == "pending"
    context: dict[str, Any] = {
        "id": delivery.id,
        "attempt": delivery.attempt,
        "next_run": to_datetime(attempt.now() + outcome.delay) if again else None,
        "error": failure.text,
    }
    if not again:
        context |= {"failed_job_id": attempt.record_id, "args": RunningJob(attempt).redacted_args}
    log.event(level, text, masked_exception(failure.error, failure.secrets), **context)


def tally(attempts: Sequence[Attempt], kind: str) -> MaintenanceReport:
    statuses = [
        attempt.outcome.status
        for attempt in attempts
        if attempt.delivery.kind == kind and attempt.outcome and attempt.stored and not attempt.lost
    ]
    return MaintenanceReport(
        statuses.count("pending"), statuses.count("failed"), statuses.count("expired")
    )


async def _tell_listeners(
    listeners: Listeners, attempts: Sequence[Attempt], on_error: OnError
) -> None:
    told = (_tell(listeners, attempt, on_error) for attempt in attempts if not attempt.lost)
    if listeners.any_async:  # Side by side, or one slow hook would set the pace of all jobs.
        await asyncio.gather(*told)
    else:
        for each in told:
            await each
    if (recovered := tally(attempts, "abandoned")) != MaintenanceReport():
        failed = recovered.failed + recovered.expired
        await listeners.call("on_reclaimed", on_error, recovered.requeued, failed)


async def _tell(listeners: Listeners, attempt: Attempt, on_error: OnError) -> None:
    job, outcome = RunningJob(attempt), attempt.outcome
    if outcome is not None and (attempt.delivery.kind == "claimed" or attempt.announced):
        if outcome.status == "completed":
            await listeners.call("on_completed", on_error, job)
        elif attempt.failure is None:
            await listeners.call("on_released", on_error, job)
        else:
            permanent = attempt.gives_up
            await listeners.call("on_failed", on_error, job, attempt.failure.error, permanent)
    if attempt.record_id is not None:
        await listeners.call("on_failed_permanently", on_error, job, attempt.record_id)
