"""The process in which one feature is timed."""

import json
import logging
import sys
from dataclasses import asdict

import uvloop

from tests.benchmarks.features import (  # noqa: F401 (registers)
    applications,
    draining,
    monitoring,
    operations,
)
from tests.benchmarks.features.bench import Bench
from tests.benchmarks.features.registry import FEATURES


async def main(name, **settings):
    async with Bench(**settings) as bench:
        print(json.dumps([asdict(figure) async for figure in FEATURES[name].measure(bench)]))


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    uvloop.run(main(**json.loads(sys.argv[1])))
