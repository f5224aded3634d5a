from collections.abc import Callable
from dataclasses import dataclass

SQL = ("sqlite", "postgres", "mysql")
STATEFUL = (*SQL, "redis")
TIMED = (*STATEFUL, "rabbitmq")  # moto's speed says nothing about SQS.

FEATURES = {}


@dataclass(frozen=True)
class Feature:
    measure: Callable
    backends: tuple[str, ...]
    versus: str | None
    network_delay: float
    needs_peers: bool


@dataclass(frozen=True)
class Figure:
    """In a feature with `versus`, a rate's bounds apply to its ratio to that feature's rate."""

    label: str
    value: float
    unit: str = "jobs/s"
    at_least: float | None = None
    at_most: float | None = None


def feature(backends=TIMED, *, versus=None, network_delay=0, needs_peers=False):
    def register(measure):
        FEATURES[measure.__name__] = Feature(measure, backends, versus, network_delay, needs_peers)
        return measure

    return register
