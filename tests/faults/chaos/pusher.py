"""A pusher process. It pushes up to the number in its allowance file, and waits for more."""

import asyncio
import random
import sys
from contextlib import suppress
from pathlib import Path

from aqueue import PartialPushError, UnavailableError
from tests.faults.chaos.child import app, mix
from tests.faults.chaos.ledger import note

#: The pause that each job adds, so that pushes are a stream and not a burst.
SECONDS_PER_JOB = 0.001


async def push_one(kind, job, arguments):
    with suppress(UnavailableError):
        return await acknowledge(kind, await job.push(*arguments))
    return 0


async def push_together(draws):
    return sum(await asyncio.gather(*(push_one(*draw) for draw in draws)))


async def push_in_bulk(draws):
    try:
        refs = await app.push_many(job.prepare(*arguments) for _, job, arguments in draws)
    except UnavailableError:
        return 0
    except PartialPushError as error:
        if not isinstance(error.__cause__, UnavailableError):
            raise
        return sum(await asyncio.gather(*(acknowledge("unknown", ref) for ref in error.stored)))
    pairs = zip(draws, refs, strict=True)
    return sum(await asyncio.gather(*(acknowledge(draw[0], ref) for draw, ref in pairs)))


async def acknowledge(kind, ref):
    """Returns how many jobs the push added."""
    note("joined" if ref.duplicate else "pushed", ref.id, kind)
    if kind == "cancelled":
        note("cancelling", ref.id)  # First, since a cancel that raises may still take effect.
        with suppress(UnavailableError):
            await ref.cancel()
    return not ref.duplicate


async def main(allowance, pushed, rng):
    while True:
        push, most = rng.choice([(push_together, 1), (push_together, 30), (push_in_bulk, 100)])
        count = min(rng.randint(1, most), int(allowance.read_text()) - pushed)
        if count > 0:
            pushed += await push([mix.draw(rng) for _ in range(count)])
        await asyncio.sleep(count * SECONDS_PER_JOB if count > 0 else 0.02)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2]), random.Random(sys.argv[3])))
