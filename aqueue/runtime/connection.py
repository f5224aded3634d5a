"""One backend, as one event loop uses it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import TypeVar

from aqueue.backends import create_backend
from aqueue.backends.base import Backend, StatefulBackend
from aqueue.model.errors import UnavailableError, UndecodableJobError, UnsupportedError
from aqueue.model.job import Delivery
from aqueue.model.options import NO_OPTIONS, unpack_options
from aqueue.model.retry import Retry
from aqueue.runtime import log
from aqueue.runtime.attempt import Attempt
from aqueue.runtime.remote import Remote
from aqueue.runtime.setup import Setup
from aqueue.support.calls import pauses

T = TypeVar("T")

_DEFAULT_RETRY = Retry()


class Connection(Remote[Backend]):
    def __init__(self, setup: Setup, name: str | None) -> None:
        url = setup.settings.url(name)
        if url.kind == "inline":
            raise UnsupportedError("inline:// runs each job inside its push, and stores nothing")
        super().__init__(create_backend(url, create=setup.create_tables))
        self.setup = setup
        self.name = name
        self.backend = self.service
        #: The same backend, unless it is a broker.
        self.stateful = self.backend if isinstance(self.backend, StatefulBackend) else None
        self._outage_logged = False

    def require(self, feature: str) -> StatefulBackend:
        if self.stateful is None:
            raise UnsupportedError(
                f"{self.backend.title} can't do {feature}; SQLite, PostgreSQL, MySQL and Redis can"
            )
        return self.stateful

    def attempts(self, deliveries: Sequence[Delivery]) -> list[Attempt]:
        definitions, keeps_state, now = (
            self.setup.definitions,
            self.stateful is not None,
            monotonic(),
        )
        attempts = []
        read = None
        for delivery in deliveries:
            if read != (delivery.options, delivery.worker_retry):  # Neighbours are mostly alike.
                try:
                    options = unpack_options(delivery.options)
                    read = (delivery.options, delivery.worker_retry)
                except UndecodableJobError as error:
                    options, read = NO_OPTIONS, None
                    delivery.problem = delivery.problem or error
                retry = options.policy(delivery.worker_retry) or _DEFAULT_RETRY
            definition = definitions.get(delivery.name)
            attempt = Attempt(delivery, definition, options, retry, now, now, keeps_state)
            attempt.saved_progress = delivery.progress
            attempts.append(attempt)
        return attempts

    async def save_progress(self, attempts: Sequence[Attempt]) -> None:
        unsaved = [
            (attempt, report)
            for attempt in attempts
            if (report := attempt.delivery.progress) is not attempt.saved_progress and report
        ]
        if unsaved and self.stateful is not None:
            reports = [(attempt.delivery, report) for attempt, report in unsaved]
            await self.call(self.stateful.save_progress, reports)
            for attempt, report in unsaved:
                attempt.saved_progress = report

    async def ride_out(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat `call` for as long as the server is away."""
        waits = pauses(0.05, 2.0)
        while True:
            try:
                result = await call()
            except UnavailableError as error:
                self.note_outage(error)
                await asyncio.sleep(next(waits))
            else:
                self.note_recovery()
                return result

    def note_outage(self, error: UnavailableError) -> None:
        if not self._outage_logged:
            self._outage_logged = True
            log.event(logging.WARNING, "Backend unavailable", error=str(error))

    def note_recovery(self) -> bool:
        """Returns whether there was an outage."""
        was_away, self._outage_logged = self._outage_logged, False
        if was_away:
            log.event(logging.INFO, "Backend available again")
        return was_away
