"""Any sequence of operations leaves a backend as it leaves a simple model.

Times are whole hours, and the clock is moved rather than waited for. The real clock adds a little
to each step, so a moment that falls on the present hour has always just passed.
"""

import asyncio
import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from aqueue import GiveUp, JobQueue, MaintenanceReport, Retry, RetryRefusedError, Snooze
from aqueue.backends.redis import scripts
from aqueue.db import sqlite
from aqueue.support.urls import parse_url
from tests.servers import STATEFUL

HOUR = 3600
LEASE = 2
MOST_JOBS = 6


@dataclass
class Job:
    id: str
    priority: int
    max_attempts: int
    #: The hour, and a serial number that orders the jobs within it.
    due: tuple[int, int]
    deadline: int | None
    status: str = "pending"
    attempts: int = 0
    #: While it is in progress: the one claim that may settle it, and when its lease ends.
    owner: object = None
    lease_ends: int = 0


def place(job):
    return -job.priority, job.due


class Model:
    def __init__(self):
        self.now = 0
        self.jobs = {}
        #: Job id to the status and the attempts in its record.
        self.records = {}
        self._serial = itertools.count(1)

    def due_in(self, hours, serial=None):
        return self.now + hours, serial or next(self._serial)

    def is_overdue(self, job, after=0):
        return job.deadline is not None and job.deadline <= self.now + after

    def having(self, status):
        return [job for job in self.jobs.values() if job.status == status]

    def ready(self):
        due = [job for job in self.having("pending") if job.due[0] <= self.now]
        in_time = [job for job in due if not self.is_overdue(job)]
        return sorted(in_time, key=place)

    def end(self, job, status):
        job.status, job.owner = status, None
        if status in ("failed", "expired"):
            self.records[job.id] = (status, job.attempts)

    def fail(self, job, gives_up=False, serial=None):
        backoff = 2 ** (job.attempts - 1)
        if self.is_overdue(job):
            self.end(job, "expired")
        elif gives_up or job.attempts >= job.max_attempts:
            self.end(job, "failed")
        elif self.is_overdue(job, after=backoff):
            self.end(job, "expired")
        else:
            self.end(job, "pending")
            job.due = self.due_in(backoff, serial)

    def maintain(self):
        abandoned = [job for job in self.having("in_progress") if job.lease_ends <= self.now]
        serial = next(self._serial)  # The jobs that one run puts back are in no particular order.
        for job in abandoned:
            self.fail(job, serial=serial)
        overdue = [job for job in self.having("pending") if self.is_overdue(job)]
        for job in overdue:
            self.end(job, "expired")
        ends = Counter(job.status for job in abandoned + overdue)
        return MaintenanceReport(ends["pending"], ends["failed"], ends["expired"])


def register(app):
    return app.job(lambda: None, name="job")


class SqlWorld:
    """Time passes by moving every stored moment back."""

    def __init__(self, url):
        self._app = JobQueue(url, lease=LEASE * HOUR)
        self._job = register(self._app)

    async def reset(self):
        await self._app.failed.forget_all()
        await self._app.stats()  # Makes the table.
        await self._execute("DELETE FROM aqueue_jobs")
        return self._app, self._job

    async def _execute(self, statement):
        await self._app._connection().backend.link.execute(statement)

    async def advance(self, seconds, claims):
        for table, columns in (
            ("aqueue_jobs", ("run_at", "lease_until", "expires_at")),
            ("aqueue_failed_jobs", ("expires_at",)),
        ):
            shifts = ", ".join(f"{column} = {column} - {seconds}" for column in columns)
            await self._execute(f"UPDATE {table} SET {shifts}")
        for claim in claims:
            if claim._attempt.delivery.expires_at is not None:
                claim._attempt.delivery.expires_at -= seconds


class RedisWorld:
    """Time passes by an offset, which the scripts and the failed store add to their clocks."""

    def __init__(self, new_url, server, monkeypatch):
        self._new_url, self._server = new_url, server
        self._app, self._offsets = None, {}
        monkeypatch.setattr(sqlite, "clock_offsets", self._offsets)
        clock = b"local now = clock[1]"
        for name, script in scripts.SCRIPTS.items():
            assert clock in script.source
            source = script.source.replace(clock, clock + b" + (call('GET', P .. 'offset') or 0)")
            shifted = scripts.Script(source, hashlib.sha1(source).hexdigest().encode())
            monkeypatch.setitem(scripts.SCRIPTS, name, shifted)

    async def reset(self):
        if self._app is not None:
            await self._app.close()
        self._url, self._failed_url = self._new_url("redis"), self._new_url("sqlite")
        self._app = JobQueue(self._url, failed_store=self._failed_url, lease=LEASE * HOUR)
        return self._app, register(self._app)

    async def advance(self, seconds, claims):
        key = f"{{{parse_url(self._url).options['prefix']}}}:offset"
        offset = self._server.execute("INCRBY", key, seconds)
        self._offsets[parse_url(self._failed_url).path] = offset
        for claim in claims:
            claim._attempt.received_at -= seconds


def in_seconds(hours):
    return None if hours is None else hours * HOUR


lifetimes = st.sampled_from([None, None, 1, 3, 6])
picks = st.integers(0, 3)


class Machine(RuleBasedStateMachine):
    def __init__(self, world, run, seen):
        super().__init__()
        self.world, self.run, self.seen = world, run, seen
        self.app, self.job = run(world.reset())
        self.model = Model()
        #: Claims that haven't been settled, stale ones too.
        self.claims = []

    @initialize(attempts=st.lists(st.sampled_from([3, 2, 1]), max_size=3))
    def begin_with_stale_claims(self, attempts):
        for max_attempts in attempts:
            self.push(0, max_attempts, 0, None)
            self.claim()
        self.lose_leases_to_another_worker()

    @precondition(lambda self: len(self.model.jobs) < MOST_JOBS)
    @rule(
        priority=st.integers(-1, 1),
        max_attempts=st.integers(1, 3),
        delay=st.sampled_from([0, 0, 1, 2]),
        lifetime=lifetimes,
    )
    def push(self, priority, max_attempts, delay, lifetime):
        deadline = None if lifetime is None else delay + lifetime
        job = self.job.using(
            priority=priority,
            retry=Retry(max_attempts, base_delay=HOUR, max_delay=100 * HOUR, jitter=0),
            delay=delay * HOUR,
            expires_in=in_seconds(deadline),
        )
        job_id, model = self.run(job.push()).id, self.model
        model.jobs[job_id] = Job(
            job_id, priority, max_attempts, model.due_in(delay), deadline and model.now + deadline
        )

    @rule()
    def claim(self):
        ready, claim = self.model.ready(), self.run(self.app.claim())
        if not ready:
            assert claim is None
            return
        job = self.model.jobs[claim.id]
        assert job in ready and place(job) == place(ready[0])
        job.status, job.owner, job.lease_ends = "in_progress", claim, self.model.now + LEASE
        job.attempts += 1
        assert claim.attempt == job.attempts
        self.claims.append(claim)

    @precondition(lambda self: self.claims)
    @rule(pick=picks)
    def renew(self, pick):
        claim, job = self._choose(pick)
        assert (self.run(self.app.renew(claim)) is not None) == (job is not None)
        if job is None:
            self.claims.remove(claim)
        else:
            job.lease_ends = self.model.now + LEASE

    @precondition(lambda self: self.claims)
    @rule(pick=picks)
    def complete(self, pick):
        claim, job = self._choose(pick)
        self.claims.remove(claim)
        assert self.run(self.app.complete(claim)) == (job is not None)
        if job is not None:
            self.model.end(job, "completed")

    @precondition(lambda self: self.claims)
    @rule(pick=picks, error=st.sampled_from([ValueError(), GiveUp("no"), Snooze(HOUR)]))
    def fail(self, pick, error):
        claim, job = self._choose(pick)
        self.claims.remove(claim)
        assert self.run(self.app.fail(claim, error)) == (job is not None)
        if job is not None and isinstance(error, Snooze):
            self.model.end(job, "pending")
            job.attempts, job.due = job.attempts - 1, self.model.due_in(1)
        elif job is not None:
            self.model.fail(job, gives_up=isinstance(error, GiveUp))

    @rule()
    def maintain(self):
        assert self.run(self.app.maintain()) == self.model.maintain()

    @rule(hours=st.integers(1, 3))
    def let_time_pass(self, hours):
        self.run(self.world.advance(hours * HOUR, self.claims))
        self.model.now += hours

    @precondition(lambda self: self.model.having("in_progress"))
    @rule()
    def lose_leases_to_another_worker(self):
        """Chance alone seldom lines these steps up, and stale claims matter most after them."""
        self.let_time_pass(LEASE)
        self.maintain()
        self.let_time_pass(2)
        for _ in self.model.ready():
            self.claim()

    @precondition(lambda self: self.model.records)
    @rule(pick=picks, lifetime=lifetimes)
    def retry(self, pick, lifetime):
        model = self.model
        job = model.jobs[list(model.records)[pick % len(model.records)]]
        (record,) = self.run(self.app.failed.list(job_id=job.id))
        retrying = self.app.failed.retry(record.id, in_seconds(lifetime))
        if lifetime is None and model.is_overdue(job):
            with pytest.raises(RetryRefusedError, match="deadline"):
                self.run(retrying)
            return
        self.run(retrying)
        del model.records[job.id]
        job.status, job.attempts, job.due = "pending", 0, model.due_in(0)
        job.deadline = job.deadline if lifetime is None else model.now + lifetime
        self.seen.add("retried")

    @invariant()
    def the_backend_agrees(self):
        self.run(self._compare())

    async def _compare(self):
        app, model = self.app, self.model
        for job in model.jobs.values():
            stored = await app.get(job.id)
            assert (stored.status, stored.attempts) == (job.status, job.attempts)
            self.seen.add(job.status)
        records = [(each.job_id, (each.status, each.attempts)) for each in await app.failed.list()]
        assert sorted(records) == sorted(model.records.items())
        ready = [model.jobs[job.id] for job in await app.ready()]
        assert list(map(place, ready)) == list(map(place, model.ready()))
        stats = await app.stats()
        assert stats.ready == len(ready)
        for status in ("pending", "in_progress", "completed", "failed", "expired"):
            assert getattr(stats, status) == len(model.having(status))

    def _choose(self, pick):
        """A claim, and its job if the claim still owns it."""
        claim = self.claims[pick % len(self.claims)]
        job = self.model.jobs[claim.id]
        if job.owner is not None and job.owner is not claim:
            self.seen.add("stale")
        return claim, job if job.owner is claim else None


@pytest.mark.backends(*STATEFUL)
def test_the_backend_behaves_like_the_model(backend, new_url, servers, monkeypatch):
    if backend == "redis":
        world = RedisWorld(new_url, servers["redis"], monkeypatch)
    else:
        world = SqlWorld(new_url(backend))
    seen = set()
    with asyncio.Runner() as runner:
        run_state_machine_as_test(
            lambda: Machine(world, runner.run, seen),
            settings=settings(max_examples=25, stateful_step_count=20),
        )
    assert seen >= {"completed", "failed", "expired", "retried", "stale"}, "the run was too shallow"
