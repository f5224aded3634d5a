"""A small pool of connections to the primary, for commands, scripts and wake-ups."""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import msgspec
from redis.exceptions import NoScriptError, OutOfMemoryError, RedisError

from aqueue.backends.redis.primary import Primary
from aqueue.backends.redis.scripts import SCRIPTS
from aqueue.backends.redis.settings import Address, Settings
from aqueue.backends.redis.wire import Command, Wire, translate
from aqueue.model.errors import AqueueError, TransientError, UnavailableError

_pack = msgspec.msgpack.Encoder().encode


class Link:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.prefix = settings.prefix
        self._primary = Primary(settings)
        self._places = asyncio.Semaphore(settings.pool_size)
        self._idle: list[Wire] = []
        #: A connection that was in use when the pool was emptied isn't put back.
        self._era = 0

    async def run(self, operation: str, *arguments: object, opaque: Sequence[bytes] = ()) -> Any:
        """Run an operation of the scripts, again for as long as it has catching up to do."""
        script = SCRIPTS[operation]
        command = ("EVALSHA", script.sha, b"1", self.prefix, operation, _pack(arguments), *opaque)
        while (reply := await self.call(command, script.source)) is None:
            pass
        return reply

    async def call(self, command: Command, source: bytes = b"") -> Any:
        async with self._places:
            wire = await self._take()
            era = self._era
            try:
                try:
                    reply = await wire.ask(command)
                except NoScriptError:  # It didn't run, so this is no repeat.
                    reply = await wire.ask(("EVAL", source, *command[2:]))
            except RedisError as error:
                problem = translate(error, self.settings, connected=True)
            except BaseException:  # At a deadline, the others may well be dead too.
                await self._abandon(wire)
                raise
            else:
                await self._put_back(wire, era)
                return reply
            if isinstance(problem, UnavailableError):
                await self._abandon(wire)
            else:
                await self._put_back(wire, era)
            raise problem

    async def listen(self, channels: Sequence[str], wake: Callable[[], None]) -> None:
        """Call `wake` once subscribed and at each message. Raises when the link is lost."""
        wire = await self._connect(await self._primary.address())
        try:
            await wire.send(("SSUBSCRIBE", *channels))
            await self._relay(wire, wake)
            problem: AqueueError = TransientError(f"{self.settings.url} stopped sending wake-ups")
        except OutOfMemoryError:  # Redis 8 refuses it. The worker polls, and so makes room.
            problem = TransientError(f"{self.settings.url} is too full to send wake-ups")
        except RedisError as error:
            problem = translate(error, self.settings, connected=True)
        finally:
            await wire.drop()
        self._primary.doubt()
        raise problem

    async def close(self) -> None:
        self._era += 1
        idle, self._idle = self._idle, []
        for wire in idle:
            await wire.drop()

    async def _relay(self, wire: Wire, wake: Callable[[], None]) -> None:
        """Returns if the server falls silent, or no longer has the channels."""
        # A server is pinged after half the timeout of silence, and has the other half to answer.
        timeout = self.settings.url.timeout
        heard, pinged = monotonic(), False
        while wire.address == await self._primary.address():
            message = await wire.read_response(timeout=min(timeout / 2, 1.0))
            if message is not None:
                heard, pinged = monotonic(), False
                if message[0] == b"sunsubscribe":
                    return
                if message[0] in (b"smessage", b"ssubscribe"):
                    wake()
            elif monotonic() - heard >= timeout / 2:
                if pinged:
                    return
                await wire.send(("PING",))
                heard, pinged = monotonic(), True

    async def _take(self) -> Wire:
        address = await self._primary.address()
        while self._idle:
            wire = self._idle.pop()
            if wire.address == address and await wire.is_usable():
                return wire
            await wire.drop()
        return await self._connect(address)

    async def _connect(self, address: Address) -> Wire:
        wire = Wire(self.settings, address)
        try:
            await wire.open()
        except RedisError as error:
            problem = translate(error, self.settings, connected=False)
        except BaseException:
            self._primary.doubt()
            raise
        else:
            return wire
        self._primary.doubt()
        if self.settings.url.variant and isinstance(problem, UnavailableError):
            raise TransientError(str(problem))  # A replica may be about to take over.
        raise problem

    async def _put_back(self, wire: Wire, era: int) -> None:
        if era == self._era and wire.is_connected:
            self._idle.append(wire)
        else:
            await wire.drop()

    async def _abandon(self, wire: Wire) -> None:
        self._primary.doubt()
        await wire.drop()
        await self.close()
