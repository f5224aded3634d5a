"""`push`, `cancel`, `pause`, `resume`, `clear` and `maintain`."""

import sys
from dataclasses import asdict
from typing import Any

import click

from aqueue import JobNotFoundError
from aqueue.cli import options
from aqueue.cli.output import counted, note, progress, report
from aqueue.cli.running import App, with_app
from aqueue.worker.parameters import NAME, SECONDS
from aqueue.worker.usage import nearest


@click.command()
@click.argument("name", type=NAME)
@click.option(
    "--args",
    default="{}",
    metavar="JSON",
    help="""By parameter name, as in '{"user_id": 42}'; or - to read standard input.""",
)
@click.option("--queue", type=options.queue_name, metavar="NAME", help="Not the job's own queue.")
@click.option("--delay", type=SECONDS, help="Make it due after this long.")
@click.option("--priority", type=int, metavar="N", help="Higher runs first.")
@click.option("--expires-in", type=SECONDS, help="Don't start it after this long.")
@click.option("--unique-key", metavar="KEY", help="Push nothing if a job already has this key.")
@options.connection
@options.as_json
@with_app
async def push(
    app: App, name: str, args: str, connection: str | None, as_json: bool, **typed: Any
) -> None:
    """Push a job by name, and print its id.

    With the app, the arguments are checked and the job's own options apply.
    """
    given = {option: value for option, value in typed.items() if value is not None}
    text = sys.stdin.read() if args == "-" else args
    ref = await app.connection(connection).push(name, text, **given)
    report(as_json, ref.id, id=ref.id, duplicate=ref.duplicate)
    if ref.duplicate:
        note("Nothing was pushed: this job already has the unique key.")
    if app.job_names and name not in app.job_names:
        hint = f" Did you mean {near}?" if (near := nearest(name, app.job_names)) else ""
        note(f"Pushed, but this app has no job named {name}.{hint}")


@click.command()
@click.argument("typed_ids", metavar="JOB_ID...", nargs=-1, required=True)
@options.connection
@options.as_json
@with_app
async def cancel(
    app: App, typed_ids: tuple[str, ...], connection: str | None, as_json: bool
) -> int:
    """Stop waiting or running jobs.

    Exits 1 if one had already finished.
    """
    source, ids = app.connection(connection), options.ids(typed_ids)
    for job_id in ids:
        if await source.get(job_id) is None:
            raise JobNotFoundError(f"there is no job with the id {job_id!r:.80}")
    finished = [job_id for job_id in ids if not await source.cancel(job_id)]
    for job_id in finished:
        note(f"job {job_id} had already finished")
    count = len(ids) - len(finished)
    report(as_json, f"Cancelled {counted(count, 'job')}.", cancelled=count, finished=len(finished))
    return 1 if finished else 0


def _queue_list(_: click.Context, __: click.Parameter, typed: tuple[str, ...]) -> list[str]:
    try:
        return [options.queue_name(word) for word in options.words(typed) or [""]]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_queues = click.argument(
    "queues", metavar="QUEUE...", nargs=-1, required=True, callback=_queue_list
)


@click.command()
@_queues
@options.connection
@options.as_json
@with_app
async def pause(app: App, queues: list[str], connection: str | None, as_json: bool) -> None:
    """Let no worker claim from these queues.

    Running jobs go on, and so do pushes.
    """
    for queue in queues:
        await app.connection(connection).pause(queue)
    report(as_json, f"Paused {', '.join(queues)}.", paused=queues)


@click.command()
@_queues
@options.connection
@options.as_json
@with_app
async def resume(app: App, queues: list[str], connection: str | None, as_json: bool) -> None:
    """Let workers claim from paused queues again."""
    for queue in queues:
        await app.connection(connection).resume(queue)
    report(as_json, f"Resumed {', '.join(queues)}.", resumed=queues)


@click.command()
@click.option("--queue", type=options.queue_name, metavar="NAME", required=True, help="The queue.")
@click.option("--force", is_flag=True, help="Confirm that its jobs are to be lost.")
@options.connection
@options.as_json
@with_app
async def clear(app: App, queue: str, force: bool, connection: str | None, as_json: bool) -> None:
    """Drop the jobs that wait in a queue, for good.

    Nothing is recorded, and running jobs go on. On SQS and RabbitMQ delayed jobs remain.
    """
    if not force:
        raise click.UsageError(f"this drops the waiting jobs of {queue} for good; add --force")
    source = app.connection(connection)
    with progress("Clearing"):
        count = await source.clear(queue)
    remain = "" if source.backend.clears_delayed else " Delayed jobs remain."
    report(as_json, f"Cleared {counted(count, 'job')} from {queue}.{remain}", cleared=count)


@click.command()
@options.connection
@options.as_json
@with_app
async def maintain(app: App, connection: str | None, as_json: bool) -> None:
    """Recover abandoned jobs and expire overdue ones.

    One run recovers up to 100 attempts whose lease ended. Workers do this by themselves, unless
    they run with --maintenance-interval none.
    """
    done = await app.connection(connection).maintain()
    line = f"Requeued {done.requeued:,}, failed {done.failed:,}, expired {done.expired:,}."
    report(as_json, line, **asdict(done))
