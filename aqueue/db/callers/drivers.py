"""One statement on each driver that a caller may bring. None is imported unless the caller has."""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, ClassVar

from aqueue.db import mysql_sql, postgres_sql
from aqueue.db.link import Row

#: The driver's own text and parameters.
Statement = tuple[str, Any]
#: Rows, and how many were matched.
Answer = tuple[Sequence[Row], int]


class Driver(ABC):
    kind: ClassVar[str]
    blocking: ClassVar[bool] = False

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    @abstractmethod
    def is_transactional(self) -> bool:
        """Whether a statement would wait for the caller's commit."""

    @abstractmethod
    def bind(self, sql: str, values: dict[str, Any]) -> Statement: ...

    def bind_many(self, sql: str, rows: Sequence[Mapping[str, Any]]) -> list[Statement]:
        return [self.bind(sql, dict(row)) for row in rows]

    @abstractmethod
    async def query(self, text: str, parameters: Any) -> Answer:
        """Uses a plain cursor, whatever kind of row the caller has set up."""


class Asyncpg(Driver):
    kind = "postgres"

    def is_transactional(self) -> bool:
        return bool(self.connection.is_in_transaction())

    def bind(self, sql: str, values: dict[str, Any]) -> Statement:
        text, names = postgres_sql.numbered(sql)
        return text, [values[name] for name in names]

    async def query(self, text: str, parameters: Any) -> Answer:
        if text.lstrip().startswith("SELECT"):
            rows = await self.connection.fetch(text, *parameters)
            return rows, len(rows)
        return (), int((await self.connection.execute(text, *parameters)).rpartition(" ")[2])


class AsyncPsycopg(Driver):
    kind = "postgres"

    def is_transactional(self) -> bool:
        connection = self.connection
        return bool(not connection.autocommit or connection.info.transaction_status.name != "IDLE")

    def bind(self, sql: str, values: dict[str, Any]) -> Statement:
        text, names = postgres_sql.numbered(sql)
        return text, [values[name] for name in names]

    async def query(self, text: str, parameters: Any) -> Answer:
        from psycopg import AsyncRawCursor, rows

        async with AsyncRawCursor(self.connection, row_factory=rows.tuple_row) as cursor:
            await cursor.execute(text, parameters)
            return await cursor.fetchall() if cursor.description else (), cursor.rowcount


class Psycopg(AsyncPsycopg):
    blocking = True

    async def query(self, text: str, parameters: Any) -> Answer:
        from psycopg import RawCursor, rows

        with RawCursor(self.connection, row_factory=rows.tuple_row) as cursor:
            cursor.execute(text, parameters)
            return cursor.fetchall() if cursor.description else (), cursor.rowcount


class Aiomysql(Driver):
    kind = "mysql"

    def is_transactional(self) -> bool:
        return bool(not self.connection.get_autocommit() or self.connection.server_status & 1)

    def bind(self, sql: str, values: dict[str, Any]) -> Statement:
        return mysql_sql.render(sql, values), None

    def bind_many(self, sql: str, rows: Sequence[Mapping[str, Any]]) -> list[Statement]:
        return [(text, None) for text in mysql_sql.render_many(sql, rows)]

    async def query(self, text: str, parameters: Any) -> Answer:
        from aiomysql import Cursor

        async with self.connection.cursor(Cursor) as cursor:
            await cursor.execute(text)
            return _as_text(await cursor.fetchall()), cursor.rowcount


class Pymysql(Aiomysql):
    blocking = True

    async def query(self, text: str, parameters: Any) -> Answer:
        from pymysql.cursors import Cursor

        with self.connection.cursor(Cursor) as cursor:
            cursor.execute(text)
            return _as_text(cursor.fetchall()), cursor.rowcount


class Aiosqlite(Driver):
    kind = "sqlite"

    def is_transactional(self) -> bool:
        connection = self.connection
        if connection.in_transaction:
            return True
        autocommit = getattr(connection, "autocommit", None)  # Since Python 3.12.
        return connection.isolation_level is not None and autocommit is not True

    def bind(self, sql: str, values: dict[str, Any]) -> Statement:
        from aqueue.db.sqlite import bind

        return bind(sql, values, time.time())

    async def query(self, text: str, parameters: Any) -> Answer:
        async with self.connection.execute(text, parameters) as cursor:
            cursor.row_factory = None
            return _as_text(await cursor.fetchall()), cursor.rowcount


class Sqlite3(Aiosqlite):
    blocking = True

    async def query(self, text: str, parameters: Any) -> Answer:
        with closing(self.connection.execute(text, parameters)) as cursor:
            cursor.row_factory = None
            return _as_text(cursor.fetchall()), cursor.rowcount


def _as_text(rows: Sequence[Row]) -> list[Row]:
    """A push reads only ids and slots, which are text however they are stored."""
    return [[cell.decode() if isinstance(cell, bytes) else cell for cell in row] for row in rows]


_DRIVERS: list[tuple[str, str, type[Driver]]] = [
    ("asyncpg", "Connection", Asyncpg),
    ("psycopg", "AsyncConnection", AsyncPsycopg),
    ("psycopg", "Connection", Psycopg),
    ("aiomysql", "Connection", Aiomysql),
    ("pymysql.connections", "Connection", Pymysql),
    ("aiosqlite", "Connection", Aiosqlite),
    ("sqlite3", "Connection", Sqlite3),
]


def is_a(value: object, module: str, *classes: str) -> bool:
    """Imports nothing: an object can't be of a class that was never loaded."""
    loaded = sys.modules.get(module)
    return any(isinstance(value, getattr(loaded, name, ())) for name in classes)


def find_driver(connection: object) -> Driver:
    for module, name, driver in _DRIVERS:
        if is_a(connection, module, name):
            return driver(connection)
    kind = type(connection)
    raise TypeError(
        "tx must be a connection of asyncpg, psycopg 3, aiomysql, PyMySQL, aiosqlite or sqlite3, "
        f"or a SQLAlchemy session or connection over one, not {kind.__module__}.{kind.__name__}"
    )
