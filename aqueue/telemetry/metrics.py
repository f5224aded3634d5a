"""Prometheus metrics.

The client library's counters take a lock and look up labels for each job. These are plain lists,
filled once per stored batch and turned into samples only for a scrape.
"""

import asyncio
import threading
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from aqueue.app.queue import JobQueue
from aqueue.model.errors import AqueueError
from aqueue.model.records import Stats
from aqueue.runtime.attempt import Attempt
from aqueue.support.readings import Reading

OUTCOMES = ("completed", "retried", "failed", "expired", "cancelled", "released", "lost")
BUCKETS = (0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0)
#: How many queues that no registered job names get a label of their own.
MAX_QUEUES = 100
OTHER_QUEUE = "(other)"
UNKNOWN_JOB = "(unknown)"
DEPTH_SECONDS = 10.0

_DEPTH_PATIENCE = 1.0
_JOB_LABELS = ("connection", "queue", "name")
_GAUGES = {
    "pending": ("aqueue_queue_pending_jobs", "Jobs that wait, due or not."),
    "ready": ("aqueue_queue_ready_jobs", "Jobs that a worker could claim now."),
    "in_progress": ("aqueue_queue_running_jobs", "Jobs that workers hold."),
    "oldest_ready_age": (
        "aqueue_queue_oldest_ready_age_seconds",
        "How long the oldest ready job has been due.",
    ),
    "paused": ("aqueue_queue_paused", "1 if the queue is paused."),
}

#: By gauge and queue label.
_Depth = dict[tuple[str, str], float]


class _Series:
    """What is counted for one job on one queue."""

    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.runs, self.run_seconds = [0] * (len(BUCKETS) + 1), 0.0
        self.waits, self.wait_seconds = [0] * (len(BUCKETS) + 1), 0.0


class Metrics(Collector):
    """What `enable_metrics` returns."""

    def __init__(self, app: JobQueue[Any], registry: CollectorRegistry | None) -> None:
        self.registry = REGISTRY if registry is None else registry
        self._app = app
        self._lock = threading.Lock()  # Workers and scrapes may each have a thread.
        self._series: dict[tuple[str, str, str], _Series] = {}
        self._labelled_queues: set[str] = set()
        self._spare_labels = MAX_QUEUES
        self._depths: dict[str | None, Reading[_Depth]] = {}
        self.registry.register(self)

    async def render(self, *connections: str | None) -> bytes:
        """The registry in Prometheus's text format, with the depth of those connections' queues.

        With none given, that of the bound connection. An unreachable one has no depth.
        """
        await asyncio.gather(*map(self._renew_depth, connections or (None,)))
        return generate_latest(self.registry)

    def __call__(self, connection: str | None, attempts: Sequence[Attempt]) -> None:
        name = queue = None
        with self._lock:
            for attempt in attempts:
                delivery, outcome = attempt.delivery, attempt.outcome
                assert outcome is not None
                if delivery.name != name or delivery.queue != queue:  # Neighbours are mostly alike.
                    name, queue = delivery.name, delivery.queue
                    label = UNKNOWN_JOB if attempt.definition is None else name
                    series = self._series_of(connection, queue, label)
                if attempt.lost:
                    series.outcomes["lost"] += 1
                elif outcome.status != "pending":
                    series.outcomes[outcome.status] += 1
                else:
                    series.outcomes["released" if outcome.refund else "retried"] += 1
                if (seconds := attempt.ran_for) is None:
                    continue
                series.runs[bisect_left(BUCKETS, seconds)] += 1
                series.run_seconds += seconds
                if delivery.attempt == 1 and not outcome.refund:
                    seconds = delivery.now - delivery.scheduled_for
                    series.waits[bisect_left(BUCKETS, seconds)] += 1
                    if seconds > 0:  # A broker's clients each go by their own clock.
                        series.wait_seconds += seconds

    def collect(self) -> Iterator[Metric]:
        yield from self._job_metrics()
        yield from self._queue_metrics()

    def _job_metrics(self) -> list[Metric]:
        outcomes = CounterMetricFamily(
            "aqueue_jobs", "Stored outcomes of attempts.", labels=(*_JOB_LABELS, "outcome")
        )
        runs = HistogramMetricFamily(
            "aqueue_job_run_seconds", "How long attempts ran.", labels=_JOB_LABELS
        )
        waits = HistogramMetricFamily(
            "aqueue_job_wait_seconds",
            "From when a job was first due until the claim of its first attempt.",
            labels=_JOB_LABELS,
        )
        with self._lock:
            # From zero, or increase() would miss a job's first failure.
            for job in tuple(self._app._setup.definitions.values()):
                self._series_of(job.options.get("connection"), job.plan.queue, job.name)
            for labels, series in self._series.items():
                for outcome, count in series.outcomes.items():
                    outcomes.add_metric((*labels, outcome), count)
                if any(series.runs):
                    runs.add_metric(labels, _cumulative(series.runs), series.run_seconds)
                    waits.add_metric(labels, _cumulative(series.waits), series.wait_seconds)
        return [outcomes, runs, waits]

    def _queue_metrics(self) -> list[Metric]:
        gauges = {
            figure: GaugeMetricFamily(name, text, labels=("connection", "queue"))
            for figure, (name, text) in _GAUGES.items()
        }
        for connection, reading in tuple(self._depths.items()):
            with suppress(AqueueError):
                for (figure, queue), value in (reading.latest() or {}).items():
                    gauges[figure].add_metric((connection or "", queue), value)
        return list(gauges.values())

    def _series_of(self, connection: str | None, queue: str, name: str) -> _Series:
        labels = (connection or "", self._queue_label(queue), name)
        if labels not in self._series:
            self._series[labels] = _Series()
        return self._series[labels]

    def _queue_label(self, queue: str) -> str:
        if queue not in self._labelled_queues:
            self._labelled_queues.update(self._app._setup.queues())
        if queue not in self._labelled_queues:
            if not self._spare_labels:
                return OTHER_QUEUE
            self._spare_labels -= 1
            self._labelled_queues.add(queue)
        return queue

    async def _renew_depth(self, connection: str | None) -> None:
        if connection not in self._depths:
            self._app.connection(connection)  # Refuses a bad name.
            self._depths[connection] = Reading(partial(self._read_depth, connection), DEPTH_SECONDS)
        with suppress(AqueueError):  # The counters matter most just when the backend is away.
            await self._depths[connection].get(_DEPTH_PATIENCE)

    async def _read_depth(self, name: str | None) -> _Depth:
        connection = self._app.connection(name)
        backlog = await connection.backlog()
        paused = await connection.paused() if connection.backend.keeps_history else None
        depth: _Depth = {}
        with self._lock:
            for queue, stats in (dict.fromkeys(paused or (), Stats()) | backlog).items():
                label = self._queue_label(queue)
                figures = {figure: getattr(stats, figure, None) for figure in _GAUGES}
                figures["paused"] = None if paused is None else int(queue in paused)
                for figure, value in figures.items():
                    if value is not None:
                        merge = max if figure in ("oldest_ready_age", "paused") else sum
                        depth[figure, label] = merge((depth.get((figure, label), 0), value))
        return depth


def _cumulative(counts: Sequence[int]) -> list[tuple[str, int]]:
    return list(zip([*map(str, BUCKETS), "+Inf"], accumulate(counts), strict=True))
