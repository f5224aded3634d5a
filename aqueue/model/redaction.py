"""Walk stored JSON beside its annotation, to hide or to collect what is sensitive."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from typing import Any
from uuid import UUID

import msgspec
from msgspec import inspect as shapes

from aqueue.model.annotations import ANYTHING, is_marked, is_model, model_shape
from aqueue.model.sensitive import REDACTED

# A JSON value and the shapes it may have: several in a union, none if it is unexpected.
Part = tuple[Any, list[shapes.Type]]

_MAPPINGS = (shapes.DictType, getattr(shapes, "FrozenDictType", shapes.DictType))
_RECORDS = (shapes.StructType, shapes.DataclassType, shapes.TypedDictType, shapes.NamedTupleType)
_CONTAINERS = (*_MAPPINGS, *_RECORDS, shapes.CollectionType, shapes.TupleType)
# Types that a handler prints differently from their JSON.
_REBUILT: dict[type, type] = {
    shapes.BytesType: bytes,
    shapes.ByteArrayType: bytes,
    shapes.MemoryViewType: bytes,
    shapes.DateTimeType: datetime,
    shapes.DateType: date,
    shapes.TimeType: time,
    shapes.TimeDeltaType: timedelta,
    shapes.UUIDType: UUID,
    shapes.FloatType: float,
}


def hide(value: Any, shape: shapes.Type, hidden: list[Part]) -> Any:
    """`value` with its sensitive and unexpected parts replaced, and added to `hidden`."""
    try:
        return _hide(value, [shape], hidden)
    except RecursionError:
        hidden.append((value, [shape]))
        return REDACTED


def _hide(value: Any, possible: list[shapes.Type], hidden: list[Part]) -> Any:
    options, marked = _options(possible)
    if value is None and any(isinstance(option, shapes.NoneType) for option in options):
        return None
    if not marked and options == [ANYTHING]:
        return value
    if marked or not any(_admits(option, value) for option in options):
        hidden.append((value, options))
        return REDACTED
    if isinstance(value, list):
        return [_hide(item, _item(options, index), hidden) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    keys = _keys(options)
    shown: dict[str, Any] = {}
    for key, item in value.items():
        name = _hide(key, keys, hidden) if keys else key
        if name in shown:  # Hidden keys would overwrite each other.
            name = f"{name} {len(shown) + 1}"
        shown[name] = _hide(item, _member(options, key), hidden)
    return shown


def leaves(hidden: list[Part]) -> Iterator[Any]:
    """Each single value within the hidden parts, as stored and as a handler gets it."""
    waiting = list(hidden)
    while waiting:
        value, possible = waiting.pop()
        options, _ = _options(possible)
        if isinstance(value, list):
            waiting += ((item, _item(options, index)) for index, item in enumerate(value))
        elif isinstance(value, dict):
            waiting += ((item, _member(options, key)) for key, item in value.items())
            # The names of fields are in the code, but the keys of a mapping are data.
            if (keys := _keys(options)) or not options:
                waiting += ((key, keys) for key in value)
        else:
            yield value
            for option in options:
                cls = option.cls if isinstance(option, shapes.EnumType) else None
                if cls := cls or _REBUILT.get(type(option)):
                    with suppress(Exception):
                        yield msgspec.convert(value, cls, strict=False)


def _options(possible: list[shapes.Type]) -> tuple[list[shapes.Type], bool]:
    """Open unions, marks and models. Also say whether any was marked as sensitive."""
    options: list[shapes.Type] = []
    marked = False
    seen: set[int] = set()
    waiting = list(possible)
    while waiting:
        shape = waiting.pop()
        if id(shape) in seen:
            continue
        seen.add(id(shape))
        if isinstance(shape, shapes.Metadata):
            marked = marked or is_marked(shape)
            waiting.append(shape.type)
        elif isinstance(shape, shapes.UnionType):
            waiting += shape.types
        elif isinstance(shape, shapes.CustomType):
            waiting.append(model_shape(shape.cls) if is_model(shape.cls) else ANYTHING)
        else:
            options.append(ANYTHING if isinstance(shape, shapes.RawType) else shape)
    return options, marked


def _admits(shape: shapes.Type, value: Any) -> bool:
    return shape == ANYTHING or isinstance(shape, _CONTAINERS) == isinstance(value, list | dict)


def _item(options: list[shapes.Type], index: int) -> list[shapes.Type]:
    """The shapes that an array may have at `index`."""
    found: list[shapes.Type] = []
    for shape in options:
        if isinstance(shape, shapes.AnyType):
            found.append(shape)
        elif isinstance(shape, shapes.CollectionType):
            found.append(shape.item_type)
        elif isinstance(shape, shapes.TupleType):
            found += shape.item_types[index : index + 1]
        elif isinstance(shape, shapes.NamedTupleType) or getattr(shape, "array_like", False):
            tag = [] if getattr(shape, "tag", None) is None else [ANYTHING]
            fields = [field.type for field in shape.fields]  # type: ignore[attr-defined]
            found += [*tag, *fields][index : index + 1]
    return found


def _member(options: list[shapes.Type], key: str) -> list[shapes.Type]:
    """The shapes that an object may have under `key`."""
    found: list[shapes.Type] = []
    for shape in options:
        if isinstance(shape, shapes.AnyType) or key == getattr(shape, "tag_field", None):
            found.append(ANYTHING)
        elif isinstance(shape, _MAPPINGS):
            found.append(shape.value_type)
        elif isinstance(shape, _RECORDS):
            found += (field.type for field in shape.fields if field.encode_name == key)
    return found


def _keys(options: list[shapes.Type]) -> list[shapes.Type]:
    """The shapes that an object's keys may have. Empty for a record."""
    found = [shape.key_type for shape in options if isinstance(shape, _MAPPINGS)]
    return [*found, ANYTHING] if ANYTHING in options else found
