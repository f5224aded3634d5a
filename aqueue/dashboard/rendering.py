"""Templates and assets, and how values are written on a page."""

import hashlib
import json
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from aqueue.model.text import printable

_KINDS = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


class Asset(NamedTuple):
    body: bytes
    kind: str
    digest: str


def _load_assets() -> dict[str, Asset]:
    assets = {}
    for file in (files("aqueue.dashboard") / "static").iterdir():
        if kind := _KINDS.get(file.name.rpartition(".")[2]):
            body = file.read_bytes()
            assets[file.name] = Asset(body, kind, hashlib.sha256(body).hexdigest()[:12])
    return assets


def number(value: float | None) -> str:
    return "—" if value is None else f"{value:,.0f}" if value % 1 == 0 else f"{value:,.2f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def status_name(status: str) -> str:
    return "Running" if status == "in_progress" else status.capitalize()


def duration(seconds: float) -> str:
    for unit, size in _UNITS:
        if seconds >= 2 * size:
            return f"{seconds // size:,.0f} {unit}"
    return f"{seconds:.0f} s"


def moment(when: datetime) -> str:
    return f"{when.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def relative(when: datetime) -> str:
    seconds = (datetime.now(UTC) - when).total_seconds()
    if abs(seconds) < 1:
        return "now"
    return f"{duration(seconds)} ago" if seconds > 0 else f"in {duration(-seconds)}"


def as_json(value: Any, limit: int, indent: int | None = None) -> str:
    """The first `limit` characters, without encoding the megabytes that may follow."""
    text = ""
    for piece in json.JSONEncoder(ensure_ascii=False, indent=indent, default=str).iterencode(value):
        text += piece[: limit + 1]
        if len(text) > limit:
            return f"{text[:limit]}…"
    return text


def _as_text(value: Any) -> Any:
    """Before escaping: marks that reorder text, and other invisibles, are spelled out."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(map(printable, value.split("\n")))
    return value


ASSETS = _load_assets()

templates = Environment(
    loader=PackageLoader("aqueue.dashboard"),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals["assets"] = ASSETS
templates.filters |= {
    each.__name__: each
    for each in (number, counted, status_name, duration, moment, relative, as_json)
}
