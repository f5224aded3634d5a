"""What a mysql:// URL says about the server, the login and TLS."""

import ssl
from dataclasses import replace
from typing import Any

from aqueue.model.errors import ConfigurationError
from aqueue.support.urls import Url

_TLS_FILES = ("ssl_ca", "ssl_capath", "ssl_cert", "ssl_key")
_TLS_SWITCHES = ("ssl", "ssl_disabled", "ssl_verify_cert", "ssl_verify_identity")
_OPTIONS = ("pool_size", "unix_socket", "ssl_mode", "ssl_check_hostname")
# These tune an application's own connections, and say nothing about how to reach the server.
_IGNORED = {
    *("charset", "collation", "use_unicode", "binary_prefix", "autocommit", "sql_mode"),
    *("init_command", "local_infile", "client_flag", "compress", "program_name"),
    *("connect_timeout", "read_timeout", "write_timeout", "max_allowed_packet"),
}
_MODES = ("disabled", "preferred", "required", "verify_ca", "verify_identity")
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def connect_options(url: Url) -> tuple[dict[str, Any], bool]:
    """The driver's arguments, and whether a server without TLS must be refused."""
    options = {
        name.replace("-", "_").replace("sslmode", "ssl_mode"): value
        for name, value in url.options.items()
        if name not in _IGNORED
    }
    url = replace(url, options=options)
    url.allow_options((*_OPTIONS, *_TLS_FILES, *_TLS_SWITCHES))
    if not url.path or len(url.hosts) > 1:
        raise ConfigurationError(f"{url} must name one server and a database: mysql://host/name")
    host, port = url.hosts[0] if url.hosts else ("localhost", None)
    mode = _tls_mode(url)
    arguments = {
        "host": host,
        "port": port or 3306,
        "unix_socket": options.get("unix_socket"),
        "user": url.username,
        # The driver encodes it as Latin-1, and the server knows it as UTF-8.
        "password": (url.password or "").encode().decode("latin1"),
        "db": url.path,
        "ssl": None if mode == "disabled" else _tls_context(url, mode),
    }
    return arguments, mode not in ("disabled", "preferred")


def _tls_mode(url: Url) -> str:
    def switch(name: str) -> bool | None:
        if name not in url.options:
            return None
        if (value := _SWITCH.get(url.options[name].lower())) is None:
            raise ConfigurationError(f"{url}: the option {name} must be true or false")
        return value

    if (mode := url.options.get("ssl_mode")) is not None:
        if (mode := mode.lower().replace("-", "_")) not in _MODES:
            raise ConfigurationError(f"{url}: ssl_mode must be one of {', '.join(_MODES)}")
        # As in MySQL's own client, naming an authority means that it is to be used.
        return "verify_ca" if mode == "required" and "ssl_ca" in url.options else mode
    certificate = switch("ssl_verify_cert")
    identity = (switch("ssl_verify_identity"), switch("ssl_check_hostname"))
    wanted = switch("ssl") or certificate or any(identity) or url.options.keys() & _TLS_FILES
    if not wanted or switch("ssl_disabled") or switch("ssl") is False:
        return "disabled"
    if certificate is False:
        return "required"
    return "verify_ca" if False in identity else "verify_identity"


def _tls_context(url: Url, mode: str) -> ssl.SSLContext:
    authority, authorities, certificate, key = map(url.options.get, _TLS_FILES)
    try:
        context = ssl.create_default_context(cafile=authority, capath=authorities)
        if certificate:
            context.load_cert_chain(certificate, key)
    except OSError as error:
        raise ConfigurationError(f"{url}: can't load its TLS files: {error}") from None
    # The certificates that MySQL makes for itself don't pass Python 3.13's strict checks.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = mode == "verify_identity"
    if mode in ("preferred", "required"):
        context.verify_mode = ssl.CERT_NONE
    return context
