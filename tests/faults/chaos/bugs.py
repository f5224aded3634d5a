"""Bugs to plant in the run's child processes, to show that the run catches them."""

import asyncio

from aqueue.runtime.pushing import StoringPusher
from aqueue.runtime.settler import Settler


def delete_before_recording():
    settle = Settler.settle

    async def store_first(self, attempts):
        await self._store(attempts)
        await settle(self, attempts)

    Settler.settle = store_first


def return_before_commit():
    store, under_way = StoringPusher._store, set()

    async def store_later(self, jobs, tx, seconds=None):
        if any(job.plan.unique_slot for job in jobs):  # These need the backend's answer.
            return await store(self, jobs, tx, seconds)
        under_way.add(task := asyncio.create_task(store(self, jobs, tx, seconds)))
        task.add_done_callback(under_way.discard)
        return {}

    StoringPusher._store = store_later


BUGS = {bug.__name__: bug for bug in (delete_before_recording, return_before_commit)}
