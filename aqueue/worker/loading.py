"""Finds the `JobQueue` that a command was pointed at."""

import sys
import traceback
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

from aqueue.app.queue import JobQueue
from aqueue.model.errors import ConfigurationError
from aqueue.model.text import describe
from aqueue.worker.usage import nearest


def load_app(path: str) -> JobQueue[Any]:
    """Import `myapp.jobs[:app]`, also from the current directory. `myapp/jobs.py` works too."""
    module_name, _, attribute = path.strip().partition(":")
    if module_name.endswith(".py") or "/" in module_name:
        module_name = ".".join(Path(module_name.removesuffix(".py")).parts)
    if not all(module_name.split(".")) or "/" in path.partition(":")[2] or "/" in module_name:
        # Not repeated, because a URL given by mistake may hold a password.
        raise ConfigurationError("name the app by its module, as in myapp.jobs or myapp.jobs:app")
    module = _import(module_name)
    apps = _apps(module)
    if not attribute and len(set(apps.values())) == 1:
        return next(iter(apps.values()))
    attribute = attribute or "app"
    hint = _app_hint(module)
    if not hasattr(module, attribute):
        raise ConfigurationError(f"{module_name} has no JobQueue named {attribute}{hint}")
    app = getattr(module, attribute)
    if not isinstance(app, JobQueue):
        raise ConfigurationError(
            f"{module_name}:{attribute} is a {type(app).__name__}, not a JobQueue{hint}"
        )
    return app


def _apps(module: ModuleType) -> dict[str, JobQueue[Any]]:
    return {name: each for name, each in vars(module).items() if isinstance(each, JobQueue)}


def _app_hint(module: ModuleType) -> str:
    if apps := _apps(module):
        return f"; try {' or '.join(f'{module.__name__}:{name}' for name in apps)}"
    return "; it is a package, so name the module in it" if hasattr(module, "__path__") else ""


def _module_hint(missing: str, folder: str) -> str:
    parent, dot, typed = missing.rpartition(".")
    if parent in sys.modules and typed in _apps(sys.modules[parent]):
        return f"; try {parent}:{typed}"
    places = getattr(sys.modules.get(parent), "__path__", []) if parent else [folder]
    near = nearest(typed, (each.name for each in iter_modules(places)))
    return f"; did you mean {parent}{dot}{near}?" if near else ""


def _import(name: str) -> ModuleType:
    here = str(Path.cwd())
    if here not in sys.path:
        sys.path.insert(0, here)
    try:
        return import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            hint = _module_hint(str(error.name), here)
            raise ConfigurationError(
                f"there is no module named {error.name}, in {here} or installed{hint}"
            ) from None
        exception, message = describe(error)
        raise ConfigurationError(
            f"importing {name} failed{_place(error, here)}: {exception}: {message}"
        ) from error


def _place(error: Exception, folder: str) -> str:
    """The last line that ran in the user's own files. A syntax error names its place itself."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)[1:]
        if not frame.filename.startswith("<") and "importlib" not in Path(frame.filename).parts
    ]
    own = [
        frame
        for frame in frames
        if frame.filename.startswith(folder) and "site-packages" not in frame.filename
    ]
    if not frames or isinstance(error, SyntaxError):
        return ""
    frame = own[-1] if own else frames[0]
    return f" at {frame.filename.removeprefix(f'{folder}/')}:{frame.lineno}"
