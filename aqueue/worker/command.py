"""`python -m aqueue.worker`, which is also `aqueue worker`."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import click

from aqueue.model.errors import AqueueError
from aqueue.model.retry import Retry
from aqueue.model.sensitive import attached, masked_exception
from aqueue.model.text import describe, printable
from aqueue.runtime import log
from aqueue.worker import logs, process, usage
from aqueue.worker.loading import load_app
from aqueue.worker.parameters import CONNECTION, SECONDS, Number
from aqueue.worker.probes import Probes
from aqueue.worker.worker import Worker

F = TypeVar("F", bound=Callable[..., Any])

_WORKER = Worker.__init__.__kwdefaults__ or {}
_RETRY = Retry()


def _option(flag: str, default: object, kind: Any, description: str) -> Callable[[F], F]:
    metavar = "N" if kind is int else None
    return click.option(
        flag, default=default, type=kind, metavar=metavar, help=description, show_default=True
    )


@click.command("worker", cls=usage.Command, context_settings=usage.SETTINGS)
@click.argument("app_path", metavar="[MODULE[:APP]]", required=False)
@usage.app_option
@click.option(
    "--queue",
    "queues",
    metavar="A,B",
    multiple=True,
    help="Queues in strict order. Without it, default and every queue that a job names take turns.",
)
@_option("--connection", None, CONNECTION, "Serve a named connection, not the bound one.")
@_option("--concurrency", _WORKER["concurrency"], int, "Jobs run at once.")
@_option("--grace", _WORKER["grace"], SECONDS, "How long running jobs get after a stop.")
@_option(
    "--maintenance-interval",
    _WORKER["maintenance_interval"],
    Number("seconds", or_none=True),
    "How often to recover abandoned jobs and expire overdue ones.",
)
@_option("--max-jobs", None, int, "Stop after this many attempts.")
@_option("--max-runtime", None, SECONDS, "Stop after this long.")
@_option("--max-memory-mb", None, Number("mb"), "Stop once the process is this large.")
@click.option("--until-empty", is_flag=True, help="Stop when nothing is ready or running.")
@_option("--max-attempts", _RETRY.max_attempts, int, "For jobs with no retry policy of their own.")
@_option("--base-delay", _RETRY.base_delay, SECONDS, "The first delay; it doubles per attempt.")
@_option("--max-delay", _RETRY.max_delay, SECONDS, "The longest delay.")
@_option("--jitter", _RETRY.jitter, Number("0..1"), "How much of a delay is left to chance.")
@_option("--http-port", None, int, "Serve /live, /ready and /metrics on this port.")
@_option("--http-host", "127.0.0.1", str, "The address that --http-port listens on.")
@_option("--log-level", "info", click.Choice(logs.LEVELS, False), "The least that is logged.")
@_option("--log-format", "text", click.Choice(list(logs.FORMATS), False), "On standard error.")
def main(
    app_path: str | None,
    queues: tuple[str, ...],
    http_port: int | None,
    http_host: str,
    log_level: str,
    log_format: str,
    **options: Any,
) -> None:
    """Run the jobs of an app, such as myapp.jobs or myapp.jobs:app.

    The first SIGTERM or SIGINT stops claiming and gives running jobs the grace; the second cuts
    the grace short. Both exit 0. A fatal error exits 1.
    """
    if not (app_path := app_path or usage.chosen_app()):
        raise click.UsageError("name the app, as in myapp.jobs, or set AQUEUE_APP")
    process.on_stop_signal(sys.exit)  # Nothing is claimed yet.
    lines = logs.install(log_level, log_format)
    try:
        app = load_app(app_path)
    except AqueueError as error:
        sys.exit(_report(error, lines))
    log.logger.disabled = False  # An app's dictConfig() silences the loggers made before it.
    try:
        retry = Retry(**{name: options.pop(name) for name in vars(_RETRY)})
        worker = Worker(app, queues=queues or None, retry=retry, **options)
        probes = None if http_port is None else Probes(worker, http_port, http_host)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    for queue in " ".join(queues).replace(",", " ").split():
        if near := usage.nearest(queue, app.queue_names):
            log.event(logging.WARNING, "No job names this queue", queue=queue, similar=near)
    process.on_stop_signal(_stopper(worker))
    process.run_and_exit(_serve(worker, probes, lines))


def _stopper(worker: Worker) -> Callable[[], None]:
    signalled = False

    def stop() -> None:
        nonlocal signalled
        worker.stop()
        # It has no outcome to store, and may be stuck starting, in a lifespan that hangs.
        if signalled and not worker.healthy and not worker.processed:
            process.exit_soon(0)
        signalled = True

    return stop


async def _serve(worker: Worker, probes: Probes | None, lines: logs.Lines) -> int:
    """Returns the exit code."""
    lines.follow(asyncio.get_running_loop())
    try:
        try:
            async with probes or nullcontext():
                await worker.run()
        finally:
            await worker.app.close()
    except Exception as error:
        return _report(error, lines)
    finally:
        lines.follow(None)
    return 0


def _report(error: Exception, lines: logs.Lines) -> int:
    """Say in one line why the command ends."""
    exception, message = describe(error, attached(error))
    text = message if isinstance(error, AqueueError) else f"{exception}: {message}"
    log.event(logging.DEBUG, "Cause of the exit", masked_exception(error, attached(error)))
    if isinstance(lines, logs.JsonLines):
        log.event(logging.CRITICAL, "Worker exited", error=text)
    else:
        lines.flush()
        click.echo(f"Error: {printable(text)}", err=True)
    return 1
