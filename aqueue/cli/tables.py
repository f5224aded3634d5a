"""Tables that keep ids whole at any width."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from aqueue.cli.output import as_text, say

_GAP = "  "
#: In a listing. `show` and `--json` give a value whole.
_LONGEST_CELL = 200


def print_table(rows: Sequence[Mapping[str, Any]], when_empty: str) -> None:
    """One line a row. On a terminal, the columns that don't fit go under their row, by name."""
    if not rows:
        say(when_empty)
        return
    console, names = Console(), list(rows[0])
    cells = [[_clip(as_text(value)) for value in row.values()] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(names, *cells, strict=True)]
    numeric = [any(isinstance(row[name], int) for row in rows) for name in names]
    room = console.width if sys.stdout.isatty() else sys.maxsize
    spare, gaps = room - sum(widths), len(names) - 1
    gap = " " if gaps <= spare < gaps * len(_GAP) else _GAP  # Tight, if that makes it all fit.
    ends = accumulate(width + len(gap) for width in widths)
    fitting = max(1, sum(end - len(gap) <= room for end in ends))

    def line(texts: Sequence[str]) -> str:
        padded = map(_pad, texts[:fitting], widths, numeric)
        return gap.join(padded).rstrip()

    console.print(Text(line(names), "bold"), soft_wrap=True)
    below: list[Text] = []
    for row in cells:
        if below:
            say("")
        say(line(row))
        rest = zip(names[fitting:], row[fitting:], strict=True)
        below = list(_pack(rest, room - 2 * len(_GAP)))
        for packed in below:
            _print_hanging(console, packed)


def print_fields(title: str, fields: Mapping[str, Any]) -> None:
    """One thing in full, without the fields that it doesn't have."""
    console = Console() if sys.stdout.isatty() else Console(width=1_000_000)
    grid = Table.grid(padding=(0, len(_GAP)))
    grid.add_column(style="dim", no_wrap=True, min_width=16)
    grid.add_column(overflow="fold")
    for name, value in fields.items():
        if value is not None:
            grid.add_row(Text(_GAP + name), Text(as_text(value)))
    console.print(Text(as_text(title), "bold"), soft_wrap=True)
    for segments in console.render_lines(grid, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        text.rstrip()
        console.print(text, soft_wrap=True)


def _print_hanging(console: Console, text: Text) -> None:
    for index, part in enumerate(text.wrap(console, max(console.width - 2 * len(_GAP), 10))):
        part.rstrip()
        console.print(Text(_GAP * (2 if index else 1)) + part, soft_wrap=True)


def _clip(text: str) -> str:
    return text if len(text) <= _LONGEST_CELL else f"{text[: _LONGEST_CELL - 1]}…"


def _pad(text: str, width: int, numeric: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if numeric else text + padding


def _pack(fields: Iterable[tuple[str, str]], room: int) -> Iterator[Text]:
    """Named values, as many to a line as fit."""
    line = Text()
    for name, value in fields:
        if value == as_text(None):
            continue
        field = Text.assemble((f"{name}: ", "dim"), value)
        if line and line.cell_len + len(_GAP) + field.cell_len > room:
            yield line
            line = Text()
        line = line + _GAP + field if line else field
    if line:
        yield line
