"""All that a run can break: two stores, the processes, and a link from each process."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import ExitStack

from tests.faults.chaos.jobs import Mix
from tests.faults.chaos.ledger import Ledger
from tests.harness import ROOT, with_options
from tests.proxy import Proxy
from tests.servers import KINDS, STATEFUL
from tests.servers.base import if_we_die

WORKERS = 3
PUSHERS = 2
MAINTENANCE_INTERVAL = 0.5
GRACE = 0.5
#: The time that moto takes for a receive grows with the square of its queue's length.
MOTO_BACKLOG = 60

#: Redis must sync each write, or a kill can take acknowledged ones with it.
_SETTINGS = {"redis": {"appendfsync": "always"}}
#: The audit reads every finished job. moto is slow, so its deadline is longer.
_OPTIONS = {
    "redis": {"history_count": 10**7, "history_bytes": 2**31},
    "sqs": {"wait": 1, "timeout": 4},
}


class Storage:
    """A server of the run's own, or for SQLite a file."""

    def __init__(self, stack, kind, path):
        self.kind, self.path, self.server = kind, path, None
        self._url = f"sqlite:///{path}"
        if kind != "sqlite":
            self.server = stack.enter_context(KINDS[kind](**_SETTINGS.get(kind, {})))
            self._url = stack.enter_context(self.server.namespace())
            stack.callback(self.server.kill)  # Quicker than emptying the namespace.

    def url(self, link=None, **options):
        url = self._url if link is None or self.server is None else link.through(self._url)
        return with_options(url, **{"timeout": 1.5, **_OPTIONS.get(self.kind, {}), **options})


class Seat:
    """A place for one process, which is started again whenever it ends."""

    def __init__(self, stage, name, link):
        self.name, self.link = name, link
        self.process = None
        self.label = None
        self._stage = stage
        self._lives = 0
        self._guard = ExitStack()

    def arguments(self):
        raise NotImplementedError

    def start(self):
        stage = self._stage
        self._lives += 1
        self.label = f"{self.name}.{self._lives}"
        with (stage.folder / f"{self.label}.log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *map(str, self.arguments())],
                cwd=ROOT,
                env={
                    **stage.environment,
                    "AQUEUE_URL": stage.backend.url(self.link),
                    "CHAOS_LEDGER": str(stage.ledger.file_for(self.label)),
                },
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._guard.enter_context(if_we_die('kill -s KILL "$1"', self.process.pid))

    def kill(self):
        """Also clears up after a process that has ended by itself."""
        if self.process is None:
            return
        if self.process.poll() is None:
            self.process.kill()
            self._stage.killed_at[self.label] = time.time()
        self.process.wait()
        self.process = None
        self._guard.close()
        self._stage.ledger.finish(self.label)


class WorkerSeat(Seat):
    def arguments(self):
        return (
            *("aqueue.worker", "tests.faults.chaos.child", "--log-level", "error"),
            *("--maintenance-interval", MAINTENANCE_INTERVAL, "--grace", GRACE),
        )


class PusherSeat(Seat):
    def allow(self, total):
        draft = self._allowance.with_suffix(".draft")
        draft.write_text(str(total))
        draft.replace(self._allowance)

    @property
    def _allowance(self):
        return self._stage.folder / f"{self.name}.allowance"

    def arguments(self):
        counts = self._stage.ledger.pushed_by.items()
        pushed = sum(count for label, count in counts if label.startswith(f"{self.name}."))
        seed = f"{self._stage.seed}-{self.label}"
        return "tests.faults.chaos.pusher", self._allowance, pushed, seed


class Stage:
    def __init__(self, stack, folder, plan):
        self.folder, self.seed = folder, plan.seed
        self.stateful = plan.backend in STATEFUL
        self.ledger = Ledger(folder)
        self.backend = Storage(stack, plan.backend, folder / "jobs.db")
        self.store = Storage(stack, plan.store, folder / "failed.db")
        self.store_link = stack.enter_context(Proxy())
        #: By process.
        self.killed_at = {}
        self._allowed, self._fits = 0, MOTO_BACKLOG if plan.backend == "sqs" else plan.jobs
        #: The run's own way in, past every proxy.
        self.store_url = self.store.url(timeout=60)
        self.mix = Mix(
            self.backend.url(timeout=60), self.store_url, stateful=self.stateful, lease=60
        )
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("AQUEUE")},
            "AQUEUE_FAILED_STORE": self.store.url(self.store_link),
            "CHAOS_BUG": plan.bug or "",
            "CHAOS_STATEFUL": "1" if self.stateful else "",
        }
        self.workers = [
            WorkerSeat(self, f"worker-{n}", stack.enter_context(Proxy())) for n in range(WORKERS)
        ]
        self.pushers = [
            PusherSeat(self, f"pusher-{n}", stack.enter_context(Proxy())) for n in range(PUSHERS)
        ]
        self.seats = [*self.workers, *self.pushers]
        for seat in self.seats:
            stack.callback(seat.kill)

    def allow(self, total):
        """Let the pushers go on until `total` pushes have been acknowledged."""
        self._allowed = total
        for index, seat in enumerate(self.pushers):
            seat.allow((min(total, self._fits) + index) // PUSHERS)

    async def pace_pushers(self):
        """Keep moto's queues short, until cancelled."""
        while self.backend.kind == "sqs":
            pushed, queues = self.ledger.counts["pushed"], await self.mix.app.backlog()
            held = sum(stats.pending + stats.in_progress for stats in queues.values())
            self._fits = pushed + MOTO_BACKLOG - held
            self.allow(self._allowed)
            await asyncio.sleep(0.2)

    async def supervise(self):
        """Keep every seat filled and the ledger read, until cancelled."""
        while True:
            self.ledger.read()
            for seat in self.seats:
                if seat.process is None or seat.process.poll() is not None:
                    seat.kill()
                    seat.start()
            await asyncio.sleep(0.03)

    async def wait(self, condition, seconds):
        """Whether the condition came true in time."""
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        return condition()
