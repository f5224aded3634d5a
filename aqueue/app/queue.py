"""`JobQueue`: an application's jobs, and its connections."""

from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import tzinfo
from inspect import isasyncgenfunction, iscoroutinefunction
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    Self,
    TypeVar,
    Unpack,
    overload,
)

from aqueue.app.connection import QueueConnection
from aqueue.app.jobs import JobFunction
from aqueue.model.cron import Cron
from aqueue.model.durations import Duration, to_seconds
from aqueue.model.limits import Limit
from aqueue.model.names import check_connection
from aqueue.model.options import JobOptions, PushOptions, refuse_unknown
from aqueue.runtime import migrating
from aqueue.runtime.definition import Definition
from aqueue.runtime.listeners import Listener, Listeners
from aqueue.runtime.loops import PerLoop
from aqueue.runtime.settings import Settings
from aqueue.runtime.setup import Middleware, Setup

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F")
if TYPE_CHECKING:  # So that a JobQueue with no lifespan needs no annotation.
    import typing_extensions

    State = typing_extensions.TypeVar("State", default=None)
else:
    State = TypeVar("State")


class Registration(JobOptions, total=False):
    """What `@app.job(...)` takes."""

    name: str
    limit: Limit | Sequence[Limit] | None
    cron: str | None
    timezone: str | tzinfo | None
    executor: Literal["thread", "process"] | None


class _Decorator(Protocol):
    @overload
    def __call__(
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> JobFunction[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> JobFunction[P, R, R]: ...


class JobQueue(QueueConnection, Generic[State]):
    """Does no I/O until first use, and works from any number of event loops, threads and forks."""

    def __init__(
        self,
        url: str | None = None,
        *,
        connections: Mapping[str, str] | None = None,
        failed_store: str | None = None,
        listeners: Iterable[Listener] = (),
        middleware: Iterable[Middleware] = (),
        lease: Duration = 60,
        delete_on_success: bool = False,
        retention: Duration | None = None,
        create_tables: bool = True,
        lifespan: Callable[[], AbstractAsyncContextManager[State]] | None = None,
    ) -> None:
        setup = Setup(
            settings=Settings(url, connections, failed_store),
            listeners=Listeners(listeners),
            middleware=[_check_factory(each, "middleware") for each in middleware],
            lifespan=None if lifespan is None else _check_factory(lifespan, "lifespan"),
            lease=to_seconds(lease, "lease", positive=True),
            keep_completed=not delete_on_success,
            retention=None if retention is None else to_seconds(retention, "retention"),
            create_tables=create_tables,
        )
        super().__init__(setup, PerLoop(setup), None)
        self._named: dict[str, QueueConnection] = {}

    def __repr__(self) -> str:
        return f"<JobQueue with {len(self._setup.definitions)} jobs>"

    async def __aenter__(self) -> Self:
        try:
            if self._setup.settings.url(None).kind != "inline":
                await self._connection().open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close this event loop's links. Using the queue again opens new ones."""
        await self._loops.close()

    @property
    def state(self) -> State:
        """What the lifespan yielded."""
        state: State = self._setup.state()
        return state

    @property
    def connection_names(self) -> list[str]:
        """The named connections, from `connections=` and from the environment."""
        return self._setup.settings.names()

    @property
    def job_names(self) -> list[str]:
        return sorted(self._setup.definitions)

    @property
    def queue_names(self) -> list[str]:
        """`default`, and every queue that a registered job names."""
        return self._setup.queues()

    def connection(self, name: str | None) -> QueueConnection:
        """A named connection, or with None the bound one."""
        if name is None:
            return self
        if check_connection(name) not in self._named:
            self._named[name] = QueueConnection(self._setup, self._loops, name)
        return self._named[name]

    async def migrate(self, connections: Iterable[str | None] | None = None) -> list[str]:
        """Create or upgrade what the connections and the failed store need; say what was done."""
        return await migrating.migrate(self._loops.get(), connections)

    @overload
    def job(
        self, function: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[Registration]
    ) -> JobFunction[P, R, Coroutine[Any, Any, R]]: ...
    @overload
    def job(
        self, function: Callable[P, R], /, **options: Unpack[Registration]
    ) -> JobFunction[P, R, R]: ...
    @overload
    def job(self, /, **options: Unpack[Registration]) -> _Decorator: ...
    def job(self, function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        """Register a handler: `@app.job`, or `@app.job(queue="mail", ...)`."""
        refuse_unknown(options, Registration.__optional_keys__)
        if function is None:
            return lambda function: self.job(function, **options)
        if not callable(function):
            raise TypeError('job() takes its options by keyword, as in @app.job(name="...")')
        name = options.pop("name", None) or getattr(function, "__name__", "")
        limit = options.pop("limit", None) or ()
        limits = limit if isinstance(limit, Sequence) else [limit]
        expression, timezone = options.pop("cron", None), options.pop("timezone", None)
        if expression is None and timezone is not None:
            raise ValueError(f"job {name} has a timezone, but no cron= to apply it to")
        cron = None if expression is None else Cron(expression, timezone)
        executor = options.pop("executor", None)
        definition = Definition(function, name, PushOptions(**options), limits, cron, executor)  # type: ignore[typeddict-item]
        self._setup.register(definition)
        return JobFunction(self._loops, definition)


def _check_factory(factory: F, setting: str) -> F:
    """A wrong one would otherwise show only later, by failing every job."""
    if not callable(factory) or isasyncgenfunction(factory) or iscoroutinefunction(factory):
        raise TypeError(
            f"{setting} takes a function that returns an async context manager, such as one "
            f"decorated with @asynccontextmanager, not {factory!r:.80}"
        )
    return factory
