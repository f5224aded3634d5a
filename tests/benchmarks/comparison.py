"""aqueue and its peers, taking turns at the five workloads."""

import sys

from tests.benchmarks import stage
from tests.benchmarks.entrants import ENTRIES, LINEUP

WORKLOADS = ("drain", "bulk", "concurrent", "serial", "latency")

PUSHING_SECONDS = 1
LATENCY_JOBS = 150  # Three seconds' worth.
SQS_JOBS = 500  # moto's time grows with the square of this.


class Contestant:
    """One entrant on one backend. Each workload yields (figure's name, value)."""

    def __init__(self, name, backend, options):
        self.name, self._backend, self._options = name, backend, options
        self.python = sys.executable if name == "aqueue" else stage.peers_python()
        entry = ENTRIES[name]
        self._jobs = self._scaled(entry.jobs)
        self._concurrencies = entry.concurrencies
        if name == "aqueue":
            self._concurrencies = sorted({100, *options.concurrency})

    def drain(self):
        for turn, concurrency in enumerate(self._concurrencies):
            with self._backend.emptied() as place:
                pushed = self._play("bulk_push", place, jobs=self._jobs)
                drained = self._play("drain", place, jobs=pushed["jobs"], concurrency=concurrency)
            if turn == 0 and "bulk" in self._options.workload:
                yield "bulk", pushed["rate"]
            yield f"drain at {concurrency}", drained["rate"]

    def bulk(self):
        if "drain" not in self._options.workload:  # Otherwise filling the queue was timed.
            with self._backend.emptied() as place:
                yield "bulk", self._play("bulk_push", place, jobs=self._jobs)["rate"]

    def concurrent(self):
        yield "concurrent", self._push_singly(tasks=100)

    def serial(self):
        yield "serial", self._push_singly(tasks=1)

    def latency(self):
        if self.name == "bare":  # It has no wake-ups, so this would only show its poll interval.
            return
        jobs = self._scaled(LATENCY_JOBS)
        with self._backend.emptied() as place, self._start("idle_worker", place, jobs=jobs) as idle:
            idle.wait_until_ready()
            self._play("paced_pushes", place, jobs=jobs)
            yield from idle.figures(timeout=30).items()

    def requests(self):
        log = str(self._backend.server.directory / "server.log")
        for push in ("bulk", "concurrent"):
            if {push, "drain"} & set(self._options.workload):
                with self._backend.emptied() as place:
                    arguments = {"jobs": self._scaled(SQS_JOBS), "bulk": push == "bulk", "log": log}
                    yield f"requests, {push}", self._play("requests", place, **arguments)["a job"]

    def _push_singly(self, tasks):
        seconds = PUSHING_SECONDS * self._options.scale
        with self._backend.emptied() as place:
            return self._play("single_pushes", place, tasks=tasks, seconds=seconds)["rate"]

    def _scaled(self, jobs):
        return max(10, round(jobs * self._options.scale))

    def _start(self, role, place, **arguments):
        arguments = {"role": role, "entrant": self.name, **place, **arguments}
        return stage.Child(self.python, "tests.benchmarks.workloads", arguments)

    def _play(self, role, place, **arguments):
        with self._start(role, place, **arguments) as child:
            return child.figures(timeout=60 * max(1, self._options.scale))


def run(options):
    results = stage.new_results(options, runs=options.runs or 3) | {"comparison": {}}
    for name in options.backend:
        if entrants := [entrant for entrant in LINEUP[name] if entrant in options.only]:
            with stage.Backend(name) as backend:
                _compare(backend, entrants, options, results)
    return results


def _compare(backend, entrants, options, results):
    results["servers"][backend.name] = backend.version()
    contestants = [Contestant(name, backend, options) for name in entrants]
    for contestant in contestants:
        package = ENTRIES[contestant.name].package
        results["versions"][package] = stage.package_version(contestant.python, package)
    samples = results["comparison"][backend.name] = {name: {} for name in entrants}

    # On SQS requests are counted, not timed, so once is enough.
    rounds, workloads = results["runs"], options.workload
    if backend.name == "sqs":
        rounds, workloads = 1, ["requests"]
    for round_ in range(1, rounds + 1):
        for workload in workloads:
            for contestant in contestants:
                who = f"{backend.name:9} round {round_}  {contestant.name:9}"
                with stage.noting_failure(results, f"{who} {workload}"):
                    for figure, value in getattr(contestant, workload)():
                        samples[contestant.name].setdefault(figure, []).append(value)
                        print(f"{who} {figure:21}{value:12,.2f}", flush=True)
        contestants.append(contestants.pop(0))  # Someone else goes first next time.
