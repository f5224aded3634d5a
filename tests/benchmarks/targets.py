"""aqueue's figures as ratios to the best peer's, and what those ratios should be."""

from statistics import median
from typing import NamedTuple

from tests.benchmarks.entrants import ENTRIES

COLUMNS = {
    "drain": "Drain at 100",
    "best": "Drain, best",
    "bulk": "Bulk",
    "concurrent": "Concurrent",
    "serial": "Serial",
    "p50": "p50 ms",
    "p99": "p99 ms",
}
THROUGHPUT = {
    "postgres": {"drain": 2, "best": 2, "bulk": 2, "concurrent": 10},
    "redis": {"drain": 6, "best": 6, "bulk": 5, "concurrent": 5},
    "sqlite": {"drain": 10, "best": 10, "bulk": 10, "concurrent": 8},
    "rabbitmq": {"drain": 2, "best": 2, "bulk": 2, "concurrent": 1.5},
    "mysql": {"drain": 0.7, "best": 0.7, "bulk": 0.7, "concurrent": 0.5},
}
LATENCIES = ("p50", "p99")
SQS_REQUESTS_PER_JOB = 0.35


class Ratio(NamedTuple):
    peer: str
    value: float
    target: float
    met: bool


def medians(samples):
    """An entrant's figures by column."""
    figures = {name: median(values) for name, values in samples.items()}
    drains = {name: rate for name, rate in figures.items() if name.startswith("drain at ")}
    if drains:
        best = max(drains, key=drains.get)
        figures |= {"best": drains[best], "best at": best.removeprefix("drain at ")}
    if "drain at 100" in figures:
        figures["drain"] = figures["drain at 100"]
    return figures


def at_100(figures):
    """A threaded peer isn't run at 100, where it is slow: its best figure stands in."""
    return figures.get("drain", figures.get("best"))


def ratio(backend, column, figures):
    """Compare aqueue's median with the best peer's. None if either is absent."""
    ours = figures.get("aqueue", {}).get(column)
    is_throughput = column in THROUGHPUT[backend]
    peers = {
        name: value
        for name, theirs in figures.items()
        if name != "aqueue" and (is_throughput or ENTRIES[name].equally_durable)
        if (value := at_100(theirs) if column == "drain" else theirs.get(column))
    }
    if not ours or not peers:
        return None
    peer = (min if column in LATENCIES else max)(peers, key=peers.get)
    value = ours / peers[peer]
    # A single push is bound by the round trip and the sync, so keeping up is the aim.
    margin = 0.2 if peer == "bare" else 0.1
    if column in LATENCIES:
        return Ratio(peer, value, 1 + margin, value <= 1 + margin)
    target = THROUGHPUT[backend][column] if is_throughput else 1 - margin
    return Ratio(peer, value, target, value >= target)
