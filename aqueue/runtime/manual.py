"""For programs with a loop of their own: process a few jobs, or claim and settle by hand."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from aqueue.backends.base import Claimed, ClaimRequest
from aqueue.model.codec import load_args
from aqueue.model.errors import AqueueError, UndecodableJobError, UnknownJobError
from aqueue.model.ids import new_token
from aqueue.model.retry import Retry, pack_retry
from aqueue.runtime import handlers, leases, reporting
from aqueue.runtime.attempt import Attempt, RunningJob
from aqueue.runtime.connection import Connection
from aqueue.runtime.crew import Crew, request_jobs
from aqueue.runtime.limiter import Limiter, gate_keys
from aqueue.runtime.resources import Resources
from aqueue.runtime.settler import Settler
from aqueue.support.calls import finish


class Claim(RunningJob):
    """A job under a lease that the caller must renew, and end with `complete` or `fail`."""

    __slots__ = ("_connection",)

    def __init__(self, attempt: Attempt, connection: str | None) -> None:
        super().__init__(attempt)
        self._connection = connection

    @property
    def args(self) -> dict[str, Any]:
        """In full. Typed as the handler would get them, or plain JSON for an unknown job."""
        try:
            return handlers.decode(self._attempt)[1]
        except UnknownJobError:
            return load_args(self._attempt.delivery.args)


class Manual:
    def __init__(self, resources: Resources, connection: Connection) -> None:
        resources.store()  # No job is taken unless it can be recorded.
        self._resources = resources
        self._connection = connection
        self._limiter = Limiter(connection)
        self._settler = Settler(resources, connection, self._limiter)

    async def process(self, queues: list[str], limit: int) -> int:
        """Run up to `limit` attempts, one after the other, and count them."""
        connection = self._connection
        async with connection.setup.running(reuse=True):
            if connection.setup.rules:
                await self._limiter.sweep(queues, due_only=True)
            crew = Crew(self._resources, connection, 1, Retry(), patient=False)
            try:
                while crew.slots.started < limit and crew.error is None:
                    # A claim that is dropped halfway strands its job, with an attempt spent.
                    claiming = asyncio.create_task(crew.claim(tuple(queues), 1, certain=True))
                    await _outwait(claiming, on_cancel=crew.interrupt_all)
                    if not (deliveries := claiming.result().deliveries):
                        if await self._open_former_gates(queues):
                            continue
                        break
                    take_turns(queues, {deliveries[0].queue})
                    await crew.wait_until_idle()
            finally:
                await finish(asyncio.create_task(crew.close()), on_cancel=lambda: None)
        if crew.error is not None:
            raise crew.error
        return crew.slots.started

    async def claim(self, queues: Sequence[str]) -> Claim | None:
        connection = self._connection
        if connection.setup.rules:
            await self._limiter.sweep(queues, due_only=True)
        while True:
            lease, retry = connection.setup.lease, pack_retry(Retry())
            request = ClaimRequest(tuple(queues), 1, lease, new_token(), retry, certain=True)
            attempts = await self._request(request)
            if not attempts:
                if await self._open_former_gates(queues):
                    continue
                return None
            claim = Claim(attempts[0], connection.name)
            if self._must_not_be_handed_out(claim):
                await self._settler.settle_and_report(attempts)
            elif not gate_keys(attempts[0]) or await self._admit(attempts[0]):
                return claim

    async def settle(self, claim: Claim, error: BaseException | None) -> bool:
        attempt = claim._attempt
        if attempt.stored or attempt.lost:
            return False
        if attempt.record_id is None:  # Otherwise this finishes a give-up that was cut short.
            attempt.failure = None
            if error is None:
                attempt.complete()
            else:
                attempt.fail(error)
        # A job that someone else now holds shouldn't get a record from us.
        if attempt.gives_up and not attempt.sent and not await self.renew(claim):
            attempt.stored = True
            reporting.log_lost(attempt)
            return False
        await self._settler.settle_and_report([attempt])
        return not attempt.lost

    async def renew(self, claim: Claim) -> bool:
        attempt, connection = claim._attempt, self._connection
        if attempt.stored or attempt.lost:
            return False
        await connection.save_progress([attempt])
        attempt.lost = bool(await leases.renew(connection, [attempt]))
        if connection.stateful is not None:
            cancelled = await connection.call(connection.stateful.cancel_requested, [claim.id])
            if cancelled:
                attempt.interrupt("cancelled")
        return not attempt.lost

    async def _request(self, request: ClaimRequest) -> list[Attempt]:
        """If this is cancelled, it waits for the answer and hands the job back."""
        connection = self._connection
        asking = asyncio.create_task(request_jobs(connection, request))
        try:
            await _outwait(asking, on_cancel=lambda: None)
        except asyncio.CancelledError:
            if not asking.cancelled() and asking.exception() is None:
                await self._hand_back(connection.attempts(asking.result().deliveries))
            raise
        return connection.attempts(asking.result().deliveries)

    async def _hand_back(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            if not attempt.must_not_run():
                attempt.hand_back()
        with suppress(AqueueError):  # Then their leases end, and they are recovered.
            await self._settler.settle(attempts)

    async def _open_former_gates(self, queues: Sequence[str]) -> bool:
        """Code with no limits looks only when it is idle, for jobs that an earlier limit held."""
        return not self._connection.setup.rules and await self._limiter.sweep(queues, due_only=True)

    def _must_not_be_handed_out(self, claim: Claim) -> bool:
        if not claim._attempt.must_not_run():
            try:
                _ = claim.args
            except UndecodableJobError as error:
                claim._attempt.fail(error)
        return claim._attempt.outcome is not None

    async def _admit(self, attempt: Attempt) -> bool:
        try:
            return bool(await self._limiter.admit([attempt]))
        except (AqueueError, asyncio.CancelledError):
            await self._hand_back([attempt])
            raise


async def _outwait(claiming: "asyncio.Task[Claimed]", on_cancel: Callable[[], None]) -> None:
    """Its error never takes a cancel's place, or a loop that rides out errors couldn't be ended."""
    await finish(asyncio.gather(claiming, return_exceptions=True), on_cancel)


def take_turns(queues: list[str], served: set[str]) -> None:
    """Send the queues that were just served to the back, so that each gets its turn."""
    queues.sort(key=served.__contains__)
