"""Applies limits: admits claimed jobs, and frees held ones when there is room."""

import heapq
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

from aqueue.model import limits
from aqueue.model.errors import TransientError, UnavailableError
from aqueue.model.gates import Gate, GateChange
from aqueue.model.job import Delivery
from aqueue.runtime.attempt import Attempt
from aqueue.runtime.connection import Connection
from aqueue.support.calls import Signal

_PAGE = 200


def gate_keys(attempt: Attempt) -> list[str]:
    if attempt.definition is None or not attempt.definition.rules:
        return []
    if attempt.gate_keys is None:
        attempt.gate_keys = attempt.definition.gate_keys(attempt.delivery.args)
    return attempt.gate_keys


class Limiter:
    def __init__(self, connection: Connection, on_freed: Callable[[], None] = lambda: None) -> None:
        self._connection = connection
        self._on_freed = on_freed
        self._reviews: list[float] = []  # A heap, by the monotonic clock.
        self._sooner = Signal()

    async def admit(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Those that may start. The rest are pending again, held back by the backend.

        After an error nobody knows which those are, so the caller hands them all back.
        """
        applicants = [(attempt.delivery, gate_keys(attempt)) for attempt in attempts]
        keys = {key for _, keys in applicants for key in keys}
        changes = await self._revise(list(keys), applicants)
        held = {delivery for change in changes for delivery in change.hold}
        return [attempt for attempt in attempts if attempt.delivery not in held]

    async def release(self, attempts: Sequence[Attempt]) -> None:
        """Pass on the places of settled attempts. If this is missed, the next review does it."""
        rules = self._connection.setup.rules
        if not rules or self._connection.stateful is None:
            return
        keys = {key for attempt in attempts for key in gate_keys(attempt)}
        if places := [key for key in keys if rules[key.partition(":")[0]].per is None]:
            with suppress(UnavailableError):
                await self._revise(places)

    async def serve(self, queues: Sequence[str]) -> None:
        """Review gates as they fall due, until cancelled."""
        while True:
            latest = monotonic() + limits.REVIEW_SECONDS / 2
            while (wait := min([latest, *self._reviews[:1]]) - monotonic()) > 0:
                await self._sooner.wait(wait)
            while self._reviews and self._reviews[0] <= monotonic():
                heapq.heappop(self._reviews)
            with suppress(UnavailableError):
                await self.sweep(queues, due_only=True)

    async def sweep(self, queues: Sequence[str], *, due_only: bool) -> bool:
        """Returns whether it opened a gate whose limit is gone.

        A worker sweeps every gate when it starts, because its code's limits may be new.
        """
        backend, rules = self._connection.stateful, self._connection.setup.rules
        after, opened = "", False
        while backend is not None:
            keys = await self._connection.call(
                backend.gates_to_review, due_only=due_only, after=after, limit=_PAGE
            )
            unfinished = keys
            while unfinished:  # Jobs that have no limit don't come back to free the next ones.
                changes = await self._revise(unfinished, sweeper_queues=queues)
                freeing = (change.key for change in changes if change.free)
                unfinished = [key for key in freeing if key.partition(":")[0] not in rules]
                opened = opened or bool(unfinished)
            if len(keys) < _PAGE:
                break
            after = keys[-1]
        return opened

    async def _revise(
        self,
        keys: Sequence[str],
        applicants: Sequence[tuple[Delivery, Sequence[str]]] = (),
        sweeper_queues: Sequence[str] | None = None,
    ) -> list[GateChange]:
        connection = self._connection
        backend = connection.require("limits")
        changes: list[GateChange] = []
        review_in: set[float] = set()

        def revise(now: float, gates: dict[str, Gate]) -> list[GateChange]:
            changes[:] = limits.revise(
                now, gates, connection.setup.rules, applicants, sweeper_queues
            )
            review_in.clear()
            review_in.update(
                round(change.review_at - now, 2) + 0.005
                for change in changes
                if change.review_at is not None and (change.hold or gates[change.key].holding)
            )
            return changes

        # An admission isn't repeated: a job that the first try held back is no longer ours.
        freed = await connection.persist(
            lambda _: backend.revise_gates(keys, revise),
            repeat_on=() if applicants else TransientError,
        )
        for seconds in review_in:
            if seconds < limits.REVIEW_SECONDS and len(self._reviews) < 10_000:
                heapq.heappush(self._reviews, monotonic() + seconds)
                self._sooner.set()
        if freed:
            self._on_freed()
        return changes
