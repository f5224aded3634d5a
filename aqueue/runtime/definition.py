"""A registered job: its handler, and all that is worked out once at registration."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from aqueue.model.codec import ArgumentCodec, load_args, result_codec
from aqueue.model.cron import Cron
from aqueue.model.limits import Limit
from aqueue.model.names import check_name
from aqueue.model.options import PushOptions, make_plan, unpack_options
from aqueue.model.values import to_json
from aqueue.runtime.processes.locating import locate


class Definition:
    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        options: PushOptions,
        limits: Sequence[Limit] = (),
        cron: Cron | None = None,
        executor: str | None = None,
    ) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"job {name} is a generator, so calling it would run none of its code")
        self.function = function
        self.name = check_name(name)
        self.options = options
        self.plan = make_plan(name, options)
        self.timeout = unpack_options(self.plan.options).timeout
        self.is_async = inspect.iscoroutinefunction(function)
        if executor not in (None, "thread", "process"):
            raise ValueError(f"executor must be 'thread' or 'process', not {executor!r:.80}")
        if executor == "thread" and self.is_async:
            raise TypeError(f"job {name} can't run in a thread: it is an `async def`")
        #: Set if the handler runs in a child process.
        self.location = locate(function, name) if executor == "process" else None
        self.codec = ArgumentCodec(function, name)
        self.results = result_codec(function)
        for limit in limits:
            if not isinstance(limit, Limit):
                raise TypeError(
                    "limit takes a Limit, such as Limit(concurrent=2), or a list of them"
                )
            if limit.key is not None and limit.key not in self.codec.parameters:
                raise ValueError(
                    f"the limit's key {limit.key!r} is not a parameter of {name}, which has: "
                    f"{', '.join(self.codec.parameters) or 'none'}"
                )
        self.rules = [rule for limit in limits for rule in limit.rules(name)]
        # As they would be stored, so that passing the default gives the same key as leaving it out.
        keyed = {limit.key for limit in limits}
        self._key_defaults = {
            key: _as_stored(value) for key, value in self.codec.defaults.items() if key in keyed
        }
        self.cron = cron
        required = [each for each in self.codec.parameters if each not in self.codec.defaults]
        if cron is not None and required:
            raise TypeError(
                f"a cron job is pushed with no arguments, but {name} requires "
                f"{', '.join(required)}; give each a default"
            )

    def gate_keys(self, args: bytes) -> list[str]:
        arguments = self._key_defaults | load_args(args)
        return list({rule.gate_key(arguments): None for rule in self.rules})


def _as_stored(default: Any) -> Any:
    try:
        return load_args(to_json({"default": default}))["default"]
    except (TypeError, ValueError):  # Such as a sentinel, which no push can pass.
        return None
