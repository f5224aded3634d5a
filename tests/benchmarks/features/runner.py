"""Runs each chosen feature on each backend that has it."""

import sys

from tests.benchmarks import stage
from tests.benchmarks.features.child import FEATURES
from tests.benchmarks.report import number
from tests.proxy import Proxy


def run(options):
    results = stage.new_results(options, runs=options.runs or 1) | {"features": {}}
    chosen = set(options.features or FEATURES)
    chosen |= {FEATURES[name].versus for name in chosen}
    for kind in options.backend:
        names = [name for name in FEATURES if name in chosen and kind in FEATURES[name].backends]
        if not names:
            continue
        with stage.Backend(kind) as backend:
            results["servers"][kind] = backend.version()
            measured = results["features"][kind] = {}
            for name in _schedule(names) * results["runs"]:
                with stage.noting_failure(results, f"{kind} {name}"):
                    for figure in _measure(name, backend, options.scale):
                        _note(kind, name, figure, measured.setdefault(name, {}))
    return results


def _schedule(names):
    """Time a baseline twice before the rest and once after, since every ratio rests on it."""
    baselines = [name for name in names if any(FEATURES[each].versus == name for each in names)]
    return [*baselines, *baselines, *(name for name in names if name not in baselines), *baselines]


def _measure(name, backend, scale):
    feature = FEATURES[name]
    with backend.emptied() as place, Proxy() as proxy:
        if feature.network_delay:
            place["url"] = proxy.through(place["url"])
            proxy.delay(feature.network_delay)
        arguments = {"name": name, "backend": backend.name, "scale": scale, **place}
        if feature.needs_peers:
            arguments["peers_python"] = str(stage.peers_python())
        with stage.Child(sys.executable, "tests.benchmarks.features.child", arguments) as child:
            return child.figures(timeout=max(60, 900 * scale))


def _note(kind, name, figure, figures):
    label, value = figure.pop("label"), figure.pop("value")
    versus = FEATURES[name].versus if figure["unit"] == "jobs/s" else None
    figures.setdefault(label, figure | {"versus": versus, "values": []})["values"].append(value)
    print(f"{kind:9} {name:17} {label:42}{number(value):>10} {figure['unit']}", flush=True)
