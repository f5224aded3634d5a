"""Which servers to use. An argument beats the environment, which is read at first use."""

import os
import re
from collections.abc import Mapping
from urllib.parse import quote

from aqueue.model.errors import ConfigurationError
from aqueue.model.names import check_connection
from aqueue.support.urls import SQL_KINDS, Url, parse_url

_NAMED_URL = re.compile(r"AQUEUE_([A-Z][A-Z0-9]*)_URL")
#: Under `capture`, the file of the bound connection. No connection can have this name.
BOUND_FILE = "_bound"


class Settings:
    #: The folder whose SQLite files `aqueue.testing.capture` puts in place of every server.
    captured_in: str | None = None

    def __init__(
        self, url: str | None, connections: Mapping[str, str] | None, failed_store: str | None
    ) -> None:
        if not isinstance(connections, Mapping | None):
            raise TypeError('connections maps names to URLs, as in {"ledger": "postgresql://..."}')
        if not isinstance(failed_store, str | None):
            raise TypeError("failed_store takes a SQL URL or a connection's name")
        self._given: dict[str | None, str | None] = {None: url}
        self._given.update((check_connection(name), at) for name, at in (connections or {}).items())
        self._failed_store = failed_store
        self._urls: dict[str | None, Url] = {}
        self._failed_url: Url | None = None

    def names(self) -> list[str]:
        """The named connections."""
        found = (_NAMED_URL.fullmatch(name) for name, url in os.environ.items() if url.strip())
        return sorted({*filter(None, self._given), *(match[1].lower() for match in found if match)})

    def url(self, name: str | None) -> Url:
        if self.captured_in is not None:
            return parse_url(f"sqlite:///{quote(self.captured_in)}/{name or BOUND_FILE}.db")
        if name not in self._urls:
            variable = "AQUEUE_URL" if name is None else f"AQUEUE_{name.upper()}_URL"
            if given := self._given.get(name):
                self._urls[name] = parse_url(given, f"the URL of {name}" if name else "the URL")
            elif text := os.environ.get(variable, "").strip():
                self._urls[name] = parse_url(text, variable)
            elif name is None:
                raise ConfigurationError(
                    "no queue URL is set: pass one to JobQueue() or set AQUEUE_URL; "
                    "to try aqueue, use sqlite:///jobs.db"
                )
            else:
                raise ConfigurationError(
                    f"there is no connection named {name}: add it to connections= or set {variable}"
                )
        return self._urls[name]

    def queue_connections(self) -> list[str | None]:
        """The connections that are set and hold jobs. One that the failed store names doesn't."""
        bound = self._given[None] or os.environ.get("AQUEUE_URL", "").strip() or self.captured_in
        names: list[str | None] = [None] if bound else []
        names += [name for name in self.names() if name != self._failed_setting()]
        return [name for name in names if self.url(name).kind != "inline"]

    def has_failed_store(self) -> bool:
        return bool(self._failed_setting()) or (
            None in self.queue_connections() and self.url(None).kind in SQL_KINDS
        )

    def _failed_setting(self) -> str:
        given = self._failed_store
        return (os.environ.get("AQUEUE_FAILED_STORE", "") if given is None else given).strip()

    def failed_url(self) -> Url:
        if self.captured_in is not None:
            return self.url(None)
        if self._failed_url is None:
            text = self._failed_setting()
            if re.fullmatch(r"[\w-]*", text):
                url = self.url(check_connection(text) if text else None)
            else:
                url = parse_url(text, "the failed store's URL")
            if url.kind not in SQL_KINDS:
                raise ConfigurationError(
                    f"failed jobs can't be recorded in {url}: set AQUEUE_FAILED_STORE (or pass "
                    "failed_store=) to a PostgreSQL, MySQL or SQLite URL, or to such a "
                    "connection's name"
                )
            self._failed_url = url
        return self._failed_url
