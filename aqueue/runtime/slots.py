"""Runs attempts, each in a task of its own, and enforces their timeouts."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextvars import copy_context
from time import monotonic

from msgspec import UNSET

from aqueue.model.errors import JobTimeoutError, WorkerStuckError
from aqueue.model.job import Outcome
from aqueue.model.options import DEFAULT_TIMEOUT
from aqueue.runtime import log
from aqueue.runtime.attempt import Attempt, RunningJob, current
from aqueue.runtime.connection import Connection
from aqueue.runtime.handlers import Handlers, decode

#: How long a handler that was told to stop may take before it counts as stuck.
STUCK_SECONDS = 5.0


class Slots:
    def __init__(
        self,
        connection: Connection,
        size: int,
        on_end: Callable[[Attempt], None],
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.size = size
        self.running: set[Attempt] = set()
        self.started = 0
        self._backend = connection.backend
        self._setup = connection.setup
        self._listeners = connection.setup.listeners
        self._handlers = Handlers(connection.setup, size, self._set_timeout)
        self._on_end = on_end
        self._on_error = on_error
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._owner = asyncio.current_task()
        # One timer serves every timeout: it is set for the earliest.
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf

    def start(self, attempt: Attempt) -> None:
        self.running.add(attempt)
        self.started += 1
        attempt.task = self._loop.create_task(self._run(attempt), context=self._context.copy())

    def close(self) -> None:
        self._handlers.close()
        if self._alarm is not None:
            self._alarm.cancel()

    async def _run(self, attempt: Attempt) -> None:
        current.set(attempt)
        began = None if self._setup.meter is None else monotonic()
        result = None
        error: BaseException | None = None
        try:
            definition, kwargs = decode(attempt)
            self._set_timeout(attempt)
            if "on_claimed" in self._listeners.hooks:
                attempt.announced = attempt.cancellable = True
                await self._listeners.call("on_claimed", self._on_error, RunningJob(attempt))
            expired = attempt.delivery.expires_at is not None and attempt.must_not_run()
            if attempt.interruption is None and not expired:
                if log.logger.isEnabledFor(logging.INFO):
                    log.event(
                        logging.INFO, "Running job", id=attempt.delivery.id, name=definition.name
                    )
                attempt.cancellable = True
                result = await self._handlers.call(attempt, definition, kwargs)
        except GeneratorExit as raised:
            if asyncio.current_task(self._loop) is not attempt.task:
                raise  # The loop is gone, and this is the garbage collector.
            error = raised
        except BaseException as raised:  # Even SystemExit fails this attempt and nothing else.
            # Without this frame, which says nothing and would tie the attempt in a cycle.
            error = raised.with_traceback(raised.__traceback__ and raised.__traceback__.tb_next)
        attempt.cancellable = False
        if began is not None:
            attempt.ran_for = monotonic() - began
        if attempt.outcome is None:
            if error is None and attempt.interruption is None:
                attempt.complete(result)
            else:
                self._conclude(attempt, error)
        attempt.task = None
        self.running.discard(attempt)
        self._on_end(attempt)

    def _conclude(self, attempt: Attempt, error: BaseException | None) -> None:
        # Once a handler was told to stop, returning doesn't show that it did its work.
        why = "lost" if attempt.lost else attempt.interruption
        loop_ends = self._owner is not None and self._owner.cancelling()
        if why == "stopping" or (loop_ends and isinstance(error, asyncio.CancelledError)):
            attempt.hand_back()
        elif why == "cancelled":
            attempt.outcome = Outcome(attempt.delivery, "cancelled")
        elif why == "timeout":
            timeout = JobTimeoutError(f"the job ran past its timeout of {attempt.timeout:g} s")
            timeout.__cause__ = error  # It shows where the handler was.
            attempt.fail(timeout)
        elif why is None and error is not None:
            attempt.fail(error)

    def _set_timeout(self, attempt: Attempt) -> None:
        timeout = attempt.options.timeout
        if timeout is UNSET and attempt.definition is not None:
            timeout = attempt.definition.timeout
        if timeout is UNSET:
            timeout = DEFAULT_TIMEOUT
        if (longest := self._backend.longest_attempt) is not None:
            timeout = min(timeout or longest, longest)
        if timeout is not None:
            attempt.timeout = timeout
            attempt.times_out_at = moment = monotonic() + timeout
            if moment < self._alarm_at:
                self._set_alarm(moment)

    def _set_alarm(self, moment: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_at = moment
        self._alarm = self._loop.call_later(max(moment - monotonic(), 0.001), self._ring)

    def _ring(self) -> None:
        now, upcoming = monotonic(), math.inf
        for attempt in self.running:
            if attempt.interruption is None and attempt.times_out_at is not None:
                if attempt.times_out_at <= now:
                    attempt.interrupt("timeout")
                else:
                    upcoming = min(upcoming, attempt.times_out_at)
        self._alarm_at = math.inf
        if upcoming < math.inf:
            self._set_alarm(upcoming)

    def stuck(self) -> list[Attempt]:
        told_by = monotonic() - STUCK_SECONDS
        return [
            each for each in self.running if each.interruption and each.interrupted_at < told_by
        ]

    async def watch_for_stuck(self) -> None:
        while True:
            await asyncio.sleep(1)
            if len(stuck := self.stuck()) >= self.size:
                names = ", ".join(sorted({attempt.delivery.name for attempt in stuck}))
                raise WorkerStuckError(
                    f"all {self.size} slots hold handlers that won't stop: {names}"
                )
