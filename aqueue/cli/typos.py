"""Notes about mistyped names that no command can refuse, because any name is valid."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from aqueue import ConfigurationError, JobQueue
from aqueue.cli.output import note
from aqueue.support.urls import Url
from aqueue.worker.usage import nearest


def note_similar_queues(app: JobQueue[Any], typed: Iterable[str | None]) -> None:
    for queue in filter(None, typed):
        if near := nearest(queue, app.queue_names):
            note(f"No job of this app names the queue {queue}. Did you mean {near}?")


@contextmanager
def new_files_noted(app: JobQueue[Any]) -> Iterator[None]:
    """A wrong SQLite path, or a wrong folder, would otherwise pass for an empty queue."""
    paths = {url.path for url in _urls(app) if url.kind == "sqlite"}
    missing = sorted(path for path in paths if not _exists(path))
    yield
    for path in filter(_exists, missing):
        note(f"{path} didn't exist, and was created.")


def _urls(app: JobQueue[Any]) -> Iterator[Url]:
    """Those that are valid. The command itself reports a wrong one, if it needs it."""
    settings = app._setup.settings
    for name in (None, *app.connection_names):
        with suppress(ConfigurationError):
            yield settings.url(name)
    with suppress(ConfigurationError, ValueError):
        yield settings.failed_url()


def _exists(path: str) -> bool:
    try:
        return Path(path).exists()
    except OSError:  # Such as a folder that this user can't read.
        return False
