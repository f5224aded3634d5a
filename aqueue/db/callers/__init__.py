"""A caller's own connection as a `Session`, so that jobs are pushed inside its transaction.

Statements go straight to the driver, even under SQLAlchemy, whose logs and errors quote parameters.
"""

import re
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from aqueue.db import mysql_sql
from aqueue.db.callers.drivers import Answer, Driver, find_driver, is_a
from aqueue.db.link import Row
from aqueue.model.errors import BackendError, TransientError
from aqueue.support.background import Caller, Lent
from aqueue.support.urls import Url

T = TypeVar("T")

_TITLES = {"sqlite": "SQLite", "postgres": "PostgreSQL", "mysql": "MySQL"}
_SQLALCHEMY_ASYNC = ("AsyncSession", "async_scoped_session", "AsyncConnection")
_MISSING_TABLE = re.compile(r"no such table: aqueue_|aqueue_\w+['\"] does(n't| not) exist")


class CallerSession:
    def __init__(self, driver: Driver, caller: Caller | None) -> None:
        self._driver = driver
        self._caller = caller
        #: False if the connection commits each statement by itself, and has nothing begun.
        self.is_transactional = driver.is_transactional()

    async def fetch(self, sql: str, /, **values: Any) -> Sequence[Row]:
        return (await self._query(*self._driver.bind(sql, values)))[0]

    async def execute(self, sql: str, /, **values: Any) -> int:
        return (await self._query(*self._driver.bind(sql, values)))[1]

    async def execute_many(self, sql: str, rows: Sequence[Mapping[str, Any]], /) -> None:
        for statement in self._driver.bind_many(sql, rows):
            await self._query(*statement)

    async def execute_all(self, statements: Sequence[str]) -> int:
        """Run statements that have their values written in."""
        return sum([(await self._query(text, None))[1] for text in statements])

    async def _query(self, text: str, parameters: Any) -> Answer:
        driver = self._driver
        return await _call(lambda: driver.query(text, parameters), self._caller, driver)


async def join(tx: object, url: Url) -> CallerSession:
    """`tx` is what the user gave, or a `Lent` one if it came through `push_sync`."""
    tx, caller = (tx.value, tx.caller) if isinstance(tx, Lent) else (tx, None)
    is_async = is_a(tx, "sqlalchemy.ext.asyncio", *_SQLALCHEMY_ASYNC)
    is_sync = is_a(tx, "sqlalchemy.orm", "Session", "scoped_session")
    if is_async or is_sync or is_a(tx, "sqlalchemy.engine", "Connection"):
        _check_pairing(not is_async, caller)
        unwrap = _begin_async if is_async else _begin
        driver = find_driver(await _call(lambda: unwrap(tx), caller))
    else:
        driver = find_driver(tx)
    _check_pairing(driver.blocking, caller)
    if driver.kind != url.kind:
        raise TypeError(
            f"tx is a connection to {_TITLES[driver.kind]}, but this job's queue is in "
            f"{_TITLES[url.kind]} ({url}); they must be one database"
        )

    async def session() -> CallerSession:
        return CallerSession(driver, caller)

    return await _call(session, caller, driver)


def _check_pairing(blocking: bool, caller: Caller | None) -> None:
    if blocking and caller is None:
        raise TypeError(
            "tx is a blocking connection, which would stall the event loop: "
            "use push_sync, or give an async connection"
        )
    if caller is not None and not blocking:
        raise TypeError("tx is an async connection: use `await job.using(tx=...).push(...)`")


async def _begin(tx: Any) -> object:
    is_connection = is_a(tx, "sqlalchemy.engine", "Connection")
    return _begin_connection(tx if is_connection else tx.connection())


async def _begin_async(tx: Any) -> object:
    is_connection = is_a(tx, "sqlalchemy.ext.asyncio", "AsyncConnection")
    return await (tx if is_connection else await tx.connection()).run_sync(_begin_connection)


def _begin_connection(connection: Any) -> object:
    # SQLAlchemy begins at its first statement, and on asyncpg only then tells the server. Until it
    # has, a job would be committed at once, or be left out of the commit.
    raw = connection.connection.driver_connection
    if not connection.in_transaction() or (
        is_a(raw, "asyncpg", "Connection") and not raw.is_in_transaction()
    ):
        connection.exec_driver_sql("SELECT 1").close()
    return raw


async def _call(
    work: Callable[[], Coroutine[Any, Any, T]], caller: Caller | None, driver: Driver | None = None
) -> T:
    try:
        return await (work() if caller is None else caller.run(work))
    except Exception as error:
        problem = _explain(error, driver)
    if _MISSING_TABLE.search(str(problem)):  # aqueue's own connection has found its tables.
        problem = BackendError(f"{problem}; tx must use the same database and schema as the queue")
    raise problem  # Here, so that the driver's error, which can quote a whole row, isn't attached.


def _explain(error: Exception, driver: Driver | None) -> BackendError:
    where = "can't push in the given transaction"
    if driver is not None and driver.kind == "mysql":
        return mysql_sql.explain(where, error)
    # A deadlock, a serialization failure or a busy file: the whole transaction is worth repeating.
    code = getattr(error, "sqlstate", None) or getattr(error, "sqlite_errorname", "")
    kind = TransientError if code.startswith(("40", "55P03", "SQLITE_BUSY")) else BackendError
    headline = str(error).partition("\n")[0] or type(error).__name__
    return kind(f"{where}: {headline}")
