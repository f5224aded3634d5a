"""Turns an async function of the app into a command."""

import asyncio
import logging
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import click

from aqueue import AqueueError, JobQueue
from aqueue.cli import typos
from aqueue.model.text import describe, printable
from aqueue.worker import logs, usage
from aqueue.worker.loading import load_app

App = JobQueue[Any]
Action = Callable[..., Coroutine[Any, Any, int | None]]


def with_app(action: Action) -> Callable[..., None]:
    """`action` is given the app and the command's options, and may return an exit code."""

    @wraps(action)
    def command(**options: Any) -> None:
        async def perform(app: App) -> int | None:
            try:
                return await action(app, **options)
            finally:
                await app.close()

        with _plain_errors():
            path = usage.chosen_app()
            app = JobQueue() if path is None else load_app(path)
            with _warnings_shown(), typos.new_files_noted(app):
                code = asyncio.run(perform(app))
            typos.note_similar_queues(app, options.get("queues") or [options.get("queue")])
        if code:
            sys.exit(code)

    return usage.app_option(command)


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (click.ClickException, BrokenPipeError):
        raise
    except AqueueError as error:
        raise click.ClickException(printable(str(error))) from None
    except Exception as error:
        if isinstance(error, ValueError | TypeError) and _is_ours(error):
            raise click.UsageError(str(error)) from None
        click.echo("\n".join(logs.with_margin(traceback.format_exc())), err=True)
        raise click.ClickException(printable(": ".join(describe(error)))) from None


def _is_ours(error: Exception) -> bool:
    """False if it came from the app's own code, such as a listener, which is no wrong usage."""
    packages = [
        str(frame.f_globals.get("__name__")).partition(".")[0]
        for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    return [name for name in packages if name not in sys.stdlib_module_names][-1] == "aqueue"


@contextmanager
def _warnings_shown() -> Iterator[None]:
    """Show aqueue's own, unless the app has set up logging. A driver's only repeat the error."""
    handler = logging.NullHandler() if logging.root.handlers else logs.Lines(sys.stderr)
    handler.addFilter(logging.Filter("aqueue"))
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
