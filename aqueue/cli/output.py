"""Everything that the commands print. No text given to this module is ever interpreted."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from aqueue.model.text import printable


def say(line: str) -> None:
    click.echo(printable(line))


def note(line: str) -> None:
    """On standard error, so that a pipe gets the result alone."""
    print(printable(line), file=sys.stderr)  # Not click.echo: this goes above a progress bar.


def print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def report(as_json: bool, line: str, **figures: object) -> None:
    """What a command did: as a sentence, or as its figures."""
    if as_json:
        print_json(figures)
    else:
        say(line)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_text(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S}"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, Mapping):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return printable(str(value))


def shows_progress() -> bool:
    return sys.stderr.isatty()


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function to tell how many are done. The bar shows only on a terminal."""
    if not shows_progress():
        yield lambda _: None
        return
    columns = (title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda done: bar.update(task, completed=done)
