"""Who is timed on each backend. Each entrant's module imports its library, so load it lazily."""

import importlib
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    label: str
    package: str
    location: str
    concurrencies: tuple[int, ...] = (100,)
    jobs: int = 20_000
    equally_durable: bool = True


# Slow peers drain 5,000 jobs. Threaded ones are far quicker with a few threads than with 100.
ENTRIES = {
    "aqueue": Entry("aqueue", "aqueue-jobs", "aqueue:Aqueue"),
    "pgqueuer": Entry("PgQueuer", "pgqueuer", "pgqueuer:PgQueuer", (100, 2000)),
    "taskiq": Entry("Taskiq", "taskiq", "taskiq:for_url", (100, 1000)),
    "saq": Entry("SAQ", "saq", "saq:Saq", jobs=5000),
    "huey": Entry("huey", "huey", "huey:Huey", (1, 4), jobs=5000),
    "dramatiq": Entry(
        "Dramatiq", "dramatiq", "dramatiq:Dramatiq", (8,), jobs=5000, equally_durable=False
    ),
    "bare": Entry("bare loop", "aiomysql", "bare_mysql:BareMySQL", (100, 1000)),
}

LINEUP = {
    "sqlite": ("aqueue", "huey"),
    "postgres": ("aqueue", "pgqueuer"),
    "mysql": ("aqueue", "bare"),
    "redis": ("aqueue", "taskiq", "saq"),
    "rabbitmq": ("aqueue", "taskiq", "dramatiq"),
    "sqs": ("aqueue",),
}


def load(name):
    module, _, attribute = ENTRIES[name].location.partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
