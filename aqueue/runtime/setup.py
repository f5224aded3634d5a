"""All that an application declares. It belongs to no event loop, and holds no connection."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from aqueue.model.codec import redact_all
from aqueue.model.errors import ConfigurationError
from aqueue.model.limits import Rule
from aqueue.model.names import DEFAULT_QUEUE
from aqueue.runtime.attempt import Attempt, RunningJob
from aqueue.runtime.definition import Definition
from aqueue.runtime.listeners import Listeners
from aqueue.runtime.settings import Settings

Middleware = Callable[[RunningJob], AbstractAsyncContextManager[Any]]
Lifespan = Callable[[], AbstractAsyncContextManager[Any]]

# So that each of two workers in one process shows its own handlers its own state.
_entered: ContextVar[tuple["Setup", Any] | None] = ContextVar("aqueue_state", default=None)


@dataclass(eq=False, repr=False)
class Setup:
    settings: Settings
    listeners: Listeners
    middleware: list[Middleware]
    lifespan: Lifespan | None
    lease: float
    keep_completed: bool
    retention: float | None
    create_tables: bool
    definitions: dict[str, Definition] = field(default_factory=dict)
    rules: dict[str, Rule] = field(default_factory=dict)
    #: One for each worker in this process. Called from any thread with a connection and a queue.
    wakers: list[Callable[[str | None, str], None]] = field(default_factory=list)
    states: list[Any] = field(default_factory=list)
    #: Told of a connection's outcomes once they are stored, a batch at a time.
    meter: Callable[[str | None, Sequence[Attempt]], None] | None = None
    #: Given a `Pusher`, returns the one to use in its place.
    wrap_pusher: Callable[[Any], Any] | None = None

    def register(self, definition: Definition) -> None:
        if (other := self.definitions.get(definition.name)) is not None:
            raise ValueError(
                f"two jobs are named {definition.name}, in {other.function.__module__} and "
                f"{definition.function.__module__}; give one another name="
            )
        sizes = {identity: rule.size for identity, rule in self.rules.items()}
        for rule in definition.rules:
            if (size := sizes.setdefault(rule.identity, rule.size)) != rule.size:
                raise ValueError(
                    f"a limit of {definition.name} allows {rule.size}, but shares its budget with "
                    f"one that allows {size}"
                )
        self.definitions[definition.name] = definition
        self.rules.update((rule.identity, rule) for rule in definition.rules)

    def queues(self) -> list[str]:
        """What is served when nobody says."""
        named = (definition.plan.queue for definition in self.definitions.values())
        return list(dict.fromkeys([DEFAULT_QUEUE, *named]))

    def queues_on(self, connection: str | None) -> list[str]:
        """Those of `queues` that jobs go to on `connection`, unless a push says otherwise."""
        own = (d for d in self.definitions.values() if d.options.get("connection") == connection)
        return list(dict.fromkeys([DEFAULT_QUEUE, *(each.plan.queue for each in own)]))

    def redact(self, name: str, args: bytes) -> dict[str, Any]:
        definition = self.definitions.get(name)
        return redact_all(args) if definition is None else definition.codec.redact(args)

    def wake_workers(self, connection: str | None, queues: Sequence[str] | set[str]) -> None:
        for waker in tuple(self.wakers):
            for queue in queues:
                waker(connection, queue)

    def state(self) -> Any:
        entered = _entered.get()
        if entered is not None and entered[0] is self:
            return entered[1]
        if not self.states:
            raise ConfigurationError(
                "app.state exists only while jobs are being run, and needs JobQueue(lifespan=...)"
            )
        return self.states[-1]

    def running(self, *, reuse: bool = False) -> AbstractAsyncContextManager[None]:
        """Enter the lifespan, unless there is none or, with `reuse`, the caller is inside it.

        One that another task entered is never shared: that task may leave it at any time.
        """
        entered = _entered.get()
        if self.lifespan is None or (reuse and entered is not None and entered[0] is self):
            return nullcontext()
        return self._enter(self.lifespan)

    @asynccontextmanager
    async def _enter(self, lifespan: Lifespan) -> AsyncIterator[None]:
        async with lifespan() as state:
            token = _entered.set((self, state))
            self.states.append(state)
            try:
                yield
            finally:
                del self.states[[each is state for each in self.states].index(True)]
                _entered.reset(token)
