"""Pushes each cron tick once, however many workers try: reserve it, push it, mark it passed."""

import logging
import math
from collections.abc import Collection
from time import monotonic

import msgspec
from msgspec.structs import replace

from aqueue.model.cron import Cron, Mark, Reservation, owed_tick, tick_job_id
from aqueue.model.durations import to_datetime
from aqueue.model.errors import BackendError, UnavailableError
from aqueue.model.ids import new_token
from aqueue.model.job import Job, Plan
from aqueue.model.records import Schedule
from aqueue.runtime import log
from aqueue.runtime.resources import Resources

#: The marks are read at least once in this many poll intervals, in case the clock jumped.
_POLLS_BETWEEN_READS = 5
#: A schedule is up to date after at most these: start it, rescue a tick, push the latest.
_STEPS = 3


class Scheduler:
    def __init__(
        self, resources: Resources, connection: str | None, queues: Collection[str] | None = None
    ) -> None:
        self.schedules = [
            (definition.plan, definition.cron)
            for definition in resources.setup.definitions.values()
            if definition.cron is not None
            and definition.options.get("connection") == connection
            and (queues is None or definition.plan.queue in queues)
        ]
        #: The latest pass was cut short because a server is away.
        self.is_waiting = False
        if not self.schedules:
            return
        self._connection = resources.connection(connection)
        self._keeper, self._marks = resources.marks(connection)
        self._token = new_token()
        #: By job: the moment from which this code's ticks count. Settled once, so that workers
        #: with two versions of a schedule don't keep restarting each other's.
        self._since: dict[str, float] = {}
        self._troubled = False

    async def describe(self) -> list[Schedule]:
        if not self.schedules:
            return []
        now, stored = await self._keeper.call(self._marks.read)
        described = []
        for plan, cron in sorted(self.schedules, key=lambda pair: pair[0].name):
            mark = _unpack(stored.get(_mark_name(plan)))
            last_run = to_datetime(mark.last_run if mark else None)
            next_run = to_datetime(cron.next_after(now))
            described.append(
                Schedule(plan.name, cron.expression, cron.timezone, plan.queue, last_run, next_run)
            )
        return described

    async def run_once(self) -> float:
        """Push what is owed, and return the seconds until the next pass. Outlasts any refusal."""
        poll_interval = self._connection.backend.poll_interval
        try:
            for _ in range(_STEPS):
                if (pause := await self._pass()) > 0:
                    break
        except BackendError as error:
            self.is_waiting = isinstance(error, UnavailableError)
            if not self._troubled:
                log.event(logging.WARNING, "Cron ticks delayed", error=str(error))
            self._troubled = True
            return min(poll_interval, 1.0)
        self.is_waiting = self._troubled = False
        return min(max(pause, 0.001), poll_interval * _POLLS_BETWEEN_READS)

    async def _pass(self) -> float:
        """Not more than 0 if a mark changed, and so has to be read again."""
        read_at, stored = await self._keeper.call(self._marks.read)
        offset = read_at - monotonic()
        look_at, refusal = math.inf, None
        for plan, cron in self.schedules:
            packed = stored.get(_mark_name(plan))
            try:
                look_at = min(look_at, await self._advance(plan, cron, packed, read_at, offset))
            except UnavailableError:
                raise
            except BackendError as error:  # One queue's trouble mustn't hold up the others.
                refusal = error
        if refusal is not None:
            raise refusal
        return look_at - (monotonic() + offset)

    async def _advance(
        self, plan: Plan, cron: Cron, packed: bytes | None, now: float, offset: float
    ) -> float:
        """Take a schedule's next step, and return when to look at it again: `now` after a swap."""
        mark = _unpack(packed)
        if mark is None or (plan.name not in self._since and mark.version != cron.version):
            if mark is None or mark.reserved is None:
                mark = replace(mark or Mark("", now), version=cron.version, since=now)
                await self._swap(plan, packed, mark)
                return now
            self._since[plan.name] = now  # A write would make the other worker push again.
        since = self._since.setdefault(plan.name, mark.since)
        if (tick := owed_tick(cron, mark, since, now, self._token)) is None:
            if mark.reserved is not None and mark.reserved.until > now:
                return now + 1
            return cron.next_after(now)
        # Long enough for this swap, the push and the next swap to each reach their deadline.
        until = monotonic() + offset + self._connection.timeout + 2 * self._keeper.timeout
        mark = Mark(cron.version, since, mark.passed, mark.last_run)
        reserved = replace(mark, reserved=Reservation(tick, self._token, until))
        if await self._swap(plan, packed, reserved):
            last_run = tick if await self._push(plan, tick) else mark.last_run
            passed = replace(mark, passed=tick, last_run=last_run)
            await self._swap(plan, msgspec.json.encode(reserved), passed)
        return now

    async def _swap(self, plan: Plan, old: bytes | None, new: Mark) -> bool:
        packed = msgspec.json.encode(new)
        return await self._keeper.call(self._marks.swap, _mark_name(plan), old, packed)

    async def _push(self, plan: Plan, tick: float) -> bool:
        """False if the tick was skipped, because an earlier job holds the unique key."""
        connection = self._connection
        job = Job(tick_job_id(plan.name, tick), b"{}", replace(plan, scheduled_for=tick))
        not_stored = await connection.call(connection.backend.push, [job], repeated=True)
        holder = not_stored.get(job.id, job.id)
        if not isinstance(holder, str):
            raise holder
        if holder != job.id:
            when = to_datetime(tick)
            log.event(logging.INFO, "Cron tick skipped", name=plan.name, tick=when, held_by=holder)
            return False
        log.event(logging.INFO, "Job queued", id=job.id, name=plan.name, queue=plan.queue)
        connection.setup.wake_workers(connection.name, [plan.queue])
        return True


def _mark_name(plan: Plan) -> str:
    return f"cron:{plan.name}"


def _unpack(packed: bytes | None) -> Mark | None:
    return None if packed is None else msgspec.json.decode(packed, type=Mark)
