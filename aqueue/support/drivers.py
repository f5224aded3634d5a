"""Loads code that needs an optional driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from aqueue.model.errors import ConfigurationError
from aqueue.support.urls import Url

_PACKAGES = {
    "postgres": "asyncpg",
    "mysql": "aiomysql",
    "redis": "redis",
    "rabbitmq": "aio-pika",
    "sqs": "aiobotocore",
}


def load(path: str, url: Url) -> Any:
    module, _, name = path.partition(":")
    try:
        return getattr(import_module(module), name)
    except ImportError as error:
        if url.kind not in _PACKAGES or (error.name or "").startswith("aqueue"):
            raise
        raise ConfigurationError(
            f"{url.scheme}:// needs the package {_PACKAGES[url.kind]} ({error}); "
            f'install aqueue with its extra: pip install ".[{url.kind}]"'
        ) from None


@contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    """Around the imports of a feature whose packages are optional."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").startswith("aqueue"):
            raise
        raise ConfigurationError(
            f"{feature} needs the package {error.name}; "
            f'install aqueue with its extra: pip install ".[{extra}]"'
        ) from None
