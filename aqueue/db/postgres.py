"""The link to PostgreSQL, through asyncpg."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import asyncpg

from aqueue.db.link import Link, Row, Session, Work
from aqueue.db.pool import Pool
from aqueue.db.postgres_sql import numbered
from aqueue.model.errors import BackendError, ConfigurationError, TransientError, UnavailableError
from aqueue.support.urls import COMMON_OPTIONS, Url

T = TypeVar("T")

_OWN_OPTIONS = COMMON_OPTIONS | {"pool_size", "direct_url"}
# libpq options that asyncpg would send as server settings, which the server would refuse.
_LIBPQ_ONLY = ("connect_timeout", "channel_binding", "keepalives", "gssencmode", "pgbouncer")
_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_SCHEMA_LOCK = int.from_bytes(b"aqueue")

# A queue's table swings between empty and huge faster than its statistics follow, and a plan made
# while it was empty reads all of it. Every statement here has an index, so rule the rest out.
_SESSION_SETTINGS = """
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off;
    SET enable_mergejoin = off; SET jit = off; SET plan_cache_mode = force_generic_plan;
    SET default_transaction_isolation = 'read committed';
    SET statement_timeout = {milliseconds}; SET idle_in_transaction_session_timeout = {milliseconds}
"""

# Lost connections, deadlocks, a server going down, a lock or statement timeout, a read-only reply.
_TRANSIENT_STATES = ("08", "40", "57", "55P03", "25006", "25P03", "53300")


class AsyncpgSession:
    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def is_open(self) -> bool:
        return not self.connection.is_closed()

    def abort(self) -> None:
        self.connection.terminate()

    async def fetch(self, sql: str, /, **values: Any) -> Sequence[Row]:
        text, names = numbered(sql)
        rows: Sequence[Row] = await self.connection.fetch(text, *[values[name] for name in names])
        return rows

    async def execute(self, sql: str, /, **values: Any) -> int:
        text, names = numbered(sql)
        tag = await self.connection.execute(text, *[values[name] for name in names])
        count = tag.rpartition(" ")[2]
        return int(count) if count.isdigit() else 0

    async def execute_many(self, sql: str, rows: Sequence[Mapping[str, Any]], /) -> None:
        text, names = numbered(sql)
        await self.connection.executemany(text, [[row[name] for name in names] for row in rows])


class PostgresLink(Link):
    dialect = "postgres"
    # Not to_regclass(), whose cache can miss a table made while this waited for the schema lock.
    find_table = "SELECT 1 FROM pg_class WHERE relname = :name AND pg_table_is_visible(oid)"

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        #: Whether a pooler such as PgBouncer stands before the server. Known after connecting.
        self.pooled = False
        self._pool = Pool(url.count("pool_size", 5), self.connect)

    async def run(self, work: Work[T]) -> T:
        with self.errors():
            return await self._pool.use(work)

    async def transact(self, work: Work[T]) -> T:
        async def transaction(session: Session) -> T:
            await session.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            result = await work(session)  # On an error the pool drops the connection.
            await session.execute("COMMIT")
            return result

        return await self.run(transaction)

    async def change_schema(self, work: Work[T]) -> T:
        async def locked(session: Session) -> T:
            await session.execute("SET LOCAL statement_timeout = 0")
            await session.execute(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
            return await work(session)

        return await self.transact(locked)

    async def close(self) -> None:
        self._pool.close()

    async def connect(self) -> AsyncpgSession:
        """A connection that is not part of the pool."""
        cached = not self.pooled
        session = AsyncpgSession(await self._connect(cached))
        try:
            connection = session.connection
            if connection.get_server_version().major < 13:
                raise ConfigurationError(f"{self.url}: aqueue needs PostgreSQL 13 or newer")
            if not cached:
                return session
            # A pooler makes up the process id that it announces. Behind one, each statement may
            # get another session, so neither settings nor named statements can be used.
            if (
                await connection.execute(
                    f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}"
                )
                == "SELECT 1"
            ):
                milliseconds = min(int(self.url.timeout * 1000), 2**31 - 1)
                await connection.execute(_SESSION_SETTINGS.format(milliseconds=milliseconds))
                return session
        except BaseException:
            session.abort()
            raise
        session.abort()
        self.pooled = True
        return await self.connect()

    async def _connect(self, cached: bool) -> Any:
        try:
            return await asyncpg.connect(
                _dsn(self.url),
                statement_cache_size=256 if cached else 0,
                max_cached_statement_lifetime=0,
            )
        except (FileNotFoundError, PermissionError) as error:
            files = [
                f"{name}={self.url.options[name]}" for name in _FILES if name in self.url.options
            ]
            problem = f"can't connect to {self.url}: {error}"
            if files:
                raise ConfigurationError(f"{problem}; check {', '.join(files)}") from None
            raise UnavailableError(problem) from None  # The server's socket.
        except (OSError, asyncpg.TargetServerAttributeNotMatched) as error:
            raise UnavailableError(f"can't connect to {self.url}: {error}") from None
        except (asyncpg.PostgresError, ValueError) as error:
            state = getattr(error, "sqlstate", None) or ""
            if state.startswith(_TRANSIENT_STATES) and "auth" not in str(error):
                raise
            raise ConfigurationError(f"can't connect to {self.url}: {_headline(error)}") from None

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except asyncpg.PostgresError as error:
            transient = (error.sqlstate or "").startswith(_TRANSIENT_STATES)
            kind = TransientError if transient else BackendError
            raise kind(f"{self.url}: {_headline(error)}") from None
        except (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError) as error:
            raise TransientError(f"{self.url}: {_headline(error)}") from None


def _headline(error: Exception) -> str:
    """The first line alone: the detail below it can quote a whole row."""
    return str(error).partition("\n")[0] or type(error).__name__


def _dsn(url: Url) -> str:
    login = quote(url.username or "", safe="")
    if url.password is not None:
        login += ":" + quote(url.password, safe="")
    hosts = ",".join(
        (f"[{host}]" if ":" in host else quote(host, safe="")) + (f":{port}" if port else "")
        for host, port in url.hosts
    )
    options = {
        "sslmode" if name == "ssl" else name: value  # SQLAlchemy's asyncpg URLs say `ssl`.
        for name, value in url.options.items()
        if name not in _OWN_OPTIONS and not name.startswith(_LIBPQ_ONLY)
    }
    authority = f"{login}@{hosts}" if login else hosts
    return f"postgresql://{authority}/{quote(url.path)}?{urlencode(options)}"
