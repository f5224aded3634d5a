"""The drain figures as an SVG bar chart."""

from html import escape

from tests.benchmarks import targets
from tests.benchmarks.entrants import ENTRIES
from tests.benchmarks.report import number

WIDTH, MARGIN, BARS_START, LONGEST_BAR, ROW, GAP = 760, 24, 250, 370, 24, 18
INK, FAINT, OURS, THEIRS = "#1f2328", "#59636e", "#0969da", "#afb8c1"


def draw(results):
    """Return the SVG, or None if the results have no drain figures."""
    groups = {}
    for backend, entrants in results.get("comparison", {}).items():
        figures = {name: targets.medians(samples) for name, samples in entrants.items()}
        if drained := {name: own for name, own in figures.items() if "best" in own}:
            groups[backend] = drained
    if not groups:
        return None
    fastest = max(targets.at_100(own) for group in groups.values() for own in group.values())

    title = "Jobs drained a second by one worker process"
    shapes = [
        _text(MARGIN, 36, title, size=17, bold=True),
        _text(MARGIN, 56, "No-op jobs at concurrency 100; threaded peers at their best", FAINT),
    ]
    y = 80
    for backend, figures in groups.items():
        shapes.append(_text(MARGIN, y + 14, results["servers"][backend], bold=True))
        ratio = targets.ratio(backend, "drain", figures)
        for name, own in figures.items():
            shapes += _bar(y, name, targets.at_100(own), fastest, ratio)
            y += ROW
        y += GAP
    footer = f"Median of {results['runs']} run(s) on {results['hardware']}"
    shapes.append(_text(MARGIN, y + 6, footer, FAINT, size=11))
    height = y + 24
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"'
            f' width="{WIDTH}" height="{height}" role="img"'
            ' font-family="system-ui, Helvetica, Arial, sans-serif">',
            f"<title>{title}</title>",
            '<rect width="100%" height="100%" rx="8" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def _bar(y, name, rate, fastest, ratio):
    is_ours = name == "aqueue"
    length = max(2, LONGEST_BAR * rate / fastest)
    caption = number(rate)
    if is_ours and ratio:
        caption += f" ({ratio.value:.1f}x)"
    ink = INK if is_ours else FAINT
    return [
        _text(BARS_START - 10, y + 14, ENTRIES[name].label, ink, anchor="end"),
        f'<rect x="{BARS_START}" y="{y}" width="{length:.1f}" height="{ROW - 5}" rx="2"'
        f' fill="{OURS if is_ours else THEIRS}"/>',
        _text(round(BARS_START + length + 8), y + 14, caption, ink, bold=is_ours),
    ]


def _text(x, y, text, fill=INK, size=13, bold=False, anchor="start"):
    return (
        f'<text x="{x}" y="{y}" fill="{fill}" font-size="{size}" text-anchor="{anchor}"'
        f' font-weight="{600 if bold else 400}">{escape(text)}</text>'
    )
