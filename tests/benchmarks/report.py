"""Results as Markdown."""

from statistics import median

from tests.benchmarks import targets
from tests.benchmarks.entrants import ENTRIES


def number(value):
    """Three significant digits, which is already more than repeats agree on."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def comparison(results):
    figure_rows, target_rows = [], []
    for backend, entrants in results["comparison"].items():
        server = results["servers"][backend]
        figures = {name: targets.medians(samples) for name, samples in entrants.items()}
        if backend == "sqs":
            target_rows += _request_rows(server, figures["aqueue"])
            continue
        for name, own in figures.items():
            cells = [_figure(own, column) for column in targets.COLUMNS]
            figure_rows.append([server, ENTRIES[name].label, *cells])
        for column, title in targets.COLUMNS.items():
            if ratio := targets.ratio(backend, column, figures):
                bound = "at most" if column in targets.LATENCIES else "at least"
                reached = f"{ratio.value:.2f}x {ENTRIES[ratio.peer].label}"
                target = f"{bound} {ratio.target:g}x"
                target_rows.append([server, title, reached, target, _verdict(ratio.met)])
    return _page(
        results,
        "Jobs a second, and milliseconds from push to handler. In brackets, the concurrency.",
        _table(["Backend", "Entrant", *targets.COLUMNS.values()], figure_rows),
        _table(["Backend", "Workload", "aqueue", "Target", ""], target_rows),
    )


def features(results):
    rows = []
    for backend, measured in results["features"].items():
        for feature, figures in measured.items():
            for label, figure in figures.items():
                value = median(figure["values"])
                shown = f"{number(value)} {figure['unit']}"
                judged = _judge(value, figure, measured)
                rows.append([results["servers"][backend], feature, label, shown, *judged])
    return _page(results, _table(["Backend", "Feature", "", "Figure", "Ratio", "Target", ""], rows))


def _judge(value, figure, measured):
    """The ratio, target and verdict cells. With `versus`, the target applies to the ratio."""
    compared, unit = "", f" {figure['unit']}"
    if figure["versus"]:
        if not measured.get(figure["versus"]):
            return ["", "", ""]
        baseline = next(iter(measured[figure["versus"]].values()))
        value, unit = value / median(baseline["values"]), "x"
        compared = f"{value:.2f}x {figure['versus']}"
    if (least := figure["at_least"]) is not None:
        return [compared, f"at least {number(least)}{unit}", _verdict(value >= least)]
    if (most := figure["at_most"]) is not None:
        return [compared, f"at most {number(most)}{unit}", _verdict(value <= most)]
    return [compared, "", ""]


def _request_rows(server, figures):
    most = targets.SQS_REQUESTS_PER_JOB
    for name, value in figures.items():
        title = f"Requests a job, {name.removeprefix('requests, ')} push and drain"
        yield [server, title, f"{value:.3f}", f"at most {most}", _verdict(value <= most)]


def _figure(figures, column):
    if column not in figures:
        return ""
    return number(figures[column]) + (f" ({figures['best at']})" if column == "best" else "")


def _verdict(met):
    return "met" if met else "**missed**"


def _table(headings, rows):
    if not rows:
        return ""
    widths = [max(3, *map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [headings, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _page(results, *parts):
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    scale = "" if results["scale"] == 1 else f", at {results['scale']:g} times the usual sizes"
    facts = [
        f"- Command: `{results['command']}`",
        f"- Median of {results['runs']} run(s){scale}, {results['date']}, at {results['commit']}",
        f"- Hardware: {results['hardware']}",
        f"- Versions: {versions}",
        *(f"- **Failed:** {' '.join(failure.split())}" for failure in results["failures"]),
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(facts)])) + "\n"
