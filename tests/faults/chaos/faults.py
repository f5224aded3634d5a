"""The faults. Each strikes, yields so that more jobs are pushed into it, and then heals."""

import asyncio
import signal
import sqlite3
import time
from collections.abc import Callable
from contextlib import asynccontextmanager, closing, contextmanager
from typing import NamedTuple

from aqueue.runtime.settler import RECORD_SECONDS
from tests.faults.chaos.jobs import LEASE
from tests.proxy import Proxy


class Fault(NamedTuple):
    strike: Callable
    weight: int
    applies: Callable


FAULTS = {}


def fault(weight, applies=lambda stage: True):
    def register(function):
        FAULTS[function.__name__] = Fault(asynccontextmanager(function), weight, applies)

    return register


def choose(stage, rng, count, only=None):
    """The names of `count` faults: each that applies once, and then more by weight."""
    names = [name for name in only or FAULTS if FAULTS[name].applies(stage)]
    if not names:
        raise ValueError(f"none of {', '.join(only)} applies to {stage.backend.kind}")
    weights = [FAULTS[name].weight or 1e-9 for name in names]
    chosen = rng.sample(names, min(count, len(names)))
    chosen += rng.choices(names, weights, k=count - len(chosen))
    rng.shuffle(chosen)
    return chosen


def has_links(stage):
    return stage.backend.server is not None


def can_restart(stage):
    return stage.backend.kind not in ("sqlite", "sqs")  # moto keeps nothing across a restart.


def some(rng, seats):
    """One of them, or now and then all."""
    return seats if rng.random() < 0.4 else [rng.choice(seats)]


def spell(rng):
    """Mostly a moment; sometimes longer than a call's deadline and a lease."""
    return asyncio.sleep(LEASE * 1.4 if rng.random() < 0.2 else rng.uniform(0.1, 0.6))


def send(seat, number):
    if seat.process is not None:
        seat.process.send_signal(number)


@contextmanager
def broken(links, how):
    for link in links:
        how(link)
    try:
        yield
    finally:
        for link in links:
            link.heal()


@asynccontextmanager
async def out_of_reach(storage, links, how=Proxy.swallow):
    """SQLite has no link to break, so its write lock is taken instead."""
    if storage.server is not None:
        with broken(links, how):
            yield
        return
    with closing(sqlite3.connect(storage.path, 60, check_same_thread=False)) as connection:
        await asyncio.to_thread(connection.execute, "BEGIN IMMEDIATE")
        yield


@asynccontextmanager
async def killed(*servers):
    for server in servers:
        await asyncio.to_thread(server.kill)
    yield
    for server in servers:
        await asyncio.to_thread(server.start)


# Processes


@fault(14)
async def kill_worker(stage, rng):
    rng.choice(stage.workers).kill()
    yield


@fault(6)
async def restart_worker(stage, rng):
    send(rng.choice(stage.workers), signal.SIGTERM)
    yield


@fault(10)
async def pause_worker(stage, rng):
    seat = rng.choice(stage.workers)
    send(seat, signal.SIGSTOP)
    yield
    await spell(rng)
    send(seat, signal.SIGCONT)


@fault(6)
async def kill_pusher(stage, rng):
    rng.choice(stage.pushers).kill()
    yield


@fault(3)
async def kill_pushers_mid_push(stage, rng):
    async with out_of_reach(stage.backend, [seat.link for seat in stage.pushers]):
        pushed = stage.ledger.counts["pushed"]
        yield
        await stage.wait(lambda: stage.ledger.counts["pushed"] > pushed + 30, 0.7)
        for seat in stage.pushers:
            seat.kill()


@fault(3)
async def kill_workers_mid_record(stage, rng):
    async with out_of_reach(stage.store, [stage.store_link]):
        struck_at = time.time()
        yield
        await stage.wait(lambda: stage.ledger.latest["giving_up"] > struck_at, 5)
        await asyncio.sleep(0.3)  # For a wrong delete to go through.
        for seat in stage.workers:
            seat.kill()


# Links to the backend


@fault(10, has_links)
async def cut_links(stage, rng):
    for seat in some(rng, stage.seats):
        seat.link.cut()
    yield


def link_fault(name, weight, how, applies=has_links):
    async def strike(stage, rng):
        async with out_of_reach(stage.backend, [seat.link for seat in some(rng, stage.seats)], how):
            yield
            await spell(rng)

    strike.__name__ = name
    fault(weight, applies)(strike)


link_fault("refuse_links", 6, Proxy.refuse)
link_fault("swallow_traffic", 8, Proxy.swallow)
link_fault("drop_replies", 8, Proxy.drop_replies)
link_fault("slow_links", 3, lambda link: link.delay(0.3))
link_fault("lock_database", 12, None, lambda stage: not has_links(stage))


@fault(8, has_links)
async def drop_replies_then_cut(stage, rng):
    """Unlike a silence, this makes the callers repeat what the server has already done."""
    links = [seat.link for seat in stage.seats]
    with broken(links, Proxy.drop_replies):
        yield
        await asyncio.sleep(rng.uniform(0.05, 0.3))
    for link in links:
        link.cut()


# Servers


@fault(2, can_restart)
async def kill_backend(stage, rng):
    async with killed(stage.backend.server):
        yield


@fault(2, lambda stage: stage.store.server is not None)
async def kill_store(stage, rng):
    async with killed(stage.store.server):
        yield


@fault(6)
async def break_store_link(stage, rng):
    how = rng.choice((Proxy.refuse, Proxy.swallow, Proxy.drop_replies))
    async with out_of_reach(stage.store, [stage.store_link], how):
        yield
        await spell(rng)
    if rng.random() < 0.5:
        stage.store_link.cut()


@fault(0)
async def lose_store_for_long(stage, rng):
    """Long enough for workers to hand their jobs back and exit."""
    async with out_of_reach(stage.store, [stage.store_link], Proxy.refuse):
        yield
        await asyncio.sleep(RECORD_SECONDS + 1)


@fault(1, lambda stage: stage.backend.kind != "sqs")
async def kill_everything(stage, rng):
    for seat in stage.seats:
        seat.kill()
    async with killed(*filter(None, (stage.backend.server, stage.store.server))):
        yield
