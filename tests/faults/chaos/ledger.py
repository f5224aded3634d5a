"""What pushers and handlers say they did: the run's evidence, kept apart from the product."""

import os
import time
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple


@cache
def _own_file():
    # A file for each process, so that a line torn by a kill is the last one in its file.
    return os.open(os.environ["CHAOS_LEDGER"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def note(event, job_id, detail="-"):
    os.write(_own_file(), f"{event} {job_id} {detail} {time.time():.3f}\n".encode())


class Start(NamedTuple):
    at: float
    process: str


class Ledger:
    """All the files of a run, read as they grow."""

    def __init__(self, folder):
        self._folder = folder
        self._offsets = {}
        #: Job id to kind, for each id that a push returned.
        self.promised = {}
        #: By job id.
        self.starts = defaultdict(list)
        self.done = Counter()
        self.cancelled = set()
        #: By process: the jobs that it has started and not ended, and how many it has pushed.
        self.running = defaultdict(set)
        self.pushed_by = Counter()
        #: By event.
        self.counts = Counter()
        self.latest = defaultdict(float)

    def file_for(self, process):
        self._offsets[process] = 0
        path = self._folder / f"{process}.ledger"
        path.touch()
        return path

    def read(self):
        for process in self._offsets:
            self._read(process)

    def finish(self, process):
        """Read the rest of a file whose process has ended."""
        self._read(process)
        del self._offsets[process]

    def _read(self, process):
        with (self._folder / f"{process}.ledger").open("rb") as file:
            file.seek(self._offsets[process])
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offsets[process] += len(whole + newline)
        for line in whole.decode().splitlines():
            event, job_id, detail, at = line.split()
            self._apply(process, event, job_id, detail, float(at))

    def _apply(self, process, event, job_id, detail, at):
        self.counts[event] += 1
        self.latest[event] = max(self.latest[event], at)
        match event:
            case "pushed" | "joined":
                self.promised[job_id] = detail
                self.pushed_by[process] += event == "pushed"
            case "cancelling":
                self.cancelled.add(job_id)
            case "start":
                self.starts[job_id].append(Start(at, process))
                self.running[process].add(job_id)
            case "done" | "raised" | "giving_up":
                self.running[process].discard(job_id)
                if event == "done":
                    self.done[job_id] += 1
