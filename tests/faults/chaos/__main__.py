import argparse
import asyncio
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from tests.faults import chaos
from tests.faults.chaos.bugs import BUGS
from tests.faults.chaos.faults import FAULTS
from tests.faults.chaos.run import Plan, run
from tests.servers import ALL, SQL


def main():
    parser = argparse.ArgumentParser("python -m tests.faults.chaos", description=chaos.__doc__)
    parser.add_argument("--backend", choices=ALL, required=True)
    parser.add_argument("--jobs", type=int, default=10_000, help="acknowledged pushes")
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--store", choices=SQL, help="default: the backend's kind, or postgres")
    parser.add_argument("--only", choices=FAULTS, nargs="+", metavar="FAULT", help="%(choices)s")
    parser.add_argument("--bug", choices=BUGS, help="plant this bug, which should fail the run")
    parser.add_argument("--time-limit", type=float, default=Plan.time_limit, metavar="SECONDS")
    try:
        plan = Plan(**vars(parser.parse_args()))
    except ValueError as error:
        parser.error(str(error))
    folder = Path(tempfile.mkdtemp(prefix="aqueue-chaos-"))
    say = partial(print, file=sys.stderr, flush=True)
    say(f"The ledger and the logs are in {folder}, and are kept if the run fails.")
    report = asyncio.run(run(plan, folder, say))
    print(report)
    if report.problems:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
