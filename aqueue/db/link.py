"""What the three SQL databases have in common.

Shared statements are plain SQL with four conventions, which each link turns into its dialect:

- `:name` is a parameter, and `:now` is the server's clock in seconds since 1970;
- `IN :name` takes a list, which must not be empty;
- `FOR UPDATE [SKIP LOCKED]` and `FOR SHARE` lock rows, where the database has row locks;
- `ON CONFLICT DO NOTHING` ends an insert that may meet a duplicate key.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeVar

from aqueue.support.urls import Url

T = TypeVar("T")

#: Groups: "IN " if the parameter is a list, and its name. A `::cast` is no parameter.
PARAMETER = re.compile(r"(\bIN )?(?<![:\w]):([a-z_]\w*)")
#: Groups: what comes before an insert's one row of values, that row, and what follows it.
INSERT = re.compile(r"(?s)\s*((?:INSERT|REPLACE) .*?VALUES )(\([^()]*\))(.*)")

Row = Sequence[Any]


class Session(Protocol):
    """One connection. Text columns come back as `str`, binary ones as `bytes`."""

    async def fetch(self, sql: str, /, **values: Any) -> Sequence[Row]: ...

    async def execute(self, sql: str, /, **values: Any) -> int:
        """Returns how many rows were matched."""

    async def execute_many(self, sql: str, rows: Sequence[Mapping[str, Any]], /) -> None: ...


#: It may await its session and nothing else, because SQLite runs it whole on another thread.
Work = Callable[[Session], Coroutine[Any, Any, T]]


class Link(ABC):
    """Connections to one database, opened as needed. Errors are as `backends.base` describes."""

    #: The folder of its migrations.
    dialect: ClassVar[str]
    #: Returns a row if the table `:name` exists.
    find_table: ClassVar[str]

    def __init__(self, url: Url) -> None:
        """Check the URL's options, with no I/O."""
        self.url = url

    @abstractmethod
    async def run(self, work: Work[T]) -> T:
        """Run `work` with each statement committed by itself. On SQLite it may only read."""

    @abstractmethod
    async def transact(self, work: Work[T]) -> T:
        """Run `work` in a READ COMMITTED transaction, and return once that is durable."""

    @abstractmethod
    async def change_schema(self, work: Work[T]) -> T:
        """Like `transact`, under a lock that one process holds at a time."""

    @abstractmethod
    async def close(self) -> None: ...

    async def fetch(self, sql: str, /, **values: Any) -> Sequence[Row]:
        return await self.run(lambda session: session.fetch(sql, **values))

    async def execute(self, sql: str, /, **values: Any) -> int:
        return await self.transact(lambda session: session.execute(sql, **values))


async def clock(session: Session) -> float:
    return float((await session.fetch("SELECT :now"))[0][0])
