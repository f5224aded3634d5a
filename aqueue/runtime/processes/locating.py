"""A child process finds a handler by importing it. This is both sides of that."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from msgspec import Struct

from aqueue.model.errors import ConfigurationError, UnsupportedError

# Not `__main__`, so that the script's guarded part doesn't run. This is the name that it has in
# the children of `multiprocessing`, which can thus start a worker or be started by a handler.
_SCRIPT_NAME = "__mp_main__"
_loading_script: list[str] = []


class Location(Struct, frozen=True):
    module: str
    qualname: str
    #: The module's file, if it is the script that was run, which has no name to import it by.
    script: str | None = None


def locate(function: Callable[..., Any], name: str) -> Location:
    """Where a child finds the handler that is being registered. Raises if it couldn't."""
    if os.name != "posix":
        raise UnsupportedError('executor="process" needs Linux, macOS or another Unix')
    if (obstacle := _obstacle(function)) is not None:
        raise TypeError(f"job {name} can't run in a process: {obstacle}")
    if function.__module__ not in ("__main__", _SCRIPT_NAME):
        return Location(function.__module__, function.__qualname__)
    main = sys.modules[function.__module__]
    if main.__spec__ is not None and main.__spec__.name != "__main__":  # `python -m`
        return Location(main.__spec__.name, function.__qualname__, "")
    return Location(_SCRIPT_NAME, function.__qualname__, os.path.realpath(str(main.__file__)))


def _obstacle(function: Callable[..., Any]) -> str | None:
    move = "define it with `def` at the top level of a module"
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        inspect.unwrap(function)
    ):
        return "it is an `async def`; make it a `def`"
    if not inspect.isfunction(function):
        return f"it is a {type(function).__name__}, which a child can't import; {move}"
    if "<" in function.__qualname__:
        kind = "lambda" if function.__name__ == "<lambda>" else "local function"
        return f"it is a {kind}, which a child can't import; {move}"
    module = sys.modules.get(function.__module__)
    if getattr(module, "__file__", "<").startswith("<"):
        return f"it was not loaded from a file; {move}"
    if function is not _look_up(module, function.__qualname__) is inspect.unwrap(function):
        return "a child would import it without its wrapper; apply that as a decorator"
    return None


def check_still_there(function: Callable[..., Any], name: str) -> None:
    """Only once its module has run to the end does it show which function kept the name."""
    found = _look_up(sys.modules.get(function.__module__), function.__qualname__)
    if found is not function:
        raise ConfigurationError(
            f"job {name} can't run in a process: {function.__module__}.{function.__qualname__} "
            "is something else by now; give it a name of its own, and put @app.job outermost"
        )


def load(location: Location) -> Any:
    """In a child: import the handler."""
    # By its file, because importing `multiprocessing` gives the script's name to the bare child.
    if location.script is not None and not hasattr(sys.modules.get(location.module), "__file__"):
        _load_script(location.module, location.script)
    handler = _look_up(importlib.import_module(location.module), location.qualname)
    if handler is None:
        raise ConfigurationError(
            f"importing its module doesn't define {location.qualname}, so it can't run in a process"
        )
    return handler


def refuse_while_loading_script() -> None:
    """Or each child would push the script's jobs again, and start a worker of its own."""
    if _loading_script:
        raise ConfigurationError(
            f"{_loading_script[0]} uses the queue when it is imported, as a child process must "
            'import it; put that part under `if __name__ == "__main__":`'
        )


def _load_script(name: str, path: str) -> None:
    _loading_script.append(path or name)
    try:
        if not path:
            importlib.import_module(name)
            return
        script = sys.modules[name] = sys.modules["__main__"] = ModuleType(name)
        script.__file__ = path  # And no spec, like any script, or it would be imported by name.
        SourceFileLoader(name, path).exec_module(script)
    finally:
        _loading_script.clear()


def _look_up(module: object, qualname: str) -> Any:
    found = module
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return getattr(found, "_function", found)  # `@app.job` leaves a `JobFunction` in its place.
