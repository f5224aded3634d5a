"""One run: rounds of pushes with a fault in the middle of each, then the audit."""

import asyncio
import random
import statistics
import subprocess
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field

from aqueue.support.calls import cancel_and_wait
from tests.faults.chaos.audit import Audit
from tests.faults.chaos.faults import FAULTS, choose
from tests.faults.chaos.jobs import SIDE
from tests.faults.chaos.stage import Stage
from tests.servers import SQL

#: Seconds without progress after which the run has failed.
PATIENCE = 60


@dataclass
class Plan:
    """The seed fixes the faults and each pusher's stream of jobs, but not how they interleave."""

    backend: str
    jobs: int
    faults: int
    seed: int
    #: The failed store is always apart from the backend, so that it can fail alone.
    store: str | None = None
    #: Names from FAULTS, and a name from BUGS.
    only: list[str] | None = None
    bug: str | None = None
    time_limit: float = 900

    def __post_init__(self):
        self.store = self.store or (self.backend if self.backend in SQL else "postgres")
        if self.faults < 0 or self.jobs < 50 * (self.faults + 1):
            raise ValueError("work must flow around each fault: give at least 50 jobs for each")


@dataclass
class Report:
    plan: Plan
    problems: list[str] = field(default_factory=list)
    faults: Counter = field(default_factory=Counter)
    fates: Counter = field(default_factory=Counter)
    pushed: int = 0
    #: Times that a handler ran to its end for a job that had already done so.
    duplicates: int = 0
    #: Seconds from the end of each fault until a push was acknowledged and a job was done.
    resumed: list[float] = field(default_factory=list)
    #: Seconds from a worker's kill until each job it was running began again, later faults and all.
    recovered: list[float] = field(default_factory=list)
    seconds: float = 0.0

    def __str__(self):
        plan, fates = self.plan, self.fates
        summary = (
            f"{plan.backend} seed={plan.seed}: {self.pushed} pushed, {self.faults.total()} faults, "
            f"{fates['completed']} completed, {fates['recorded']} recorded, "
            f"{fates['cancelled']} cancelled, {fates['lost']} lost, {self.duplicates} duplicates; "
            f"work resumed in {_spread(self.resumed)}; "
            f"killed jobs restarted in {_spread(self.recovered)}; "
            f"{self.seconds:.0f} s; {'FAILED' if self.problems else 'ok'}"
        )
        return "\n".join([*self.problems, summary])


def _spread(seconds):
    if not seconds:
        return "(none)"
    return f"{statistics.median(seconds):.1f} s median, {max(seconds):.1f} s max"


class StalledError(Exception):
    pass


async def run(plan, folder, say=lambda text: None):
    """`folder` gets the ledger and each process's log."""
    report, began = Report(plan), time.monotonic()
    with ExitStack() as stack:
        stage = Stage(stack, folder, plan)
        audit = Audit(stage)
        try:
            await stage.mix.app.migrate()
            stage.allow(0)
            services = list(map(asyncio.create_task, (stage.supervise(), stage.pace_pushers())))
            try:
                async with asyncio.timeout(plan.time_limit):
                    await _play(stage, plan, report, say)
                    await audit.wait_for_the_end(PATIENCE)
            except StalledError as error:
                report.problems.append(str(error))
            finally:
                await cancel_and_wait(*services)
            report.problems += _stop_processes(stage)
            await audit.check()
        finally:
            await stage.mix.app.close()
    ledger = stage.ledger
    report.problems += audit.problems
    report.fates, report.pushed = audit.fates, ledger.counts["pushed"]
    report.duplicates = ledger.done.total() - len(ledger.done)
    report.recovered = list(_recovery_times(stage))
    report.seconds = time.monotonic() - began
    return report


async def _play(stage, plan, report, say):
    rng, app = random.Random(plan.seed), stage.mix.app
    share = plan.jobs / (plan.faults + 1)
    name = "the start"
    for index, upcoming in enumerate([*choose(stage, rng, plan.faults, plan.only), None]):
        # Half a round's jobs are let in before its fault and half during it.
        stage.allow(int(share * (index + 0.5)) if upcoming else plan.jobs)
        seconds = await _flow(stage, name)
        if index:
            report.resumed.append(seconds)
            say(f"{index:3} {name}: resumed in {seconds:.1f} s, {len(stage.ledger.done)} done")
        await _pushes(stage, int(share * (index + rng.uniform(0, 0.4))) if upcoming else plan.jobs)
        if stage.stateful:
            await (app.pause if upcoming and rng.random() < 0.15 else app.resume)(SIDE)
        if name := upcoming:
            async with FAULTS[name].strike(stage, rng):
                stage.allow(int(share * (index + 1)))
            report.faults[name] += 1


async def _flow(stage, after):
    """Wait until jobs are being both pushed and done, and return how long that took."""
    since, latest = time.time(), stage.ledger.latest
    if not await stage.wait(lambda: min(latest["pushed"], latest["done"]) > since, PATIENCE):
        raise StalledError(f"work had not resumed {PATIENCE} s after {after}")
    return time.time() - since


async def _pushes(stage, total):
    counts = stage.ledger.counts
    while (seen := counts["pushed"]) < total:
        if not await stage.wait(lambda: counts["pushed"] > seen, PATIENCE):
            raise StalledError(f"no push was acknowledged for {PATIENCE} s")


def _stop_processes(stage):
    """Returns a problem for each worker that a SIGTERM didn't end."""
    problems = []
    workers = [seat for seat in stage.workers if seat.process is not None]
    for seat in workers:
        seat.process.terminate()
    for seat in workers:
        try:
            seat.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            problems.append(f"{seat.label} did not stop")
    for seat in stage.seats:
        seat.kill()
    return problems


def _recovery_times(stage):
    for process, killed_at in stage.killed_at.items():
        for job_id in stage.ledger.running[process]:
            starts = stage.ledger.starts[job_id]
            if later := [at for at, by in starts if at > killed_at and by != process]:
                yield min(later) - killed_at
