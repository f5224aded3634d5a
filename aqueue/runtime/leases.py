"""Keeps the jobs that a process holds: renews their leases, saves progress, hears of cancels."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from time import monotonic

from aqueue.model.errors import UnavailableError
from aqueue.runtime import log, reporting
from aqueue.runtime.attempt import Attempt
from aqueue.runtime.connection import Connection

_CHECK_SECONDS = 0.4


async def renew(connection: Connection, attempts: Collection[Attempt]) -> list[Attempt]:
    """Returns the attempts that are lost."""
    started = monotonic()
    deliveries = [attempt.delivery for attempt in attempts]
    lost = set(await connection.call(connection.backend.renew, deliveries, connection.setup.lease))
    for attempt in attempts:
        attempt.renewed_at = started
    return [attempt for attempt in attempts if attempt.delivery in lost]


async def keep_leases(connection: Connection, held: Collection[Attempt]) -> None:
    """Renew what is in `held` from a third of the way into its lease, until cancelled."""
    lease = connection.setup.lease
    while True:
        await asyncio.sleep(min(lease / 6, 2.0))
        aged = monotonic() - lease / 3
        due = [
            each for each in held if each.renewed_at <= aged and not each.stored and not each.lost
        ]
        if not due:
            continue
        try:
            lost = await renew(connection, due)
        except UnavailableError as error:
            connection.note_outage(error)
            continue
        for attempt in lost:
            if attempt.outcome is None:  # Otherwise its own settle may be the cause.
                attempt.lost = True
                reporting.log_lost(attempt)
                attempt.interrupt("lost")


async def exchange_news(connection: Connection, running: Collection[Attempt]) -> None:
    """Store progress and act on cancels, until cancelled. Quick jobs are never asked about."""
    backend = connection.stateful
    while backend is not None:
        await asyncio.sleep(_CHECK_SECONDS)
        aged = monotonic() - _CHECK_SECONDS / 2
        if not (slow := [attempt for attempt in running if attempt.received_at <= aged]):
            continue
        with suppress(UnavailableError):
            await connection.save_progress(slow)
            ids = [attempt.delivery.id for attempt in slow]
            cancelled = set(await connection.call(backend.cancel_requested, ids))
            for attempt in slow:
                if attempt.delivery.id in cancelled:
                    attempt.interrupt("cancelled")


async def watch_loop(lease: float) -> None:
    """Say so when the event loop was blocked for long enough to put leases at risk."""
    tolerance = min(max(lease / 2, 0.25), 2.0)
    while True:
        expected = monotonic() + _CHECK_SECONDS
        await asyncio.sleep(_CHECK_SECONDS)
        if (late := monotonic() - expected) > tolerance:
            log.event(logging.WARNING, "Event loop blocked", seconds=round(late, 1), lease=lease)
