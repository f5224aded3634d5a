"""The mix of jobs: their handlers, and how each kind is pushed."""

import asyncio
import time
from contextlib import contextmanager
from functools import partial

from aqueue import GiveUp, JobQueue, Limit, Retry, Snooze, current_job
from tests.faults.chaos.ledger import note

LEASE = 2.0
TENANTS = 5
PLACES = 2
UNIQUE_KEYS = 40
STEPS = 3
#: The queue that gets paused.
SIDE = "side"

#: How many in 1,000 jobs are of each kind.
ANY_BACKEND = {
    "plain": 560,
    "outlasts_lease": 2,
    "threaded": 50,
    "one_chance": 30,
    "flaky": 50,
    "gives_up": 40,
    "hopeless": 20,
    "snoozes": 30,
    "delayed": 50,
    "deadline": 38,
}
STATEFUL_ONLY = {
    "limited": 15,
    "rated": 15,
    "unique": 25,
    "unique_waiting": 15,
    "result": 30,
    "progress": 20,
    "cancelled": 10,
}


class PlannedError(Exception):
    pass


@contextmanager
def noted():
    job = current_job()
    note("start", job.id)
    try:
        yield job
    except BaseException as error:
        note("giving_up" if isinstance(error, GiveUp) else "raised", job.id)
        raise
    note("done", job.id)


async def sleep(seconds: float, not_before: float = 0) -> None:
    with noted() as job:
        if time.time() < not_before:
            note("early", job.id)
        await asyncio.sleep(seconds)


def threaded(seconds: float) -> None:
    with noted():
        time.sleep(seconds)


async def fail(times: int) -> None:
    with noted() as job:
        if job.attempt <= times:
            raise PlannedError


async def give_up() -> None:
    with noted():
        raise GiveUp("as planned")


async def snooze(until: float) -> None:
    with noted():
        if time.time() < until:
            raise Snooze(0.2)


async def for_tenant(tenant: int) -> None:
    await sleep(0.005)


async def reverse_id() -> str:
    with noted() as job:
        return job.id[::-1]


async def step_by_step() -> None:
    """Gets one step further with each attempt, so it ends only if checkpoints are kept."""
    with noted() as job:
        step = (job.checkpoint or 0) + 1
        job.progress(step, STEPS, checkpoint=step)
        if step < STEPS:
            raise Snooze(0)


class Mix:
    def __init__(self, url=None, failed_store=None, *, stateful, lease=LEASE, **options):
        self.app = JobQueue(url, failed_store=failed_store, lease=lease, **options)
        self.weights = ANY_BACKEND | (STATEFUL_ONLY if stateful else {})
        job = partial(self.app.job, retry=Retry(20, base_delay=0.05, max_delay=0.5))
        self.sleep, self.fail, self.snooze = job(sleep), job(fail), job(snooze)
        self.give_up, self.threaded = job(give_up), job(threaded, queue=SIDE)
        if stateful:
            self.reverse_id, self.step_by_step = job(reverse_id), job(step_by_step, queue=SIDE)
            self.limited = job(for_tenant, limit=Limit(concurrent=PLACES, key="tenant"))
            self.rated = job(for_tenant, name="rated", limit=Limit(rate=25, per=0.5))

    def draw(self, rng):
        """A kind, the job to push for it, and that job's arguments."""
        (kind,) = rng.choices(list(self.weights), self.weights.values())
        job, *arguments = self._job_for(kind, rng)
        return kind, job, arguments

    def _job_for(self, kind, rng):
        moment, delay = rng.uniform(0, 0.05), rng.uniform(0.1, 1.5)
        match kind:
            case "plain":
                return self.sleep, moment
            case "outlasts_lease":
                return self.sleep, LEASE * 1.2
            case "threaded":
                return self.threaded, moment
            case "one_chance":
                return self.sleep.using(retry=Retry(1)), moment
            case "flaky":
                return self.fail, rng.randint(1, 2)
            case "gives_up":
                return (self.give_up,)
            case "hopeless":
                return self.fail.using(retry=Retry(2, base_delay=0.05)), 1000
            case "snoozes":
                return self.snooze, time.time() + delay / 3
            case "delayed":
                return self.sleep.using(delay=delay), 0.0, time.time() + delay
            case "deadline":
                return self.fail.using(expires_in=delay / 3), rng.choice((0, 2, 1000))
            case "limited":
                return self.limited, rng.randrange(TENANTS)
            case "rated":
                return self.rated, 0
            case "unique" | "unique_waiting":
                return self.with_key(rng.randrange(UNIQUE_KEYS), kind == "unique_waiting"), moment
            case "result":
                return (self.reverse_id,)
            case "progress":
                return (self.step_by_step,)
            case "cancelled":
                return self.sleep.using(delay=rng.choice((0, delay))), 1.0

    def with_key(self, number, waiting=False):
        options = {"unique_while": "waiting"} if waiting else {}
        return self.sleep.using(unique_key=f"key-{number}", **options)
