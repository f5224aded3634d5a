"""The link to MySQL and MariaDB, through aiomysql."""

import math
import re
import ssl
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import aiomysql
from pymysql.constants import CLIENT, FIELD_TYPE

from aqueue.db.link import Link, Row
from aqueue.db.mysql_options import connect_options
from aqueue.db.mysql_sql import PACKET_BYTES, explain, render, render_many
from aqueue.db.pool import Pool
from aqueue.model.codec import MAX_PAYLOAD
from aqueue.model.errors import ConfigurationError, TransientError, UnavailableError
from aqueue.support.batcher import chunks
from aqueue.support.urls import Url

T = TypeVar("T")

# A claim reads one cell: the largest payload, the largest checkpoint in hexadecimal, and the rest.
_LEAST_PACKET = 3 * MAX_PAYLOAD + PACKET_BYTES
_SCHEMA_LOCK = "concat('aqueue.', crc32(database()))"

# READ COMMITTED locks no gaps, so a claim never holds up a push.
_SESSION_SETTINGS = """
    SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET NAMES utf8mb4, autocommit = 1, completion_type = 0, sql_safe_updates = 0,
        sql_select_limit = 18446744073709551615,
        sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION',
        innodb_lock_wait_timeout = {seconds}, lock_wait_timeout = {seconds}
"""
_MARIADB_SETTINGS = ", in_predicate_conversion_threshold = 0, idle_transaction_timeout = {seconds}"


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="replace")


# Names are kept as VARBINARY and come back as text. Only BLOB columns come back as bytes.
_DECODERS = {
    FIELD_TYPE.TINY: lambda value: bool(int(value)),
    **dict.fromkeys((FIELD_TYPE.SHORT, FIELD_TYPE.LONG, FIELD_TYPE.LONGLONG), int),
    **dict.fromkeys((FIELD_TYPE.DOUBLE, FIELD_TYPE.NEWDECIMAL), float),
    **dict.fromkeys((FIELD_TYPE.VAR_STRING, FIELD_TYPE.STRING, FIELD_TYPE.VARCHAR), _text),
}


class _Connection(aiomysql.Connection):  # type: ignore[misc]
    """Has no cursors: they fetch each server warning, and repeat it as a Python warning."""

    needs_tls = False

    async def send(self, statements: Sequence[str]) -> list[Any]:
        results = []
        for packet in chunks(statements, len, PACKET_BYTES):
            await self.query(";".join(packet))
            results.append(self._result)
            while self._result.has_next:
                await self.next_result()
                results.append(self._result)
        return results

    def is_open(self) -> bool:
        return not (self.closed or self._reader.at_eof() or self._reader.exception())

    async def _request_authentication(self) -> None:
        if not self.server_capabilities & CLIENT.SSL:
            if self.needs_tls:  # The driver would carry on in the clear.
                raise ssl.SSLCertVerificationError(1, "the server doesn't offer TLS")
            self.client_flag &= ~CLIENT.SSL
        await super()._request_authentication()


class MysqlSession:
    """Statements that are given together share a round trip, as BEGIN and COMMIT do with them."""

    def __init__(self, connection: _Connection, begin: list[str], commit: list[str]) -> None:
        self._connection = connection
        self._begin = begin
        self._commit = commit
        self._in_transaction = False
        self._unsent: list[str] = []

    def is_open(self) -> bool:
        return self._connection.is_open()

    def abort(self) -> None:
        self._connection.close()

    def begin(self) -> None:
        if not self._in_transaction:
            self._in_transaction, self._unsent = True, self._begin

    async def commit(self, *last: str) -> int:
        """Run the `last` statements, end the transaction, and count the rows that they matched."""
        if not self._in_transaction:
            return 0
        self._in_transaction = False
        return sum(result.affected_rows for result in await self._send([*last, *self._commit]))

    async def fetch(self, sql: str, /, **values: Any) -> Sequence[Row]:
        return (await self.fetch_all([render(sql, values)]))[0]

    async def execute(self, sql: str, /, **values: Any) -> int:
        return await self.execute_all([render(sql, values)])

    async def execute_many(self, sql: str, rows: Sequence[Mapping[str, Any]], /) -> None:
        await self.execute_all(render_many(sql, rows))

    async def fetch_all(self, statements: Sequence[str]) -> list[Sequence[Row]]:
        return [result.rows or () for result in await self._send(statements)]

    async def execute_all(self, statements: Sequence[str]) -> int:
        """Run rendered statements, all or none, and count the rows that they matched."""
        if len(statements) > 1 and not self._in_transaction:
            self.begin()
            return await self.commit(*statements)
        return sum(result.affected_rows for result in await self._send(statements))

    async def _send(self, statements: Sequence[str]) -> list[Any]:
        unsent, self._unsent = self._unsent, []
        return (await self._connection.send([*unsent, *statements]))[len(unsent) :]


MysqlWork = Callable[[MysqlSession], Coroutine[Any, Any, T]]


class MysqlLink(Link):
    dialect = "mysql"
    find_table = (
        "SELECT 1 FROM information_schema.tables "
        "WHERE table_schema = database() AND table_name = :name"
    )

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self._options, self._needs_tls = connect_options(url)
        self._seconds = min(math.ceil(url.timeout), 86_400)
        self._pool = Pool(url.count("pool_size", 5), self._connect)

    async def run(self, work: MysqlWork[T]) -> T:
        try:
            return await self._pool.use(work)
        except aiomysql.MySQLError as error:
            problem = explain(self.url, error)
        except OSError as error:
            problem = TransientError(f"{self.url}: {error}")
        raise problem  # Here, so that the driver's error, which can quote values, isn't attached.

    async def transact(self, work: MysqlWork[T]) -> T:
        async def transaction(session: MysqlSession) -> T:
            session.begin()
            result = await work(session)  # On an error the pool drops the connection.
            await session.commit()
            return result

        return await self.run(transaction)

    async def change_schema(self, work: MysqlWork[T]) -> T:
        # Each step commits by itself, so the lock is the session's and every step is repeatable.
        async def locked(session: MysqlSession) -> T:
            rows = await session.fetch(f"SELECT get_lock({_SCHEMA_LOCK}, {self._seconds})")
            if not rows[0][0]:
                raise TransientError(f"{self.url}: another process is changing the tables")
            result = await work(session)
            await session.execute(f"DO release_lock({_SCHEMA_LOCK})")
            return result

        return await self.run(locked)

    async def close(self) -> None:
        self._pool.close()

    async def _connect(self) -> MysqlSession:
        # FOUND_ROWS counts the rows that matched, so that a repeated change doesn't look lost.
        connection = _Connection(
            **self._options,
            charset="utf8mb4",
            conv=_DECODERS,
            client_flag=CLIENT.FOUND_ROWS,
            autocommit=None,
        )
        connection.needs_tls = self._needs_tls
        try:
            await self._log_in(connection)
            return await self._set_up(connection)
        except BaseException:
            connection.close()
            raise

    async def _log_in(self, connection: _Connection) -> None:
        server = f"can't connect to {self.url}"
        try:
            await connection._connect()
        except aiomysql.MySQLError as error:
            cause, problem = error.__cause__, explain(server, error)
            if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
                raise ConfigurationError(f"{server}: {cause.strerror}") from None
            if cause is not None and isinstance(cause, OSError):
                raise UnavailableError(f"{server}: {cause}") from None
            if isinstance(problem, UnavailableError):
                raise problem from None
            raise ConfigurationError(str(problem)) from None

    async def _set_up(self, connection: _Connection) -> MysqlSession:
        (facts,) = await connection.send(["SELECT version(), @@max_allowed_packet LIMIT 1"])
        version, packet = facts.rows[0]
        mariadb = "MariaDB" in version
        if tuple(map(int, re.findall(r"\d+", version)[:3])) < ((10, 6) if mariadb else (8, 0, 13)):
            raise ConfigurationError(f"{self.url}: aqueue needs MySQL 8.0.13 or MariaDB 10.6")
        if packet < _LEAST_PACKET:
            raise ConfigurationError(
                f"{self.url}: max_allowed_packet is {packet:,} bytes, too few to store or read "
                f"the largest job; set it to {_LEAST_PACKET >> 20}M or more"
            )
        settings = _SESSION_SETTINGS + (_MARIADB_SETTINGS if mariadb else "")
        await connection.send([settings.format(seconds=self._seconds)])
        if mariadb:
            return MysqlSession(connection, ["BEGIN"], ["COMMIT"])
        # A client that vanishes mustn't keep its locks, and MySQL has no timeout just for that.
        begin = [f"SET wait_timeout = {self._seconds}", "BEGIN"]
        return MysqlSession(connection, begin, ["COMMIT", "SET wait_timeout = DEFAULT"])
