"""What a Redis URL says."""

import re
import ssl
from functools import cached_property

from aqueue.model.errors import ConfigurationError
from aqueue.support.urls import Url

Address = tuple[str, int]

_OPTIONS = ("prefix", "pool_size", "history_count", "history_bytes", "db")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
# The names that redis-py's URLs use.
_TLS_OPTIONS = (
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_password",
    "ssl_cert_reqs",
    "ssl_check_hostname",
)
_PREFIX = re.compile(r"[A-Za-z0-9_.:-]{1,100}")
_SWITCH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_VERIFY = {"required": True, "cert_required": True, "none": False, "cert_none": False}

DEFAULT_HISTORY_COUNT = 100_000
DEFAULT_HISTORY_BYTES = 64 * 1024 * 1024


class Settings:
    def __init__(self, url: Url) -> None:
        self.url = url
        self.uses_tls = url.scheme in ("rediss", "valkeys")
        self._check_form()
        prefix = url.options.get("prefix", "aqueue")
        if not _PREFIX.fullmatch(prefix):
            raise self._refuse("prefix is 1 to 100 letters, digits or any of _ . : -")
        #: What every key starts with. The braces make it a cluster's hash tag.
        self.prefix = f"{{{prefix}}}:"
        self.pool_size = url.count("pool_size", 10)
        self.history_count = url.count("history_count", DEFAULT_HISTORY_COUNT)
        self._history_bytes = url.count("history_bytes", DEFAULT_HISTORY_BYTES)
        self._verifies = self._choice("ssl_cert_reqs", _VERIFY)
        self._checks_hostname = self._choice("ssl_check_hostname", _SWITCH)

        port = 26379 if url.variant == "sentinel" else 6379
        self.seeds = [(host, at or port) for host, at in url.hosts or [("localhost", None)]]
        path = url.path.strip("/")
        self.service = ""
        if url.variant == "sentinel":
            self.service, _, path = path.partition("/")
            if not self.service:
                raise self._refuse("name the service, as in redis+sentinel://host:26379/mymaster")
        database = url.options.get("db", path or "0")
        if not re.fullmatch("[0-9]{1,9}", database):
            raise self._refuse("the database must be a number, as in redis://host:6379/0")
        self.database = int(database)
        if self.database and url.variant == "cluster":
            raise self._refuse("a cluster has only database 0; keep apps apart with ?prefix=")

    def history_bytes(self, maxmemory: int) -> int:
        """By default, finished jobs never take so much of a small server that it refuses pushes."""
        if "history_bytes" in self.url.options or not maxmemory:
            return self._history_bytes
        return min(self._history_bytes, maxmemory // 4)

    @cached_property
    def tls(self) -> ssl.SSLContext | None:
        if not self.uses_tls:
            return None
        options = self.url.options
        try:
            context = ssl.create_default_context(cafile=options.get("ssl_ca_certs"))
            if "ssl_certfile" in options:
                context.load_cert_chain(
                    options["ssl_certfile"],
                    options.get("ssl_keyfile"),
                    options.get("ssl_password", ""),  # With None, OpenSSL asks at the terminal.
                )
        except OSError as error:
            raise self._refuse(f"a TLS certificate or key file can't be used: {error}") from None
        context.check_hostname = self._verifies and self._checks_hostname
        if not self._verifies:
            context.verify_mode = ssl.CERT_NONE
        return context

    def _check_form(self) -> None:
        url = self.url
        if url.variant not in ("", "cluster", "sentinel"):
            raise self._refuse(f"after {url.scheme}+ comes cluster or sentinel")
        if len(url.hosts) > 1 and not url.variant:
            raise self._refuse("several hosts need redis+cluster:// or redis+sentinel://")
        if not self.uses_tls and not url.options.keys().isdisjoint(_TLS_OPTIONS):
            raise self._refuse(f"TLS options need {url.scheme}s://")
        if "ssl_keyfile" in url.options and "ssl_certfile" not in url.options:
            raise self._refuse("ssl_keyfile needs ssl_certfile")
        sentinel = _SENTINEL_OPTIONS if url.variant == "sentinel" else ()
        url.allow_options((*_OPTIONS, *_TLS_OPTIONS, *sentinel))

    def _choice(self, option: str, meanings: dict[str, bool]) -> bool:
        typed = self.url.options.get(option)
        if typed is not None and typed.lower() not in meanings:
            raise self._refuse(f"the option {option} is one of {', '.join(meanings)}")
        return typed is None or meanings[typed.lower()]

    def _refuse(self, reason: str) -> ConfigurationError:
        return ConfigurationError(f"{self.url}: {reason}")
