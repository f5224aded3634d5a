"""The throughput chart's geometry, in hundredths of its height."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from aqueue import Throughput


class Span(NamedTuple):
    label: str
    step: int
    steps: int
    per: str
    time_format: str


SPANS = {
    "hour": Span("Hour", 60, 60, "minute", "%H:%M"),
    "day": Span("Day", 1800, 48, "30 min", "%H:%M"),
    "week": Span("Week", 10800, 56, "3 hours", "%a %H:%M"),
}


class Block(NamedTuple):
    status: str
    top: float
    height: float


class Bar(NamedTuple):
    time: str
    description: str
    blocks: list[Block]


@dataclass
class Chart:
    bars: list[Bar]
    #: The count at the top edge.
    scale: int
    totals: dict[str, int]


def draw(intervals: Sequence[Throughput], span: Span) -> Chart:
    scale = _round_up(max(sum(each.counts.values()) for each in intervals))
    chart = Chart([], scale, dict.fromkeys(intervals[0].counts, 0))
    for interval in intervals:
        counts = {status: count for status, count in interval.counts.items() if count}
        blocks, top = [], 100.0
        for status, count in counts.items():
            chart.totals[status] += count
            height = max(100 * count / scale, 1)  # One failure among thousands must show.
            top = max(top - height, 0)
            blocks.append(Block(status, round(top, 2), round(height, 2)))
        description = ", ".join(f"{count:,} {status}" for status, count in counts.items())
        chart.bars.append(
            Bar(f"{interval.start:{span.time_format}}", description or "none", blocks)
        )
    return chart


def _round_up(peak: int) -> int:
    """A round number whose half is whole."""
    if peak <= 10:
        return max(peak + peak % 2, 4)
    unit: int = 10 ** (math.ceil(math.log10(peak)) - 2)
    return next(
        unit * each for each in (12, 16, 20, 30, 40, 50, 60, 80, 100) if unit * each >= peak
    )
