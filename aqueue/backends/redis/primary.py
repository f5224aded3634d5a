"""Finds the server that holds the keys. In a cluster too there is just one: they share a slot."""

import asyncio
import time

from redis.crc import key_slot
from redis.exceptions import RedisError

from aqueue.backends.redis.settings import Address, Settings
from aqueue.backends.redis.wire import Wire, translate
from aqueue.model.errors import AqueueError, ConfigurationError, TransientError, UnavailableError

#: A primary that Sentinel replaced goes on taking writes for a while, and they are all lost.
_SENTINEL_RECHECK = 1.0


class Primary:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._variant = settings.url.variant
        self._guides = list(settings.seeds)
        self._asking = asyncio.Lock()
        self._good_until = 0.0
        self._address: Address | None = None

    def doubt(self) -> None:
        """Ask again before the next call."""
        self._good_until = 0.0

    async def address(self) -> Address:
        if not self._variant:
            return self._guides[0]
        if self._address is not None and self._asking.locked() and self._good_until:
            return self._address  # A routine check holds up only the call that makes it.
        async with self._asking:
            if self._address is None or time.monotonic() >= self._good_until:
                try:
                    self._address = await self._find()
                except UnavailableError:
                    if self._address is None:  # Else it may be only the guides that are away.
                        raise
                recheck = _SENTINEL_RECHECK if self._variant == "sentinel" else float("inf")
                self._good_until = time.monotonic() + recheck
            return self._address

    async def _find(self) -> Address:
        url = self._settings.url
        problems: list[AqueueError] = []
        for guide in list(self._guides):
            wire = Wire(self._settings, guide, to_sentinel=self._variant == "sentinel")
            try:
                async with asyncio.timeout(url.timeout / 5):
                    await wire.open()
                    ask = self._ask_sentinel if self._variant == "sentinel" else self._ask_node
                    return await ask(wire)
            except RedisError as error:
                problems.append(translate(error, self._settings, connected=False))
            except TimeoutError:
                problems.append(UnavailableError(f"{url} did not answer"))
            except AqueueError as error:
                problems.append(error)
            finally:
                await wire.drop()
            self._guides.remove(guide)
            self._guides.append(guide)
        raise next((one for one in problems if isinstance(one, ConfigurationError)), problems[-1])

    async def _ask_sentinel(self, wire: Wire) -> Address:
        found = await wire.ask(("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._settings.service))
        if found is None:
            raise ConfigurationError(f"{self._settings.url}: the sentinels know no such service")
        return found[0].decode(), int(found[1])

    async def _ask_node(self, wire: Wire) -> Address:
        slot = key_slot(self._settings.prefix.encode())
        for first, last, *nodes in await wire.ask(("CLUSTER", "SLOTS")):
            if first <= slot <= last:
                addresses = [(host.decode() if host else wire.host, at) for host, at, *_ in nodes]
                # Its replicas will know who took over, even if the URL names only this primary.
                self._guides += [one for one in addresses if one not in self._guides]
                return addresses[0]
        raise TransientError(f"{self._settings.url}: no node serves slot {slot}")
