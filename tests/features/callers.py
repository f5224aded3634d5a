"""Every kind of connection that `tx=` takes, behind one async face."""

import asyncio
import inspect
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from urllib.parse import unquote, urlsplit

import aiomysql
import aiosqlite
import asyncpg
import psycopg
import pymysql
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

ASYNC = {"sqlite": ["aiosqlite"], "postgres": ["asyncpg", "psycopg"], "mysql": ["aiomysql"]}
BLOCKING = {"sqlite": ["pysqlite"], "postgres": ["psycopg"], "mysql": ["pymysql"]}
#: The backend, then the driver, whether it blocks, and what SQLAlchemy puts over it.
CASES = [
    (backend, (driver, blocking, layer))
    for blocking, drivers in ((False, ASYNC), (True, BLOCKING))
    for backend in drivers
    for driver in drivers[backend]
    for layer in ("bare", "connection", "session")
]


def case_id(value):
    if isinstance(value, tuple):
        return f"{value[0]}-{'blocking' if value[1] else 'async'}-{value[2]}"
    return value


class Transaction:
    """A blocking connection lives on a thread of its own, as it would in a sync application."""

    def __init__(self, blocking):
        self.tx = None
        self._thread = ThreadPoolExecutor(1) if blocking else None

    async def call(self, function, *args, **kwargs):
        if self._thread:
            return await asyncio.wrap_future(self._thread.submit(function, *args, **kwargs))
        result = function(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    async def push(self, job, *args, **options):
        pusher = job.using(tx=self.tx, **options)
        return await self.call(pusher.push_sync if self._thread else pusher.push, *args)

    async def execute(self, sql):
        if type(self.tx).__module__.startswith("sqlalchemy"):
            await self.call(self.tx.execute, sqlalchemy.text(sql))
        elif hasattr(self.tx, "execute"):
            await self.call(self.tx.execute, sql)
        else:
            await self.call(self.tx.query, sql)

    async def end(self, how):
        if isinstance(self.tx, asyncpg.Connection):
            await self.tx.execute(f"{how}; BEGIN")
        else:
            await self.call(getattr(self.tx, how))


def _connect(url, driver, blocking):
    parts = urlsplit(url)
    if driver == "asyncpg":
        return asyncpg.connect(url)
    if driver == "psycopg":
        kind = psycopg.Connection if blocking else psycopg.AsyncConnection
        return kind.connect(url, row_factory=psycopg.rows.dict_row)
    if driver in ("aiosqlite", "pysqlite"):
        return (sqlite3 if blocking else aiosqlite).connect(parts.path[1:])
    login = {"host": parts.hostname, "port": parts.port or 3306, "user": parts.username}
    login["password"] = unquote(parts.password or "")
    if blocking:
        cursor = pymysql.cursors.DictCursor
        return pymysql.connect(**login, database=parts.path[1:], cursorclass=cursor)
    return aiomysql.connect(**login, db=parts.path[1:], cursorclass=aiomysql.DictCursor)


def with_driver(url, driver):
    return url.replace("://", f"+{driver}://", 1)


@asynccontextmanager
async def transaction(url, driver, blocking=False, layer="bare"):
    caller, engine = Transaction(blocking), None
    if layer == "bare":
        caller.tx = await caller.call(_connect, url, driver, blocking)
        if driver == "asyncpg":
            await caller.tx.execute("BEGIN")
    else:
        create = sqlalchemy.create_engine if blocking else create_async_engine
        engine = create(with_driver(url, driver))
        if layer == "session":
            caller.tx = (Session if blocking else AsyncSession)(engine)
        else:
            caller.tx = await caller.call(engine.connect)
    try:
        yield caller
    finally:
        await caller.call(caller.tx.close)
        if engine:
            await caller.call(engine.dispose)
