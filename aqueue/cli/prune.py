"""`prune failed` and `prune history`."""

import click

from aqueue.cli import options
from aqueue.cli.output import counted, progress, report, shows_progress
from aqueue.cli.running import App, with_app
from aqueue.model.job import FINISHED
from aqueue.worker.parameters import Number
from aqueue.worker.usage import app_option

_hours = click.option(
    "--hours", type=Number("hours"), required=True, help="Delete what is older than this."
)


@click.group()
@app_option
def prune() -> None:
    """Delete old failed-job records or old history."""


@prune.command()
@_hours
@options.as_json
@with_app
async def failed(app: App, hours: float, as_json: bool) -> None:
    """Delete old failed-job records.

    Their jobs can't be retried afterwards.
    """
    before = options.ago(hours * 3600)
    total = await app.failed.count(until=before) if shows_progress() else None
    with progress("Pruning", total) as show_done:
        count = await app.failed.prune(before, on_progress=show_done)
    report(as_json, f"Pruned {counted(count, 'failed-job record')}.", pruned=count)


@prune.command(context_settings={"allow_extra_args": True})
@_hours
@click.option(
    "--status",
    "statuses",
    metavar="STATUS...",
    multiple=True,
    help=f"Any of {', '.join(FINISHED)}.  [default: completed]",
)
@options.connection
@options.as_json
@with_app
async def history(
    app: App, hours: float, statuses: tuple[str, ...], connection: str | None, as_json: bool
) -> None:
    """Delete the history of jobs that finished long ago.

    Failed-job records stay.
    """
    more = click.get_current_context().args  # An option takes one word: `--status failed expired`.
    if more and not statuses:
        raise click.UsageError(f"unexpected argument {more[0]!r:.60}; statuses follow --status")
    chosen = options.words([*statuses, *more]) if statuses else ["completed"]
    with progress("Pruning") as show_done:
        count = await app.connection(connection).prune(
            options.ago(hours * 3600), chosen, on_progress=show_done
        )
    report(as_json, f"Pruned {counted(count, 'finished job')}.", pruned=count)
