"""Read annotations: resolve them, and find the types and the `Sensitive` marks within."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

import msgspec
from msgspec import inspect as shapes

from aqueue.model.sensitive import MARK

ANYTHING = shapes.AnyType()
_ANY_SECRET = shapes.Metadata(ANYTHING, extra={MARK: True})


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """The signature, with names that aren't defined yet left unresolved."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def namespace_of(function: Any) -> dict[str, Any]:
    """The globals in which the function's annotations were written."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return namespace_of(function.func)
    if hasattr(function, "__globals__"):
        return typing.cast(dict[str, Any], function.__globals__)
    return getattr(inspect.getmodule(function), "__dict__", {})


def resolve(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Evaluate forward references. Raises NameError while one is undefined."""
    if annotation is inspect.Parameter.empty or annotation is object:
        return Any
    holder = SimpleNamespace(__annotations__={"value": annotation})
    # With locals of their own, references skip a cache that all modules share.
    return typing.get_type_hints(holder, namespace, {}, include_extras=True)["value"]


def is_model(cls: Any) -> bool:
    """Whether this is a pydantic model. There is none unless the user imported pydantic."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and isinstance(cls, type) and issubclass(cls, base)


def is_marked(shape: shapes.Type) -> bool:
    return isinstance(shape, shapes.Metadata) and MARK in (shape.extra or ())


def holds_sensitive(shape: shapes.Type) -> bool:
    return any(map(is_marked, _within(shape, open_models=True)))


def foreign_class(shape: shapes.Type) -> Any:
    """A class within `shape` that can't be rebuilt from JSON, if there is one."""
    for part in _within(shape, open_models=False):
        if isinstance(part, shapes.CustomType):
            cls = part.cls
            is_path = isinstance(cls, type) and issubclass(cls, PurePath)
            if not (cls is object or is_path or is_model(cls)):
                return cls
    return None


def _within(shape: shapes.Type, *, open_models: bool) -> Iterator[shapes.Type]:
    seen: set[int] = set()
    waiting: list[Any] = [shape]
    while waiting:
        part = waiting.pop()
        if isinstance(part, tuple):
            waiting += part
        elif isinstance(part, shapes.Field):
            waiting.append(part.type)
        elif isinstance(part, shapes.Type) and id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += msgspec.structs.astuple(part)
            if open_models and isinstance(part, shapes.CustomType) and is_model(part.cls):
                waiting.append(model_shape(part.cls))


@functools.cache
def model_shape(model: Any) -> shapes.Type:
    """A pydantic model, described as msgspec describes a dataclass."""
    if model.model_rebuild(raise_errors=False) is False:
        raise NameError(f"{model.__name__} is not fully defined")
    fields = tuple(
        shapes.Field(name, name, _field_shape(field.rebuild_annotation()))
        for name, field in model.model_fields.items()
    )
    return fields[0].type if model.__pydantic_root_model__ else shapes.DataclassType(model, fields)


def _field_shape(annotation: Any) -> shapes.Type:
    try:
        shape = shapes.type_info(annotation)
        if foreign_class(shape) is None:
            return shape
    except (TypeError, ValueError, NameError, RecursionError):
        pass
    # Only pydantic knows this type's JSON, so a mark anywhere within hides all of it.
    return _ANY_SECRET if _mentions_mark(annotation, set()) else ANYTHING


def _mentions_mark(annotation: Any, seen: set[Any]) -> bool:
    if isinstance(annotation, msgspec.Meta):
        return MARK in (annotation.extra or ())
    parts = [*typing.get_args(annotation)]
    if (origin := typing.get_origin(annotation)) is not None:
        parts.append(origin)
    elif isinstance(annotation, type) or hasattr(annotation, "__value__"):
        if annotation not in seen:
            seen.add(annotation)
            try:
                parts += _definition(annotation)
            except NameError:
                return True  # What can't be read may be sensitive.
    elif isinstance(annotation, typing.NewType):
        parts.append(annotation.__supertype__)
    return any(_mentions_mark(part, seen) for part in parts)


def _definition(named: Any) -> Iterable[Any]:
    """The annotations that a class or a type alias is made of."""
    if not isinstance(named, type):
        return [named.__value__]
    if is_model(named):
        fields = typing.cast(Any, named).model_fields
        return [field.rebuild_annotation() for field in fields.values()]
    records = ("__dataclass_fields__", "__attrs_attrs__", "__total__", "_fields")
    if not any(hasattr(named, sign) for sign in records):
        return []
    hints = typing.get_type_hints(named, include_extras=True)
    return [*hints.values(), *getattr(named, "__orig_bases__", ())]
