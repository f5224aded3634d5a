"""`stats`, `ready`, `history` and `show`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from aqueue import ConfigurationError, FailedJob, JobNotFoundError, JobRecord, Stats
from aqueue.cli import options, views
from aqueue.cli.output import note, print_json, say
from aqueue.cli.running import App, with_app
from aqueue.cli.tables import print_fields, print_table
from aqueue.model.job import STATUSES, to_status

_MOST_RECORDS = 1000


@click.command()
@options.queue
@options.connection
@options.as_json
@with_app
async def stats(app: App, queue: str | None, connection: str | None, as_json: bool) -> None:
    """Count the jobs of each queue by status.

    Ready jobs are the pending ones that a worker could claim now, and Oldest is how long the first
    of them has been due. A dash is a figure that the backend doesn't know.
    """
    source = app.connection(connection)
    queues = {queue: await source.stats(queue)} if queue else await source.stats_by_queue()
    paused = await source.paused() if source.backend.keeps_history else []
    paused = [name for name in paused if queue in (None, name)]
    if as_json:
        total = next(iter(queues.values())) if len(queues) == 1 else await source.stats()
        print_json({**asdict(total), "queues": queues, "paused": paused})
        return
    print_table([_stats_row(*each) for each in queues.items()], "There are no queues.")
    if paused:
        say(f"Paused: {', '.join(paused)}")


def _stats_row(queue: str, counts: Stats) -> dict[str, Any]:
    age = counts.oldest_ready_age
    return {
        "Queue": queue,
        "Pending": counts.pending,
        "Ready": counts.ready,
        "Running": counts.in_progress,
        "Completed": counts.completed,
        "Failed": counts.failed,
        "Expired": counts.expired,
        "Cancelled": counts.cancelled,
        "Oldest": None if age is None or not counts.ready else _age(age),
    }


def _age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{seconds:.0f}s"


@click.command()
@options.queue
@options.limit(10)
@options.connection
@options.as_json
@with_app
async def ready(
    app: App, queue: str | None, limit: int, connection: str | None, as_json: bool
) -> None:
    """List the jobs that would be claimed next."""
    _print_jobs(await app.connection(connection).ready(limit, queue), as_json, "No job is ready.")


@click.command()
@click.option(
    "--status",
    default="failed",
    type=to_status,
    metavar="STATUS",
    show_default=True,
    help=f"One of {', '.join(STATUSES)}.",
)
@options.queue
@options.name
@options.limit(50)
@options.connection
@options.as_json
@with_app
async def history(app: App, connection: str | None, as_json: bool, **which: Any) -> None:
    """List the jobs with one status.

    Finished ones come newest first.
    """
    jobs = await app.connection(connection).history(**which)
    _print_jobs(jobs, as_json, f"No {which['status']} jobs.")


def _print_jobs(jobs: Sequence[JobRecord], as_json: bool, when_empty: str) -> None:
    if as_json:
        print_json(jobs)
    else:
        print_table([views.job_row(job) for job in jobs], when_empty)


@click.command()
@click.argument("typed_id", metavar="ID")
@options.connection
@options.as_json
@with_app
async def show(app: App, typed_id: str, connection: str | None, as_json: bool) -> None:
    """Show a job and its failed-job records in full.

    ID is the job's id, or that of one of its records.
    """
    # Either half is worth showing when the other isn't set up, such as a connection that is gone.
    missing: list[ConfigurationError] = []
    records: list[FailedJob] = []
    job_id, job = typed_id, None
    try:
        failed = app.connection(connection).failed
        if (record := await failed.get(typed_id)) is not None:
            job_id = record.job_id
        records = await failed.list(_MOST_RECORDS, job_id=job_id)
    except ConfigurationError as error:
        missing.append(error)
    try:
        source = app.connection(records[-1].connection if records else connection)
        job = await source.get(job_id) if source.backend.keeps_history else None
    except ConfigurationError as error:
        if not records:
            raise
        missing.append(error)
    if job is None and not records:
        why = "".join(f" ({error})" for error in missing)
        raise JobNotFoundError(f"there is no job or record with the id {typed_id!r:.80}{why}")
    if as_json:
        print_json({"job": job, "records": [views.record_json(each) for each in records]})
    else:
        _print_in_full(job, records)
    for problem in missing:
        note(f"Not all could be looked up: {problem}")


def _print_in_full(job: JobRecord | None, records: Sequence[FailedJob]) -> None:
    parts = [] if job is None else [(f"Job {job.id}", views.job_fields(job))]
    parts += [(f"Failed-job record {each.id}", views.record_fields(each)) for each in records]
    for index, (title, fields) in enumerate(parts):
        if index:
            say("")
        print_fields(title, fields)
