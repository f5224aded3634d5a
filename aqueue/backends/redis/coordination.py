"""What workers agree on through the server: gates and marks."""

import asyncio
from collections.abc import Iterable, Sequence

from aqueue.backends.base import Marks
from aqueue.backends.redis.link import Link
from aqueue.model.gates import Gate, Revise
from aqueue.model.ids import new_token
from aqueue.model.job import Delivery
from aqueue.support.calls import pauses


def by_token(deliveries: Iterable[Delivery]) -> list[tuple[int, list[str]]]:
    groups: dict[int, dict[str, None]] = {}
    for delivery in deliveries:
        groups.setdefault(delivery.token, {})[delivery.id] = None
    return [(token, list(ids)) for token, ids in groups.items()]


class Gates:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._turn = asyncio.Lock()  # A process needn't compete with itself.

    async def revise(self, keys: Sequence[str], revise: Revise, bounds: tuple[int, int]) -> int:
        waits = pauses(0.001, 0.02)
        async with self._turn:
            while (freed := await self._try(keys, revise, bounds)) < 0:
                await asyncio.sleep(next(waits))
        return freed

    async def _try(self, keys: Sequence[str], revise: Revise, bounds: tuple[int, int]) -> int:
        """How many jobs were freed, or -1 if another process got there first."""
        now, shown = await self._link.run("read_gates", list(keys))
        gates, seen = {}, {}
        for key, (version, holders, state, review_at, holding) in zip(keys, shown, strict=True):
            places = {job_id.decode(): token for job_id, token in holders}
            gates[key] = Gate(key, places, state, bool(holding), float(review_at))
            seen[key] = (key, version, len(places))
        changes = revise(float(now), gates)
        if not changes:
            return 0
        will_hold = {change.key for change in changes if change.hold}
        freed: int = await self._link.run(
            "write_gates",
            [(*gate, key in will_hold) for key, gate in seen.items()],
            [
                (one.key, list(one.holders.items()), one.review_at, by_token(one.hold), one.free)
                for one in changes
            ],
            new_token(),
            bounds,
            opaque=[change.state for change in changes],
        )
        return freed


class RedisMarks(Marks):
    def __init__(self, link: Link) -> None:
        self._link = link

    async def read(self) -> tuple[float, dict[str, bytes]]:
        now, flat = await self._link.run("read_marks")
        return float(now), dict(zip(map(bytes.decode, flat[::2]), flat[1::2], strict=True))

    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        values = [new] if old is None else [new, old]
        return bool(await self._link.run("swap_mark", name, opaque=values))
