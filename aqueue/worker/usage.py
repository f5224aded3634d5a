"""What every command shares: `--app`, wrong usage told in one line, and hints at typos."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import click

from aqueue.model.text import printable

SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

_APP = "aqueue.app"


class Command(click.Command):
    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with _one_line():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        with _one_line():
            return super().invoke(ctx)


@contextmanager
def _one_line() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        # With no context, click prints no synopsis above the error.
        raise click.UsageError(printable(" ".join(error.format_message().split()))) from None


def _remember_app(ctx: click.Context, _: click.Parameter, path: str | None) -> None:
    if path is not None:
        ctx.meta[_APP] = path


#: Goes on a group and on its commands alike; the one typed last wins.
app_option = click.option(
    "--app",
    metavar="MODULE[:APP]",
    expose_value=False,
    callback=_remember_app,
    help="The app, such as myapp.jobs.  [default: AQUEUE_APP]",
)


def chosen_app() -> str | None:
    path: str = click.get_current_context().meta.get(_APP, os.environ.get("AQUEUE_APP", ""))
    return path.strip() or None


def nearest(typed: str, known: Iterable[str]) -> str | None:
    """The known name that an unknown one is likely to be a typo of."""
    names = list(known)
    return None if typed in names else next(iter(get_close_matches(typed, names, 1, 0.75)), None)
