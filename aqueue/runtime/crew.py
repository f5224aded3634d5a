"""Holds jobs from claim to stored outcome. A worker keeps one busy; so does `process_jobs`."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from aqueue.backends.base import Claimed, ClaimRequest
from aqueue.model.errors import FailedJobWriteError, UnavailableError, WorkerStuckError
from aqueue.model.ids import new_token
from aqueue.model.retry import Retry, pack_retry
from aqueue.runtime import leases, reporting
from aqueue.runtime.attempt import Attempt
from aqueue.runtime.connection import Connection
from aqueue.runtime.limiter import Limiter
from aqueue.runtime.resources import Resources
from aqueue.runtime.settler import RECORD_SECONDS, Settler
from aqueue.runtime.slots import Slots
from aqueue.support.batcher import Batcher
from aqueue.support.calls import Signal, cancel_and_wait

#: Per slot: jobs that are running, or whose outcome is not yet stored.
_HELD_PER_SLOT = 4
#: What a cancelled handler gets for its `finally` blocks when the crew stops.
_CLEANUP_SECONDS = 2.0
#: A broker's long poll may outlast an ordinary call's deadline.
_LONG_POLL_SECONDS = 25.0


async def request_jobs(connection: Connection, request: ClaimRequest) -> Claimed:
    patience = _LONG_POLL_SECONDS if request.certain and connection.stateful is None else 0
    return await connection.persist(
        lambda _: connection.backend.claim(request), seconds=connection.timeout + patience
    )


class Crew:
    def __init__(
        self,
        resources: Resources,
        connection: Connection,
        size: int,
        retry: Retry,
        *,
        patient: bool,
    ) -> None:
        """A `patient` crew keeps its outcomes through an outage; another one fails."""
        #: Set when a slot is freed or a job is let go.
        self.changed = Signal()
        #: Set when there may be something new to claim.
        self.wake = Signal()
        #: Set on the first error, after which the owner should stop.
        self.failed = asyncio.Event()
        self.error: BaseException | None = None
        self.on_error: Callable[[BaseException], None] = lambda _: None
        self.wake_when_idle = False
        self.held: set[Attempt] = set()
        self.slots = Slots(connection, size, self._ended, self.fail)
        self.limiter = Limiter(connection, self.wake.set)
        #: False once the owner is stopping: what is claimed from then on is handed back.
        self.accepting = True
        #: Jobs that were handed back for a moment are due again by then.
        self.expects_jobs_at = 0.0
        self._connection = connection
        self._retry = pack_retry(retry)
        self._patient = patient
        self._settler = Settler(resources, connection, self.limiter)
        # Lanes, so that neither a slow failed store nor a full broker holds up a completion.
        self._outcomes = Batcher(self._settle)
        self._give_ups = Batcher(self._settle)
        self._republishes = Batcher(self._settle)
        self._claiming = 0
        self._tokens_are_fixed = False
        self._suspects: list[Attempt] = []
        self._waiting_suspect: Attempt | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self.supervise(leases.keep_leases(connection, self.held))
        self.supervise(leases.exchange_news(connection, self.slots.running))
        self.supervise(leases.watch_loop(connection.setup.lease))
        self.supervise(self.slots.watch_for_stuck())

    def supervise(self, service: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Run `service` until it ends or the crew closes. Its error is the crew's."""
        task = asyncio.create_task(service)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def fail(self, error: BaseException) -> None:
        # A failed write is what an operator must hear of, whatever else went wrong first.
        if self.error is None or (
            isinstance(error, FailedJobWriteError)
            and not isinstance(self.error, FailedJobWriteError)
        ):
            self.error = error
            self.on_error(error)
        self.accepting = False
        self.failed.set()
        self.changed.set()

    @property
    def waiting(self) -> int:
        """How many jobs have a slot but haven't started."""
        return int(self._waiting_suspect is not None)

    @property
    def room(self) -> int:
        if self._tokens_are_fixed:
            return 0
        slots = self.slots
        busy = len(slots.running) + self.waiting
        return min(slots.size - busy, slots.size * _HELD_PER_SLOT - len(self.held))

    @contextmanager
    def fixed_tokens(self) -> Iterator[list[int]]:
        """Those of the jobs that are held or on their way here. Inside, there is no room to add."""
        self._tokens_are_fixed = True
        try:
            held = {each.delivery.token for each in self.held if not each.lost}
            yield list({self._claiming, *held})
        finally:
            self._tokens_are_fixed = False
            self.changed.set()

    async def claim(self, queues: Sequence[str], limit: int, *, certain: bool) -> Claimed:
        connection = self._connection
        self._claiming = token = new_token()
        request = ClaimRequest(queues, limit, connection.setup.lease, token, self._retry, certain)
        claimed = await request_jobs(connection, request)
        attempts = connection.attempts(claimed.deliveries)
        self.held.update(attempts)
        limited, free, suspects = [], [], []
        for attempt in attempts:
            if attempt.must_not_run():
                self._ended(attempt)
            elif attempt.definition is not None and attempt.definition.rules:
                limited.append(attempt)
            else:
                free.append(attempt)
        for group in (free, limited):
            for attempt in await self._admit(group) if group is limited and group else group:
                if attempt.delivery.died and attempt.is_suspect:
                    suspects.append(attempt)
                else:
                    self._start(attempt)
        if suspects:
            self._isolate(suspects)
        return claimed

    async def wait_until_idle(self) -> None:
        while self.held and not isinstance(self.error, WorkerStuckError):
            await self.changed.wait()

    async def wait_for_handlers(self) -> None:
        """All but those that are stuck, which are left to their leases."""
        while len(self.slots.running) > len(self.slots.stuck()) or self.waiting:
            await self.changed.wait(1)

    def interrupt_all(self) -> None:
        self.accepting = False
        for attempt in self.slots.running:
            attempt.interrupt("stopping")

    async def close(self) -> None:
        """Cancel what still runs, hand it back, and store every outcome that can be stored."""
        try:
            self.interrupt_all()
            with suppress(TimeoutError):
                async with asyncio.timeout(_CLEANUP_SECONDS):
                    await self.wait_for_handlers()
            recording = any(attempt.gives_up for attempt in self.held)
            with suppress(TimeoutError):  # What is left is recovered when its lease ends.
                async with asyncio.timeout(self._connection.timeout + recording * RECORD_SECONDS):
                    while not self.held <= self.slots.running:
                        await self.changed.wait()
        finally:
            self.held.clear()
            await self._give_ups.abandon()
            await self._republishes.abandon()
            await self._outcomes.abandon()
            await cancel_and_wait(*self._tasks)
            self.slots.close()

    async def _admit(self, attempts: list[Attempt]) -> list[Attempt]:
        try:
            admitted = await self.limiter.admit(attempts)
        except BaseException as error:
            for attempt in attempts:
                self._hand_back(attempt)
            if not isinstance(error, Exception):
                raise
            if not isinstance(error, UnavailableError):
                self.fail(error)
            return []
        self.held.difference_update(set(attempts).difference(admitted))
        return admitted

    def _start(self, attempt: Attempt) -> None:
        if self.accepting:
            self.slots.start(attempt)
        else:
            self._hand_back(attempt)

    def _hand_back(self, attempt: Attempt, delay: float = 0.0) -> None:
        attempt.hand_back(delay)
        self._ended(attempt)

    def _isolate(self, suspects: list[Attempt]) -> None:
        """Hold one suspect at a time, so that a job that kills the process takes no other down."""
        chosen = next((each for each in self._suspects if each in self.held), None)
        if chosen is None:
            chosen = self._waiting_suspect = suspects.pop(0)
        self._suspects = [each for each in self._suspects if each in self.held] or [chosen]
        self._suspects += suspects
        delay = min(max(monotonic() - chosen.received_at, 0.1), 5.0)
        for attempt in suspects:
            self._hand_back(attempt, delay)
        self._start_suspect()

    def _start_suspect(self) -> None:
        chosen = self._waiting_suspect
        if chosen is not None and not any(each in self.held for each in self._suspects[1:]):
            self._waiting_suspect = None
            self._start(chosen)

    def _ended(self, attempt: Attempt) -> None:
        self.changed.set()
        if attempt not in self.held:
            return  # It outlived the crew.
        if attempt.outcome is None:
            self._let_go([attempt])
        elif attempt.failure is not None and attempt.gives_up:
            self._give_ups.add(attempt)
        elif attempt.outcome.status == "pending" and not attempt.keeps_state:
            self._republishes.add(attempt)
        else:
            self._outcomes.add(attempt)

    async def _settle(self, attempts: list[Attempt]) -> None:
        try:
            try:
                await self._store(attempts)
            except FailedJobWriteError as error:
                self.fail(error)
                await self._store(attempts)
        except asyncio.CancelledError:  # By a loop that is ending; `close` may still have time.
            for attempt in attempts:
                self._ended(attempt)
            raise
        except Exception as error:
            self.fail(error)
        stored = [attempt for attempt in attempts if attempt.stored]
        for attempt in stored:
            if (outcome := attempt.outcome) is not None and outcome.status == "pending":
                self.wake.set()
                if attempt in self._suspects[1:]:
                    self.expects_jobs_at = max(self.expects_jobs_at, monotonic() + outcome.delay)
        # In a task, so that the next batch is being stored while this one is logged.
        told = self.supervise(reporting.report(self._connection.setup.listeners, stored, self.fail))
        told.add_done_callback(lambda _: self._let_go(attempts))

    async def _store(self, attempts: list[Attempt]) -> None:
        if self._patient:
            await self._connection.ride_out(lambda: self._settler.settle(attempts))
        else:
            await self._settler.settle(attempts)

    def _let_go(self, attempts: list[Attempt]) -> None:
        self.held.difference_update(attempts)
        self._start_suspect()
        self.changed.set()
        if self.wake_when_idle and not self.held:
            self.wake.set()

    def _task_ended(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) is not None:
            self.fail(error)
