"""Compares the ledger with what the backend and the failed store hold at the end."""

import asyncio
import re
import time
from collections import Counter

from aqueue import Progress
from tests.faults.chaos.jobs import PLACES, STEPS, TENANTS, UNIQUE_KEYS
from tests.harness import run_sql

_PLANNED = {"PlannedError", "GiveUp", "LeaseExpiredError", "DeadlinePassedError"}
#: A worker may stop because it couldn't write a record, and for nothing else.
_ALARMING = re.compile(
    r".*(Worker failed(?!.*FailedJobWriteError)|never retrieved|Exception in callback).*"
)


class Audit:
    def __init__(self, stage):
        self._stage, self._ledger, self._app = stage, stage.ledger, stage.mix.app
        self._stored = {}
        self._recorded = {}
        self.problems = []
        #: How many of the ledger's jobs ended each way.
        self.fates = Counter()

    async def wait_for_the_end(self, patience):
        """Return when no work is left, or none has been done for `patience` seconds."""
        state, changed_at = None, time.monotonic()
        while True:
            stats = await self._app.stats()
            left = stats.pending + (stats.in_progress or 0)
            if not left and not self._stage.stateful:  # A broker's counts can miss jobs.
                await self._read_records()
                left = sum(self._fate(job_id) == "lost" for job_id in self._ledger.promised)
            if not left:
                return
            if state != (state := (left, len(self._ledger.done))):
                changed_at = time.monotonic()
            elif time.monotonic() - changed_at > patience:
                self._report(f"gave up waiting for the last {left} jobs")
                return
            await asyncio.sleep(0.3)

    async def check(self):
        """Call this once every process has ended."""
        await self._read_records()
        if self._stage.stateful:
            await self._read_history()
        fates = {job_id: self._fate(job_id) for job_id in self._ledger.promised}
        self.fates.update(fates.values())
        for bad in ("lost", "unfinished"):
            self._expect_none(bad, [job_id for job_id, fate in fates.items() if fate == bad])
        self._expect_none(
            "recorded with an error that no handler raised",
            [job_id for job_id, exception in self._recorded.items() if exception not in _PLANNED],
        )
        if early := self._ledger.counts["early"]:
            self._report(f"{early} jobs started before their delay was over")
        if self._stage.stateful:
            await self._check_results_and_progress()
            await self._check_places_are_free()
            await self._check_keys_are_free()
        self._check_logs()

    def _fate(self, job_id):
        """A handler's word isn't enough where the backend keeps history: the two must agree."""
        done, recorded = job_id in self._ledger.done, job_id in self._recorded
        if not self._stage.stateful:
            return "completed" if done else "recorded" if recorded else "lost"
        match self._stored[job_id].status if job_id in self._stored else None:
            case "completed" if done:
                return "completed"
            case "failed" | "expired" if recorded:
                return "recorded"
            case "cancelled" if job_id in self._ledger.cancelled:
                return "cancelled"
            case "pending" | "in_progress":
                return "unfinished"
        return "lost"

    async def _read_records(self):
        rows = await run_sql(
            self._stage.store_url, "SELECT job_id, exception FROM aqueue_failed_jobs"
        )
        self._recorded = dict(rows)

    async def _read_history(self):
        for status in ("pending", "in_progress", "completed", "failed", "expired", "cancelled"):
            self._stored |= {job.id: job for job in await self._app.history(status, limit=10**7)}

    async def _check_results_and_progress(self):
        mix = self._stage.mix
        completed = [job for job in self._stored.values() if job.status == "completed"]
        ids = [job.id for job in completed if job.name == mix.reverse_id.name]
        results = await asyncio.gather(*(mix.reverse_id.ref(job_id).result(0) for job_id in ids))
        self._expect_none(
            "completed with a wrong result",
            [job_id for job_id, result in zip(ids, results, strict=True) if result != job_id[::-1]],
        )
        stepped = [job for job in completed if job.name == mix.step_by_step.name]
        self._expect_none(
            "completed without their last progress",
            [job.id for job in stepped if (job.progress or Progress(0, None)).done < STEPS],
        )

    async def _check_places_are_free(self):
        limited = self._stage.mix.limited.using(queue="audit")
        await self._app.push_many(limited.prepare(n % TENANTS) for n in range(TENANTS * PLACES))
        claims = [await self._app.claim("audit") for _ in range(TENANTS * PLACES)]
        if held := claims.count(None):
            self._report(f"{held} of a limit's places were left held")

    async def _check_keys_are_free(self):
        keyed = (self._stage.mix.with_key(number).prepare(0.0) for number in range(UNIQUE_KEYS))
        refs = await self._app.push_many(keyed)
        self._expect_none("left holding a unique key", [ref.id for ref in refs if ref.duplicate])

    def _check_logs(self):
        for log in sorted(self._stage.folder.glob("*.log")):
            text = log.read_text(errors="replace")
            if log.name.startswith("pusher") and "Traceback" in text:
                self._report(f"{log.name}: {text.splitlines()[-1]}")
            elif found := _ALARMING.search(text):
                self._report(f"{log.name}: {found[0]}")

    def _expect_none(self, what, ids):
        if ids:
            kinds = Counter(self._ledger.promised.get(job_id, "unacknowledged") for job_id in ids)
            self._report(f"{len(ids)} jobs {what}, such as {ids[0]}: {dict(kinds)}")

    def _report(self, problem):
        self.problems.append(problem)
