"""Time aqueue beside its peers, or with --features on its own.

Servers and SQLite files go under TMPDIR, which should be a real disk: syncing to memory is free.
The exit status is 1 if a run failed or lost a job. A missed target only shows in the table.
"""

import argparse
import json
import sys
from pathlib import Path

from tests.benchmarks import chart, comparison, report
from tests.benchmarks.entrants import LINEUP
from tests.benchmarks.features import runner
from tests.servers import ALL, NotInstalledError


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    add = parser.add_argument
    entrants = sorted({name for names in LINEUP.values() for name in names})
    add("--backend", nargs="+", choices=ALL, default=ALL, help="default: all")
    add("--workload", nargs="+", choices=comparison.WORKLOADS, default=comparison.WORKLOADS)
    add("--only", nargs="+", choices=entrants, default=entrants, help="entrants (default: all)")
    add("--runs", type=positive(int), help="rounds to take the median of (3; 1 for features)")
    add("--scale", type=positive(float), default=1.0, help="multiplies job counts and durations")
    add(
        "--concurrency",
        nargs="+",
        type=positive(int),
        default=[1000],
        help="what aqueue drains at besides 100, for its best figure (default: 1000)",
    )
    add(
        "--features",
        nargs="*",
        choices=runner.FEATURES,
        metavar="NAME",
        help=f"time these, or all: {', '.join(runner.FEATURES)}",
    )
    add("--output", type=Path, default=Path(__file__).with_name("results"), help="a directory")
    add("--chart-from", type=Path, metavar="JSON", help="only redraw a saved run's chart")
    return parser.parse_args()


def positive(convert):
    def number(text):
        if (value := convert(text)) <= 0:
            raise argparse.ArgumentTypeError(f"{text} isn't above zero")
        return value

    return number


def save(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    print(f"Wrote {path}")


def main():
    options = parse_arguments()
    if options.chart_from:
        drawing = chart.draw(json.loads(options.chart_from.read_text()))
        if not drawing:
            return f"{options.chart_from} has no drain figures"
        save(options.output / "drain.svg", drawing)
        return 0

    if options.features is None:
        name, results = "comparison", comparison.run(options)
        table = report.comparison(results)
    else:
        name, results = "features", runner.run(options)
        table = report.features(results)
    print(f"\n{table}")
    save(options.output / f"{name}.json", json.dumps(results, indent=1) + "\n")
    save(options.output / f"{name}.md", table)
    if drawing := chart.draw(results):
        save(options.output / "drain.svg", drawing)
    return 1 if results["failures"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except NotInstalledError as error:
        sys.exit(f"Install {error}, or leave its backend out.")
