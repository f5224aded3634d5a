"""Connection URLs. Nothing here ever shows a password, in an error or a `repr`."""

import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

from aqueue.model.errors import ConfigurationError
from aqueue.model.text import printable

_KINDS = {
    "sqlite": "sqlite",
    "postgresql": "postgres",
    "postgres": "postgres",
    "mysql": "mysql",
    "mariadb": "mysql",
    "redis": "redis",
    "rediss": "redis",
    "valkey": "redis",
    "valkeys": "redis",
    "amqp": "rabbitmq",
    "amqps": "rabbitmq",
    "sqs": "sqs",
    "inline": "inline",
}
SQL_KINDS = ("sqlite", "postgres", "mysql")

#: The options that every backend takes.
COMMON_OPTIONS = frozenset({"poll_interval", "timeout"})
_LONGEST_URL = 8192
_AUTHORITY = re.compile(r"//([^/?#]*@)?([^/?#]*)(.*)")


@dataclass(frozen=True, repr=False)
class Url:
    #: sqlite, postgres, mysql, redis, rabbitmq, sqs or inline.
    kind: str
    scheme: str
    #: What followed a "+" in the scheme: a SQLAlchemy driver, `cluster` or `sentinel`.
    variant: str
    username: str | None
    password: str | None
    hosts: tuple[tuple[str, int | None], ...]
    #: Without its first slash. For SQLite it is absolute, so that a later `chdir` changes nothing.
    path: str
    options: dict[str, str]

    def __repr__(self) -> str:
        hosts = ",".join(f"{host}:{port}" if port else host for host, port in self.hosts)
        return printable(f"{self.scheme}://{hosts}/{self.path}")

    @property
    def timeout(self) -> float:
        """The deadline of each call."""
        return self.number("timeout", 10.0)

    def number(self, option: str, default: float) -> float:
        try:
            value = float(self.options.get(option, default))
        except ValueError:
            value = math.nan
        if not 0 < value < 2**53:
            raise ConfigurationError(f"{self}: the option {option} must be a positive number")
        return value

    def count(self, option: str, default: int) -> int:
        value = self.number(option, default)
        if value != int(value):
            raise ConfigurationError(f"{self}: the option {option} must be a whole number")
        return int(value)

    def allow_options(self, own: Collection[str]) -> None:
        known = COMMON_OPTIONS.union(own)
        for option in self.options.keys() - known:
            raise ConfigurationError(
                f"{self}: unknown option {option!r:.60}; it takes {', '.join(sorted(known))}"
            )


def parse_url(text: str, setting: str = "the URL") -> Url:
    if not isinstance(text, str):
        raise TypeError(f"{setting} must be a string, not {type(text).__name__}")
    text = text.strip().strip("\"'")  # Some .env readers leave the quotes on.
    if len(text) > _LONGEST_URL or not text.isprintable():
        raise ConfigurationError(f"{setting} is too long, or holds a control character")
    full_scheme, separator, _ = text.partition("://")
    scheme, _, variant = full_scheme.lower().partition("+")
    if not separator or scheme not in _KINDS:
        found = f"{scheme[:20]}://" if separator and scheme.isalnum() else "no scheme"
        raise ConfigurationError(
            f"{setting} has {found}; use one of "
            f"{', '.join(f'{known}://' for known in _KINDS)}, as in sqlite:///jobs.db"
        )
    try:
        return _split(_KINDS[scheme], scheme, variant, text[len(full_scheme) + 1 :])
    except ValueError:
        pass  # Its text may quote a password, so it mustn't become this error's context.
    raise ConfigurationError(
        f"{setting} is not a valid {scheme}:// URL: check its host and port, and percent-encode "
        "any of @ / ? # [ ] in a password or an option"
    )


def _split(kind: str, scheme: str, variant: str, rest: str) -> Url:
    # urlsplit knows of one host only, so it gets the list's hosts one at a time.
    login, hosts, tail = _AUTHORITY.fullmatch(rest).groups("")  # type: ignore[union-attr]
    parts = urlsplit(f"//{login}{tail}", allow_fragments=kind != "sqlite")
    if kind != "sqlite" and (parts.fragment or "@" in parts.path + parts.query):
        raise ValueError  # Part of a password would be taken for a host, and shown.
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    path = unquote(parts.path.removeprefix("/"))
    if kind == "sqlite" and path not in ("", ":memory:"):
        path = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
    return Url(
        kind=kind,
        scheme=scheme,
        variant=variant,
        username=unquote(parts.username) if parts.username else None,
        password=unquote(parts.password) if parts.password else None,
        hosts=tuple(
            (unquote(at.hostname or "localhost"), at.port) for at in addresses if at.netloc
        ),
        path=path,
        options=dict(parse_qsl(parts.query)),
    )
