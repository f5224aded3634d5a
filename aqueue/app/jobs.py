"""What `@app.job` returns, and what pushing it returns."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, Unpack

from msgspec import Struct, structs

from aqueue.model.codec import ValueCodec
from aqueue.model.durations import Duration, to_seconds
from aqueue.model.errors import JobNotFoundError
from aqueue.model.ids import new_job_id, normal_id
from aqueue.model.job import Job, Plan
from aqueue.model.options import PushOptions, make_plan, override
from aqueue.runtime.definition import Definition
from aqueue.runtime.loops import PerLoop
from aqueue.support.background import Caller, Lent

P = ParamSpec("P")
#: What the handler returns, once awaited.
R = TypeVar("R", covariant=True)
#: What calling the handler returns: R, or a coroutine.
C = TypeVar("C")

_UNTYPED = ValueCodec(Any, "the result")


class Route(Struct, eq=False):
    """Where jobs go and with which options: all that pushes made alike have in common."""

    loops: PerLoop
    connection: str | None
    plan: Plan
    #: None for a job that is pushed by name, without its code.
    definition: Definition | None
    tx: object = None

    async def push(self, args: bytes) -> "JobRef[Any]":
        job = Job(new_job_id(), args, self.plan)
        job_id = await self.loops.get().pusher(self.connection).push(job, self.tx)
        return JobRef(job_id, job_id != job.id, self)

    def push_sync(self, args: bytes) -> "JobRef[Any]":
        caller = Caller()
        route = self if self.tx is None else structs.replace(self, tx=Lent(self.tx, caller))
        return caller.wait_for(lambda: route.push(args))


def make_route(
    loops: PerLoop, name: str, definition: Definition | None, options: PushOptions
) -> Route:
    plan = make_plan(name, options)
    return Route(loops, options.get("connection"), plan, definition, options.get("tx"))


class JobRef(Generic[R]):
    """A handle on a pushed job."""

    __slots__ = ("_route", "duplicate", "id")

    def __init__(self, job_id: str, duplicate: bool, route: Route) -> None:
        self.id = job_id
        #: Nothing was pushed: this is the job that already had the unique key.
        self.duplicate = duplicate
        self._route = route

    def __repr__(self) -> str:
        return f"JobRef(id={self.id!r}, name={self._route.plan.name!r}, duplicate={self.duplicate})"

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job, and return what its handler returned.

        Raises `JobFailedError` if it ends without a result, `JobNotFoundError` once it is gone,
        and `ResultTimeoutError`, a `TimeoutError`, after `timeout`.
        """
        route = self._route
        seconds = None if timeout is None else to_seconds(timeout, "timeout")
        packed = await route.loops.get().results(route.connection).wait(self.id, seconds)
        codec = _UNTYPED if route.definition is None else route.definition.results
        result: R = None if packed is None else codec.decode(packed)  # type: ignore[assignment]
        return result

    async def cancel(self) -> bool:
        """Stop a waiting or running job. False if it had already finished, or is gone."""
        connection = self._route.loops.get().connection(self._route.connection)
        return await connection.call(connection.require("cancelling").cancel, self.id)


class PreparedJob(Generic[R]):
    """A job with its arguments checked and packed, for `push_many`."""

    __slots__ = ("_args", "_route")

    def __init__(self, args: bytes, route: Route) -> None:
        self._args = args
        self._route = route

    def __repr__(self) -> str:
        return f"PreparedJob(name={self._route.plan.name!r})"


class JobPusher(Generic[P, R]):
    """A job with some options set. It can be pushed, but not called."""

    def __init__(self, loops: PerLoop, definition: Definition, options: PushOptions) -> None:
        self._definition = definition
        self._options = options
        self._route = make_route(loops, definition.name, definition, options)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @property
    def name(self) -> str:
        return self._definition.name

    def using(self, **options: Unpack[PushOptions]) -> "JobPusher[P, R]":
        return JobPusher(self._route.loops, self._definition, override(self._options, options))

    async def push(self, /, *args: P.args, **kwargs: P.kwargs) -> JobRef[R]:
        """Returns once the job is durable."""
        return await self._route.push(self._definition.codec.encode(args, kwargs))

    def push_sync(self, /, *args: P.args, **kwargs: P.kwargs) -> JobRef[R]:
        """`push` for code that isn't async: blocks this thread until the job is durable."""
        return self._route.push_sync(self._definition.codec.encode(args, kwargs))

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> PreparedJob[R]:
        return PreparedJob(self._definition.codec.encode(args, kwargs), self._route)

    def ref(self, job_id: str) -> JobRef[R]:
        """A handle on a job of this kind that any process pushed."""
        if (normal := normal_id(job_id)) is None:
            raise JobNotFoundError(f"{job_id!r:.80} is not a job's id, which is 32 hex characters")
        return JobRef(normal, False, self._route)


class JobFunction(JobPusher[P, R], Generic[P, R, C]):
    """A registered job. Calling it just calls the function."""

    def __init__(self, loops: PerLoop, definition: Definition) -> None:
        self._function: Callable[P, C] = definition.function
        update_wrapper(self, definition.function, updated=())
        super().__init__(loops, definition, definition.options)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> C:
        return self._function(*args, **kwargs)
