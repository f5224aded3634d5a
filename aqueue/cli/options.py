"""Options that several commands take."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import click

from aqueue.model.ids import normal_id
from aqueue.model.names import check_queue
from aqueue.worker.parameters import CONNECTION, NAME

F = TypeVar("F", bound=Callable[..., Any])

_SECONDS_IN = {"S": 1, "M": 60, "H": 3600, "D": 86400}
_EPOCH = datetime.fromtimestamp(0, UTC)


def ago(seconds: float) -> datetime:
    return max(datetime.now(UTC) - timedelta(seconds=min(seconds, 1e10)), _EPOCH)


def moment(typed: str) -> datetime:
    """A date, an ISO time or an age. With no zone it is UTC, as the listings are."""
    text = typed.upper().strip().removesuffix("UTC").strip()
    if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([SMHD])", text):
        return ago(float(age[1]) * _SECONDS_IN[age[2]])
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"{typed!r:.60} is not a date (2030-01-31), an ISO time (2030-01-31T14:00) "
            "or an age (30m, 2h, 7d)."
        ) from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def queue_name(typed: str) -> str:
    return check_queue(typed.strip())


def words(typed: Iterable[str]) -> list[str]:
    """A list, whether commas, spaces or a repeated option part it, without repeats."""
    return list(dict.fromkeys(" ".join(typed).replace(",", " ").split()))


def ids(typed: Iterable[str]) -> list[str]:
    """Text that can't be an id is kept, to be reported as unknown."""
    return list(dict.fromkeys(normal_id(word) or word for word in words(typed)))


def limit(default: int) -> Callable[[F], F]:
    return click.option(
        "--limit", default=default, metavar="N", show_default=True, help="List at most this many."
    )


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
connection = click.option(
    "--connection", type=CONNECTION, help="A named connection, not the bound one."
)
queue = click.option("--queue", type=queue_name, metavar="NAME", help="Only this queue.")
name = click.option("--name", type=NAME, help="Only the job with this name.")

_FILTERS = (
    queue,
    click.option("--connection", type=CONNECTION, help="Only this named connection."),
    click.option("--bound", is_flag=True, help="Only the bound connection."),
    click.option("--status", metavar="failed|expired", help="Only this status."),
    name,
    click.option("--exception", type=NAME, help="Only this exception class."),
    click.option("--message-contains", metavar="TEXT", help="Only messages with this text."),
    click.option("--job-id", metavar="ID", help="Only this job's records."),
    click.option(
        "--since",
        type=moment,
        metavar="TIME",
        help="From then on: a date, an ISO time (UTC unless it says) or an age such as 2h.",
    ),
    click.option("--until", type=moment, metavar="TIME", help="Before then."),
)


def filters(command: F) -> F:
    """The filters of `app.failed`, under the same names."""
    for option in reversed(_FILTERS):
        command = option(command)
    return command
