"""Hooks into the life of each job."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from aqueue.model.errors import AqueueError
from aqueue.model.sensitive import attach
from aqueue.runtime.attempt import RunningJob

_Hook = Callable[..., Awaitable[None] | None]


class Listener:
    """Override any of these, with `def` or `async def`.

    An exception reaches the caller, or stops the worker once it has drained. It fails no job.
    """

    def on_claimed(self, job: RunningJob) -> Awaitable[None] | None:
        """After the job is decoded, before its handler. Not called for a manual `claim`."""

    def on_completed(self, job: RunningJob) -> Awaitable[None] | None:
        """After the completion is stored."""

    def on_failed(
        self, job: RunningJob, error: BaseException, permanent: bool
    ) -> Awaitable[None] | None:
        """After the failed attempt is stored. `permanent` covers expiry."""

    def on_released(self, job: RunningJob) -> Awaitable[None] | None:
        """After a snooze, a hand-back or a cancel."""

    def on_failed_permanently(self, job: RunningJob, failed_job_id: str) -> Awaitable[None] | None:
        """After the job is recorded and the backend has deleted it."""

    def on_reclaimed(self, requeued: int, failed: int) -> Awaitable[None] | None:
        """After abandoned attempts were recovered. `failed` includes the expired ones."""


class Listeners:
    """The methods that are overridden, by event, so that an event nobody hears costs nothing."""

    def __init__(self, listeners: Iterable[Listener]) -> None:
        self.hooks: dict[str, list[_Hook]] = {}
        for listener in listeners:
            self.add(listener)

    @property
    def any_async(self) -> bool:
        return any(iscoroutinefunction(hook) for hooks in self.hooks.values() for hook in hooks)

    def add(self, listener: Listener) -> None:
        if not isinstance(listener, Listener):
            raise TypeError(f"a listener is an instance of aqueue.Listener, not {listener!r:.80}")
        for name, default in vars(Listener).items():
            hook = getattr(listener, name)
            if name.startswith("on_") and getattr(hook, "__func__", None) is not default:
                self.hooks[name] = [*self.hooks.get(name, ()), hook]

    def remove(self, listener: Listener) -> None:
        self.hooks = {
            name: kept
            for name, hooks in self.hooks.items()
            if (kept := [hook for hook in hooks if hook != getattr(listener, name)])
        }

    async def call(self, name: str, on_error: Callable[[BaseException], None], *args: Any) -> None:
        for hook in self.hooks.get(name, ()):
            try:
                result = hook(*args)
                if result is not None and isawaitable(result):
                    await result
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) is not None and task.cancelling():
                    raise
                on_error(AqueueError(f"a listener's {name} raised CancelledError"))
            except (Exception, SystemExit) as error:
                if isinstance(args[0], RunningJob):
                    attach(error, args[0]._attempt.secrets)
                on_error(error)
