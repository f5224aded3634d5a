"""Single connections, and their errors in aqueue's terms.

redis-py's clients are left out: they resend commands, which a claim can't bear, and they cost
more per call than the server does.
"""

import ssl
from collections.abc import Mapping
from typing import Any

from hiredis import pack_command
from redis import exceptions
from redis.asyncio.connection import Connection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from aqueue.backends.redis.settings import Address, Settings
from aqueue.model.errors import (
    AqueueError,
    BackendError,
    ConfigurationError,
    TransientError,
    UnavailableError,
)
from aqueue.model.text import printable

Command = tuple[Any, ...]

_PASSING = ("READONLY", "MOVED", "ASK", "TRYAGAIN", "CLUSTERDOWN", "MASTERDOWN", "LOADING", "BUSY")


class Wire(Connection):
    def __init__(self, settings: Settings, address: Address, *, to_sentinel: bool = False) -> None:
        url = settings.url
        super().__init__(
            host=address[0],
            port=address[1],
            db=0 if to_sentinel else settings.database,
            username=url.options.get("sentinel_username") if to_sentinel else url.username,
            password=url.options.get("sentinel_password") if to_sentinel else url.password,
            protocol=2,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=None,  # The caller sets each deadline.
            socket_connect_timeout=None,
            driver_info=None,
        )
        self.address = address
        self._tls = settings.tls

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "ssl": self._tls}

    async def open(self) -> None:
        await self.connect()  # type: ignore[no-untyped-call]

    async def send(self, command: Command) -> None:
        await self.send_packed_command(pack_command(command), check_health=False)

    async def ask(self, command: Command) -> Any:
        await self.send(command)
        return await self.read_response()

    async def is_usable(self) -> bool:
        """False if the server closed it while it was idle."""
        try:
            return not await self.can_read()
        except exceptions.RedisError:
            return False

    async def drop(self) -> None:
        if self._writer is not None:
            self._writer.transport.abort()  # A polite close would wait for a server that is away.
        await self.disconnect(nowait=True)


def translate(error: exceptions.RedisError, settings: Settings, *, connected: bool) -> AqueueError:
    """The caller raises the result outside its `except`, so that `error` isn't its context."""
    url = settings.url
    code = getattr(error, "status_code", None)
    # The reply to an unknown command repeats its arguments.
    text = printable(str(error).partition(", with args")[0][:300])
    if isinstance(error, exceptions.AuthenticationError):
        return ConfigurationError(f"{url} refused the user name or password: {text}")
    if code == "NOPERM" or "ACL failure" in text or "can't run this command" in text:
        return ConfigurationError(f"{url}: the user lacks a privilege: {text}")
    if isinstance(error.__cause__, ssl.SSLCertVerificationError):
        return ConfigurationError(f"{url}: its certificate is not trusted: {error.__cause__}")
    if code == "OOM":
        return BackendError(f"{url} is full (maxmemory), and takes no jobs until some have run")
    if code in ("MOVED", "ASK") and url.variant != "cluster":
        return ConfigurationError(f"{url} is part of a cluster; use {url.scheme}+cluster://")
    if code in _PASSING:
        return TransientError(f"{url} can't serve just now: {code} {text}")
    if isinstance(error, exceptions.ResponseError):
        return (BackendError if connected else ConfigurationError)(f"{url} refused: {text}")
    if isinstance(error, exceptions.InvalidResponse):
        return ConfigurationError(f"{url} does not answer as a Redis server does")
    if connected:
        return TransientError(f"the link to {url} was lost: {text}")
    return UnavailableError(f"{url} can't be reached: {text}")
