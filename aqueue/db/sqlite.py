"""The link to SQLite: the standard library's driver, on threads of its own."""

import os
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import msgspec

from aqueue.db.link import INSERT, PARAMETER, Link, Row, Session, Work
from aqueue.model.errors import BackendError, ConfigurationError, TransientError, UnavailableError
from aqueue.support.threads import Threads, run_blocking
from aqueue.support.urls import Url

T = TypeVar("T")

#: Seconds to add to the clock, by file or by folder. `aqueue.testing` moves time with it.
clock_offsets: dict[str, float] = {}

_ROW_LOCKS = re.compile(r"\s+FOR (UPDATE|SHARE)( SKIP LOCKED)?")
_ROWS_AT_ONCE = (100, 25, 5, 1)  # Few sizes, since each is a statement to compile and keep.
#: Seconds between looks for a commit. They come in runs, so the looks are closer after one.
_KEENEST_WATCH, _IDLEST_WATCH = 0.003, 0.015
_BUSY_SECONDS = 0.25  # Short, so that a call that passed its deadline frees its thread soon.


@lru_cache(maxsize=512)
def translate(sql: str) -> tuple[str, tuple[str, ...]]:
    """The statement, and the names of its lists, which are passed as JSON."""
    lists = tuple({name for is_list, name in PARAMETER.findall(sql) if is_list})
    text = PARAMETER.sub(
        lambda match: f"IN (SELECT value FROM json_each(:{match[2]}))" if match[1] else match[0],
        _ROW_LOCKS.sub("", sql),
    )
    return text, lists


def bind(sql: str, values: dict[str, Any], now: float) -> tuple[str, dict[str, Any]]:
    text, lists = translate(sql)
    for name in lists:
        values[name] = msgspec.json.encode(values[name]).decode()
    values["now"] = now
    return text, values


class SqliteSession:
    """A connection that is opened when needed, and used by one thread at a time."""

    def __init__(self, url: Url) -> None:
        self.lock = threading.Lock()
        self._url = url
        self._folder = url.path.rpartition("/")[0]
        self._connection: sqlite3.Connection | None = None
        with _sessions_lock:
            _sessions.add(self)

    def perform(self, work: Work[T], *, transaction: bool) -> T:
        with self.lock:
            try:
                if not transaction:
                    return run_blocking(work(self))
                # IMMEDIATE, because a read lock can't wait to become a write lock.
                self._open().execute("BEGIN IMMEDIATE")
                try:
                    result = run_blocking(work(self))
                    self._open().commit()
                finally:
                    self._open().rollback()
                return result
            except sqlite3.Error as error:
                raise _explain(self._url, error) from None

    async def fetch(self, sql: str, /, **values: Any) -> Sequence[Row]:
        return self._open().execute(*bind(sql, values, self._now())).fetchall()

    async def execute(self, sql: str, /, **values: Any) -> int:
        return self._open().execute(*bind(sql, values, self._now())).rowcount

    async def execute_many(self, sql: str, rows: Sequence[Mapping[str, Any]], /) -> None:
        if (insert := INSERT.fullmatch(sql)) is None:
            self._open().executemany(translate(sql)[0], rows)
            return
        # Rows share statements, because the driver waits for the GIL after each one that it runs.
        head, row, tail = insert.groups()
        names, blank = [name for _, name in PARAMETER.findall(row)], PARAMETER.sub("?", row)
        start = 0
        for size in _ROWS_AT_ONCE:
            while len(rows) - start >= size:
                values = [each[name] for each in rows[start : start + size] for name in names]
                self._open().execute(f"{head}{','.join([blank] * size)}{tail}", values)
                start += size

    def close(self) -> None:
        with self.lock:
            self.disconnect()

    def disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _now(self) -> float:
        offset = clock_offsets.get(self._url.path) or clock_offsets.get(self._folder, 0.0)
        return time.time() + offset

    def _open(self) -> sqlite3.Connection:
        if self._connection is None:
            connection = sqlite3.connect(
                self._url.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                connection.execute("PRAGMA journal_mode = WAL").fetchall()
                # In WAL mode anything less than FULL can lose a commit when the power fails.
                connection.execute("PRAGMA synchronous = FULL")
                connection.execute("PRAGMA fullfsync = ON")
                connection.execute("PRAGMA temp_store = MEMORY")
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection


class SqliteLink(Link):
    dialect = "sqlite"
    find_table = "SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = :name"

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        url.allow_options(())
        if url.hosts or url.path in ("", ":memory:"):
            raise ConfigurationError(
                f"{url} names no file, and jobs must outlive the process: use sqlite:///jobs.db, "
                "or sqlite:////path/to/jobs.db for an absolute path"
            )
        if sqlite3.sqlite_version_info < (3, 35):
            raise ConfigurationError(f"aqueue needs SQLite 3.35, not {sqlite3.sqlite_version}")
        # Reads have a thread of their own, so that a slow count holds up no push.
        self._reader = _Lane(url)
        self._writer = _Lane(url)

    async def run(self, work: Work[T]) -> T:
        return await self._reader.perform(work, transaction=False)

    async def transact(self, work: Work[T]) -> T:
        return await self._writer.perform(work, transaction=True)

    async def write_once(self, work: Work[T]) -> T:
        """For work with one statement that writes. That commits without waiting for the GIL."""
        return await self._writer.perform(work, transaction=False)

    async def change_schema(self, work: Work[T]) -> T:
        return await self.transact(work)

    async def close(self) -> None:
        await self._reader.close()
        await self._writer.close()

    async def watch_commits(self, on_commit: Callable[[], None]) -> None:
        """Call `on_commit` at first and after any other connection commits, until cancelled."""
        lane = _Lane(self.url)
        ended = threading.Event()

        async def version(session: Session) -> Row:
            return (await session.fetch("PRAGMA data_version"))[0]

        def wait_for_change(seen: Row) -> Row:
            # On the lane's thread: waking the event loop this often would cost several times more.
            began = time.monotonic()
            while not ended.is_set():
                quiet_for = time.monotonic() - began
                time.sleep(min(max(quiet_for / 10, _KEENEST_WATCH), _IDLEST_WATCH))
                if (current := lane.session.perform(version, transaction=False)) != seen:
                    return current
            return seen

        try:
            seen = await lane.perform(version, transaction=False)
            while True:
                on_commit()
                seen = await lane.threads.run(lambda: wait_for_change(seen))  # noqa: B023
        finally:
            ended.set()
            await lane.close()


class _Lane:
    def __init__(self, url: Url) -> None:
        self.session = SqliteSession(url)
        self.threads = Threads(1, "aqueue-sqlite")

    async def perform(self, work: Work[T], *, transaction: bool) -> T:
        return await self.threads.run(lambda: self.session.perform(work, transaction=transaction))

    async def close(self) -> None:
        try:
            await self.threads.run(self.session.close)
        finally:
            self.threads.close()


def _explain(url: Url, error: sqlite3.Error) -> Exception:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL")):
        return TransientError(f"{url}: {error}")
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        return UnavailableError(f"{url}: {error}")
    if name.startswith("SQLITE_CANTOPEN"):
        return ConfigurationError(f"{url}: {error}; does its folder exist, and is it writable?")
    if name.startswith("SQLITE_NOTADB"):
        return ConfigurationError(f"{url}: {error}")
    return BackendError(f"{url}: {error}")


# A child that inherits an open connection believes that it holds the parent's file locks, and the
# parent may then delete the log under it, losing its commits. So nothing is open during a fork.
_sessions: weakref.WeakSet[SqliteSession] = weakref.WeakSet()
_sessions_lock = threading.Lock()
_locked_for_fork: list[SqliteSession] = []


def _before_fork() -> None:
    _sessions_lock.acquire()
    _locked_for_fork.extend(_sessions)
    for session in _locked_for_fork:
        session.lock.acquire()
        session.disconnect()


def _after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop().lock.release()
    _sessions_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
