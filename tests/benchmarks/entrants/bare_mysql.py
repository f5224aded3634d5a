"""About the least that a leased queue with history can do on MySQL, where aqueue has no peer.

Pushes share commits, one claim fills all free slots, and a second connection settles. There are
no retries, timeouts, priorities or wake-ups.
"""

import asyncio
import secrets
from urllib.parse import urlsplit

import aiomysql
import orjson

from tests.benchmarks.entrants.base import Entrant
from tests.benchmarks.tally import TEXT, check

WAITING, RUNNING, DONE = range(3)

TABLE = """
CREATE TABLE jobs (
    id BIGINT AUTO_INCREMENT PRIMARY KEY,
    state TINYINT NOT NULL DEFAULT 0,
    args BLOB NOT NULL,
    attempts INT NOT NULL DEFAULT 0,
    token BIGINT,
    leased_until DATETIME(6),
    finished_at DATETIME(6),
    INDEX by_state (state, id)
)
"""


class BareMySQL(Entrant):
    async def open(self):
        self.main, self.settler = await self.connect(), await self.connect()
        if not await execute(self.main, "SHOW TABLES"):
            await execute(self.main, TABLE)
        self.observer = await self.connect()
        self.unsent, self.sender = [], None

    async def connect(self):
        url = urlsplit(self.url)
        return await aiomysql.connect(
            host=url.hostname,
            port=url.port,
            user=url.username,
            db=url.path[1:],
            autocommit=True,
            init_command="SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
        )

    async def push(self, number, text):
        stored = asyncio.get_running_loop().create_future()
        self.unsent.append((orjson.dumps([number, text]), stored))
        if self.sender is None or self.sender.done():
            self.sender = asyncio.create_task(self.send())
        await stored

    async def send(self):
        while self.unsent:
            batch, self.unsent = self.unsent, []
            await self.insert(args for args, _ in batch)
            for _, stored in batch:
                stored.set_result(None)

    async def push_many(self, numbers):
        await self.insert(orjson.dumps([number, TEXT]) for number in numbers)

    async def insert(self, payloads):
        rows = ",".join(f"(x'{args.hex()}')" for args in payloads)
        await execute(self.main, f"INSERT INTO jobs (args) VALUES {rows}")

    async def work(self, concurrency):
        token, running, finished = secrets.randbits(62), set(), asyncio.Queue()

        async def run(job_id, args):
            self.handle(*orjson.loads(args))
            finished.put_nowait(job_id)

        async with asyncio.TaskGroup() as group:
            group.create_task(self.keep_settling(finished, token))
            while True:
                jobs = await self.claim(concurrency - len(running), token)
                running |= {asyncio.create_task(run(*job)) for job in jobs}
                if running:
                    _, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                else:
                    await asyncio.sleep(0.01)

    async def claim(self, limit, token):
        await self.main.begin()
        jobs = await execute(
            self.main,
            f"SELECT id, args FROM jobs FORCE INDEX (by_state) WHERE state = {WAITING}"
            f" ORDER BY id LIMIT {limit} FOR UPDATE SKIP LOCKED",
        )
        if jobs:
            await execute(
                self.main,
                f"UPDATE jobs FORCE INDEX (PRIMARY) SET state = {RUNNING}, token = {token},"
                " attempts = attempts + 1, leased_until = NOW(6) + INTERVAL 60 SECOND"
                f" WHERE id IN ({','.join(str(job_id) for job_id, _ in jobs)})",
            )
        await self.main.commit()
        return jobs

    async def keep_settling(self, finished, token):
        while True:
            ids = [await finished.get()]
            ids += [finished.get_nowait() for _ in range(finished.qsize())]
            await execute(
                self.settler,
                f"UPDATE jobs FORCE INDEX (PRIMARY) SET state = {DONE}, finished_at = NOW(6)"
                f" WHERE id IN ({','.join(map(str, ids))}) AND token = {token}",
            )

    async def count(self, condition):
        return (await execute(self.observer, f"SELECT COUNT(*) FROM jobs WHERE {condition}"))[0][0]

    async def unsettled(self):
        return await self.count(f"state < {DONE}")

    async def check_settled(self, jobs):
        check("completed jobs", await self.count(f"state = {DONE}"), jobs)


async def execute(connection, sql):
    async with connection.cursor() as cursor:
        await cursor.execute(sql)
        return await cursor.fetchall()
