"""The queues with their counts and throughput, and the schedules."""

import asyncio
from collections.abc import Iterable

from starlette.responses import Response

from aqueue import Stats
from aqueue.dashboard import chart
from aqueue.dashboard.visit import Visit


async def queues(visit: Visit) -> Response:
    connection, span_name = visit.connection, visit.text("span") or "hour"
    if (span := chart.SPANS.get(span_name)) is None:
        raise ValueError(f"span must be one of {', '.join(chart.SPANS)}")
    backend = connection.backend

    async def read_queues() -> tuple[dict[str, Stats], list[str]]:
        paused = await connection.paused() if backend.keeps_history else []
        stats = dict.fromkeys(paused, Stats()) | await connection.stats_by_queue()
        return dict(sorted(stats.items())), paused

    async def read_chart() -> chart.Chart | None:
        if not backend.keeps_history:
            return None
        return chart.draw(await connection.throughput(span.step, span.steps), span)

    figures, drawn = await asyncio.gather(
        visit.costly("queues", read_queues), visit.costly(span, read_chart)
    )
    stats, paused = figures or ({}, [])
    return visit.render(
        "queues",
        backend=backend,
        loading=figures is None or (backend.keeps_history and drawn is None),
        stats=stats,
        paused=paused,
        totals={
            figure: _total(getattr(each, figure) for each in stats.values()) if stats else None
            for figure in ("ready", "in_progress", "pending", "failed", "completed")
        },
        chart=drawn,
        span=span,
        spans=chart.SPANS,
    )


async def pause(visit: Visit) -> Response:
    await visit.connection.pause(visit.path["queue"])
    return visit.redirect("/")


async def resume(visit: Visit) -> Response:
    await visit.connection.resume(visit.path["queue"])
    return visit.redirect("/")


async def schedules(visit: Visit) -> Response:
    connection = visit.connection
    return visit.render(
        "schedules",
        schedules=await connection.schedules(),
        browsable=connection.backend.keeps_history,
    )


def _total(figures: Iterable[int | None]) -> int | None:
    """None if any is unknown: a part must not pass for the whole."""
    listed = list(figures)
    return None if None in listed else sum(filter(None, listed))
