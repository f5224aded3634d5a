"""`failed`, `retry` and `forget`."""

from collections.abc import Iterable
from typing import Any

import click

from aqueue import JobNotFoundError, RetryRefusedError, RetryReport
from aqueue.cli import options, views
from aqueue.cli.output import counted, note, print_json, progress, report, shows_progress
from aqueue.cli.running import App, with_app
from aqueue.cli.tables import print_table
from aqueue.worker.parameters import SECONDS


@click.command()
@options.filters
@options.limit(50)
@click.option("--after", metavar="ID", help="Go on after this record.")
@options.as_json
@with_app
async def failed(app: App, limit: int, after: str | None, as_json: bool, **filters: Any) -> None:
    """List the jobs that were given up on, oldest first.

    Each row is a record in the failed-jobs store, and its ID is what retry and forget take.
    """
    records = await app.failed.list(limit, after, **filters)
    if as_json:
        print_json([views.record_json(record) for record in records])
        return
    print_table([views.record_row(record) for record in records], "No failed jobs.")
    if len(records) == limit and await app.failed.list(1, records[-1], **filters):
        total = await app.failed.count(**filters)
        note(f"{limit:,} of {total:,}. For more: --after {records[-1].id}")


@click.command()
@click.argument("typed_ids", metavar="[ID]...", nargs=-1)
@click.option("--all", "everything", is_flag=True, help="Every record that the filters select.")
@options.filters
@click.option("--expires-in", type=SECONDS, help="Give each job a new deadline.")
@click.option("--spread", type=SECONDS, help="With --all, space the jobs over this long.")
@click.option("--dry-run", is_flag=True, help="Check and count, but change nothing.")
@options.as_json
@with_app
async def retry(
    app: App,
    typed_ids: tuple[str, ...],
    everything: bool,
    expires_in: float | None,
    spread: float | None,
    dry_run: bool,
    as_json: bool,
    **filters: Any,
) -> int:
    """Push failed jobs back, and forget their records.

    Give the records' ids, or --all. A record whose job can't be pushed back is kept and named with
    the reason, and the command exits 1. It needs the app, to check that each job still fits.
    """
    ids = options.ids(typed_ids)
    if everything == bool(ids):
        raise click.UsageError("give either the ids of records or --all")
    if ids and (spread is not None or any(each not in (None, False) for each in filters.values())):
        raise click.UsageError("filters and --spread go with --all, not with ids")
    done = RetryReport()
    try:
        if everything:
            await _retry_all(app, done, expires_in, spread or 0, dry_run, filters)
        else:
            await _retry_each(app, done, expires_in, ids, dry_run)
    except BaseException:
        if done != RetryReport():
            note(f"Stopped early. {_summary(done, dry_run)}")
        raise
    report(as_json, _summary(done, dry_run), retried=done.retried, failed=done.failed)
    if done.failed and not app.job_names:
        note("No jobs are registered: name the app with --app or AQUEUE_APP.")
    return 1 if done.failed else 0


async def _retry_all(
    app: App,
    done: RetryReport,
    expires_in: float | None,
    spread: float,
    dry_run: bool,
    filters: dict[str, Any],
) -> None:
    total = await app.failed.count(**filters) if shows_progress() else None
    with progress("Checking" if dry_run else "Retrying", total) as show_done:

        def on_progress(so_far: RetryReport) -> None:
            done.retried, done.failed = so_far.retried, so_far.failed
            show_done(done.retried + done.failed)

        await app.failed.retry_all(
            expires_in=expires_in,
            spread=spread,
            dry_run=dry_run,
            on_progress=on_progress,
            on_kept=lambda record_id, why: _note_kept(f"record {record_id} was kept: {why}"),
            **filters,
        )


async def _retry_each(
    app: App, done: RetryReport, expires_in: float | None, ids: list[str], dry_run: bool
) -> None:
    await _require_records(app, ids)
    with progress("Retrying", len(ids)) as show_done:
        for record_id in ids:
            try:
                await app.failed.retry(record_id, expires_in, dry_run=dry_run)
                done.retried += 1
            except RetryRefusedError as error:
                _note_kept(str(error))
                done.failed += 1
            show_done(done.retried + done.failed)


def _note_kept(line: str) -> None:
    note(line.replace("with expires_in", "with --expires-in"))


def _summary(done: RetryReport, dry_run: bool) -> str:
    if dry_run:
        return f"Would retry {done.retried:,}; {done.failed:,} would fail. Nothing was changed."
    return f"Retried {done.retried:,}, failed {done.failed:,}."


@click.command()
@click.argument("typed_ids", metavar="ID...", nargs=-1, required=True)
@options.as_json
@with_app
async def forget(app: App, typed_ids: tuple[str, ...], as_json: bool) -> None:
    """Delete failed-job records without retrying them."""
    ids = options.ids(typed_ids)
    await _require_records(app, ids)
    count = sum([await app.failed.forget(record_id) for record_id in ids])
    report(as_json, f"Forgot {counted(count, 'record')}.", forgotten=count)


async def _require_records(app: App, ids: Iterable[str]) -> None:
    """Before anything is changed, so that a mistyped id leaves no work half done."""
    for each in ids:
        if await app.failed.get(each) is None:
            of_job = await app.failed.list(1, job_id=each)
            hint = f"; it is a job's id, whose record is {of_job[0].id}" if of_job else ""
            raise JobNotFoundError(f"there is no failed-job record with the id {each!r:.80}{hint}")
