"""One run of a worker: start its services, wait for a reason to stop, drain."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from aqueue.model.errors import AqueueError, TransientError, UnavailableError
from aqueue.model.job import Job
from aqueue.model.options import DEFAULT_TIMEOUT
from aqueue.model.retry import Retry
from aqueue.model.sensitive import attached, masked_exception
from aqueue.model.text import describe
from aqueue.runtime import log, pushing
from aqueue.runtime.connection import Connection
from aqueue.runtime.crew import Crew
from aqueue.runtime.maintenance import Maintenance
from aqueue.runtime.resources import Resources
from aqueue.runtime.scheduler import Scheduler
from aqueue.support.calls import cancel_and_wait
from aqueue.worker.fetcher import Fetcher
from aqueue.worker.memory import resident_megabytes

_Task = asyncio.Task[None]

_UNWATCH_SECONDS = 30.0


@dataclass(frozen=True)
class Terms:
    """A worker's checked options."""

    queues: tuple[str, ...] | None
    connection: str | None
    concurrency: int
    retry: Retry
    grace: float
    maintenance_interval: float | None
    max_jobs: int | None
    max_runtime: float | None
    max_memory_mb: float | None
    until_empty: bool


class Orders:
    """What a worker was told from outside."""

    def __init__(self) -> None:
        self.stop = asyncio.Event()
        self.skip_grace = asyncio.Event()
        self.stops = 0

    def stop_now(self) -> None:
        self.stop.set()
        self.skip_grace.set()


class Shift:
    def __init__(self, resources: Resources, terms: Terms, orders: Orders) -> None:
        self.connection: Connection = resources.connection(terms.connection)
        resources.store()  # Its settings are checked now; it connects at the first give-up.
        self.queues = terms.queues or tuple(resources.setup.queues())
        self.crew: Crew | None = None
        self._resources = resources
        self._terms = terms
        self._orders = orders
        self._reason: str | None = None
        self._winding_down = asyncio.Event()
        #: The services that may still make jobs ready.
        self._unsettled: set[str] = set()

    async def prepare(self) -> None:
        """Raises if the settings are wrong. Only a server that is there but busy is waited for."""
        connection, backend = self.connection, self.connection.backend
        while True:
            try:
                risks = await connection.call(backend.prepare, self.queues)
                break
            except TransientError as error:
                if self._orders.stop.is_set():
                    raise
                connection.note_outage(error)
        for risk in risks:
            log.event(logging.WARNING, "Server setting can lose jobs", problem=risk)
        for definition in connection.setup.definitions.values():
            plan = definition.plan
            if (
                plan.queue in self.queues
                and definition.options.get("connection") == connection.name
            ):
                pushing.check(connection, [Job("", b"", plan)])
        if (longest := backend.longest_attempt) is not None:
            level = logging.WARNING if longest < DEFAULT_TIMEOUT else logging.INFO
            log.event(level, "Timeouts shortened to fit the backend", seconds=longest)

    async def run(self) -> None:
        terms, connection = self._terms, self.connection
        crew = self.crew = Crew(
            self._resources, connection, terms.concurrency, terms.retry, patient=True
        )
        fetcher = Fetcher(
            connection,
            crew,
            self.queues,
            fair=terms.queues is None,
            max_jobs=terms.max_jobs,
            until_empty=terms.until_empty,
        )
        fetcher.is_settled = lambda: not self._unsettled
        log.event(
            logging.INFO, "Worker started", queues=list(self.queues), concurrency=terms.concurrency
        )
        waker = self._waker(crew)
        connection.setup.wakers.append(waker)
        services = [
            crew.supervise(fetcher.watch()),
            crew.supervise(self._review_limits(crew)),
            crew.supervise(self._watch_usage()),
        ]
        # These are never cancelled, so that no job or tick is left in their hands.
        upkeep = [crew.supervise(self._maintain(crew)), crew.supervise(self._schedule(crew))]
        fetching = crew.supervise(self._fetch(fetcher))
        crew.on_error = self._log_error
        try:
            await _first(self._orders.stop, crew.failed, self._winding_down)
        except asyncio.CancelledError:  # The event loop is ending.
            self._orders.stop_now()
            raise
        finally:
            connection.setup.wakers.remove(waker)
            self._winding_down.set()
            fetcher.stop()
            try:
                await self._drain(crew, services, fetching, upkeep)
            finally:
                await crew.close()
                reason = "error" if crew.error is not None else self._reason or "stopped"
                log.event(
                    logging.INFO, "Worker stopped", reason=reason, processed=crew.slots.started
                )
        if crew.error is not None:
            raise crew.error

    async def _drain(
        self, crew: Crew, services: list[_Task], fetching: _Task, upkeep: list[_Task]
    ) -> None:
        if self._orders.stop.is_set():
            crew.accepting = False
        await cancel_and_wait(*services)

        async def wind_down() -> None:
            await asyncio.wait([fetching])
            with suppress(AqueueError, TimeoutError):
                async with asyncio.timeout(_UNWATCH_SECONDS):
                    await self.connection.backend.unwatch()
            await asyncio.wait(upkeep)

        async def run_out() -> None:
            await asyncio.wait([fetching])
            await crew.wait_for_handlers()

        winding, running = crew.supervise(wind_down()), asyncio.create_task(run_out())
        try:
            # A limit lets running jobs take their time; a stop or an error gives them the grace.
            await _first(running, self._orders.stop, crew.failed)
            crew.accepting = False
            await _first(running, self._orders.skip_grace, seconds=self._terms.grace)
        finally:
            await cancel_and_wait(running)
        if self.connection.stateful is not None:  # On SQS an open poll would take them again.
            crew.interrupt_all()
        await asyncio.wait([winding], timeout=_UNWATCH_SECONDS)

    def _log_error(self, error: BaseException) -> None:
        # At once: draining takes a while, and a host hears of the error only when it exits.
        exception, message = describe(error, attached(error))
        trace = None if isinstance(error, AqueueError) else masked_exception(error, attached(error))
        log.event(logging.ERROR, "Worker failed", trace, error=f"{exception}: {message}")

    def _wind_down(self, reason: str) -> None:
        self._reason = self._reason or reason
        self._winding_down.set()

    async def _fetch(self, fetcher: Fetcher) -> None:
        if (reason := await fetcher.run()) is not None:
            self._wind_down(reason)

    async def _maintain(self, crew: Crew) -> None:
        interval = self._terms.maintenance_interval
        maintenance = Maintenance(self._resources, self.connection, crew.fixed_tokens)
        while interval is not None and not self._winding_down.is_set():
            self._unsettled.add("maintenance")
            began, pause = monotonic(), interval
            try:
                await maintenance.run_once(self._winding_down.is_set)
            except UnavailableError as error:
                self.connection.note_outage(error)
                pause = min(interval, 1.0)
            else:
                if maintenance.has_more:
                    continue
                self._settled("maintenance", crew)
            await _first(self._winding_down, seconds=max(began + pause - monotonic(), pause / 10))

    async def _schedule(self, crew: Crew) -> None:
        scheduler = Scheduler(self._resources, self.connection.name, self.queues)
        if scheduler.schedules:
            self._unsettled.add("cron")
        while scheduler.schedules and not self._winding_down.is_set():
            pause = await scheduler.run_once()
            if "cron" in self._unsettled and not scheduler.is_waiting:
                self._settled("cron", crew)
            await _first(self._winding_down, seconds=pause)

    async def _review_limits(self, crew: Crew) -> None:
        if self.connection.stateful is not None:
            self._unsettled.add("limits")
            await self.connection.ride_out(lambda: crew.limiter.sweep(self.queues, due_only=False))
            self._settled("limits", crew)
            await crew.limiter.serve(self.queues)

    def _settled(self, service: str, crew: Crew) -> None:
        self._unsettled.discard(service)
        crew.wake.set()

    async def _watch_usage(self) -> None:
        runtime, memory = self._terms.max_runtime, self._terms.max_memory_mb
        ends_at = monotonic() + (runtime or 0)
        while runtime is not None or memory is not None:
            left = ends_at - monotonic() if runtime is not None else 1.0
            if left <= 0:
                return self._wind_down("max_runtime")
            if memory is not None and resident_megabytes() > memory:
                return self._wind_down("max_memory_mb")
            await asyncio.sleep(min(left, 0.25))
        return None

    def _waker(self, crew: Crew) -> Callable[[str | None, str], None]:
        loop, queues = asyncio.get_running_loop(), frozenset(self.queues)

        def wake(connection: str | None, queue: str) -> None:
            if connection == self.connection.name and queue in queues:
                with suppress(RuntimeError):  # The loop is closed, or this is a forked child.
                    loop.call_soon_threadsafe(crew.wake.set)

        return wake


async def _first(
    *events: "asyncio.Event | asyncio.Task[None]", seconds: float | None = None
) -> None:
    """Wait until an event is set, a task ends, or the time is up."""
    own = [asyncio.create_task(each.wait()) for each in events if isinstance(each, asyncio.Event)]
    tasks = [each for each in events if isinstance(each, asyncio.Task)]
    try:
        await asyncio.wait([*own, *tasks], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for waiter in own:
            waiter.cancel()
