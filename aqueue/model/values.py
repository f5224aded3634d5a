"""Store one value as JSON so that it comes back equal, or refuse it without quoting it."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect as shapes

from aqueue.model.annotations import (
    foreign_class,
    holds_sensitive,
    is_model,
    namespace_of,
    resolve,
    signature_of,
)
from aqueue.model.errors import PayloadTooLargeError, UndecodableJobError
from aqueue.model.sensitive import text_of

MAX_PAYLOAD = 4 * 1024 * 1024

_KIND = "(?:str|int|float|bool|null|array|object|bytes|uuid|decimal|date|time|datetime|duration)"
# The messages of msgspec that quote no value. Any other may, as may a user's validator.
_HARMLESS = re.compile(
    rf"(?:Expected `{_KIND}(?: \| {_KIND})*`"
    rf"(?:, got `{_KIND}`|(?: of length)? [<>]=? [-.\d]+| of length \d+| with \w+ timezone \w+)"
    r"|Object missing required field `\w+`|Invalid enum value|Invalid UUID|Invalid RFC3339 \w+ \w+)"
)
_PLACE = re.compile(r" - at `\$(?:\.\w+|\[\d+\]|\[\.\.\.\])+`$")


class _NoJsonFormError(TypeError):
    """Its text names a class and nothing else."""


def _to_json(value: Any) -> Any:
    if is_model(type(value)):
        return msgspec.Raw(value.model_dump_json(by_alias=False, round_trip=True, warnings=False))
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise _NoJsonFormError(f"{type(value).__name__} has no JSON form")


def _from_json(cls: Any, value: Any) -> Any:
    if is_model(cls):
        # From JSON, since a strict model takes a date as text only there.
        return cls.model_validate_json(to_json(value), by_name=True)
    return value if cls is object else cls(value)


to_json = msgspec.json.Encoder(enc_hook=_to_json).encode


def decoder_for(annotation: Any) -> Callable[[bytes | msgspec.Raw], Any]:
    return msgspec.json.Decoder(annotation, dec_hook=_from_json).decode


def within_limit(data: bytes, what: str) -> bytes:
    if len(data) > MAX_PAYLOAD:
        raise PayloadTooLargeError(
            f"{what}: {len(data):,} bytes of JSON is over the limit of {MAX_PAYLOAD:,}; "
            "store the data elsewhere and pass its key"
        )
    return data


class UndefinedNameError(TypeError):
    """An annotation names something that isn't defined, or not yet."""


class Resolved(NamedTuple):
    annotation: Any
    decode: Callable[[bytes | msgspec.Raw], Any]
    shape: shapes.Type
    sensitive: bool


class ValueCodec:
    """Stores values of one annotation. `what` names the value in errors.

    Errors are raised outside `except` blocks, so that no context quotes the value.
    """

    def __init__(self, annotation: Any, what: str, namespace: dict[str, Any] | None = None) -> None:
        self._annotation = annotation
        self._what = what
        self._namespace = {} if namespace is None else namespace
        self._resolved: Resolved | None = None

    def resolved(self) -> Resolved:
        """Read the annotation, once. Raises TypeError if no value of it can be stored."""
        if self._resolved is None:
            try:
                annotation = resolve(self._annotation, self._namespace)
                decode, shape = decoder_for(annotation), shapes.type_info(annotation)
                if (cls := foreign_class(shape)) is not None:
                    raise TypeError(f"{getattr(cls, '__name__', cls)} has no JSON form")
                self._resolved = Resolved(annotation, decode, shape, holds_sensitive(shape))
            except (NameError, AttributeError) as error:
                raise UndefinedNameError(
                    f"the annotation of {self._what} can't be resolved: {error}. Define or "
                    "import it at the top level of the module, outside `if TYPE_CHECKING`"
                ) from None
            except Exception as error:
                raise TypeError(f"{self._what} can't be stored: {error}") from None
        return self._resolved

    def encode(self, value: Any, what: str | None = None) -> bytes:
        """JSON that decodes to an equal value. Raises TypeError or ValueError if there is none."""
        decode = self.resolved().decode
        what = what or self._what
        data = _serialize(value, what)
        try:
            received = decode(data)
            if value == received or _comparable(value) == _comparable(received):
                return data
            refusal: Exception = ValueError(f"{what} {_change(value, received)}")
        except Exception as error:
            refusal = TypeError(f"{what} doesn't fit its annotation: {_reason(error)}")
        _refuse_non_finite(value, what)
        raise refusal

    def decode(self, data: bytes | msgspec.Raw, what: str | None = None) -> Any:
        """Rebuild a value. Raises UndecodableJobError."""
        try:
            resolved = self.resolved()
        except TypeError as error:
            raise UndecodableJobError(str(error)) from None
        try:
            return resolved.decode(data)
        except Exception as error:
            # Not even a plain value is quoted: it may have been sensitive when it was pushed.
            reason = _reason(error)
        raise UndecodableJobError(f"{what or self._what} doesn't fit its annotation: {reason}")


def result_codec(function: Callable[..., Any]) -> ValueCodec:
    """The codec of what `function` returns."""
    annotation = signature_of(function).return_annotation
    return ValueCodec(annotation, "the return value", namespace_of(function))


def encode_unannotated(value: Any, what: str) -> bytes:
    """JSON from which the right annotation would rebuild `value`."""
    data = _serialize(value, what)
    _refuse_non_finite(value, what)
    for part in _parts(value):
        if isinstance(part, msgspec.Raw):
            raise TypeError(f"{what} holds raw JSON; pass the decoded value")
        if isinstance(part, datetime | time) or is_model(type(part)):
            _codec_of_class(part.__class__).encode(part, what)
        elif isinstance(part, Mapping) and any(type(key) is not str for key in part):
            keys = msgspec.json.decode(to_json(dict.fromkeys(part)))
            if len(keys) < len(part):
                raise ValueError(f"{what} has keys that are the same in JSON")
    return data


@functools.lru_cache(maxsize=256)
def _codec_of_class(cls: Any) -> ValueCodec:
    return ValueCodec(cls, cls.__name__)


def _serialize(value: Any, what: str) -> bytes:
    try:
        data = to_json(value)
    except Exception as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        refusal = kind(f"{what} can't be stored: {_reason(error)}")
    else:
        return within_limit(data, what)
    raise refusal


def _reason(error: Exception) -> str:
    """Why a value was refused, in words that don't quote it."""
    text = text_of(error)
    if isinstance(error, _NoJsonFormError):
        return text
    if isinstance(error, RecursionError):
        return "it is nested too deeply, or contains itself"
    if isinstance(error, UnicodeError):
        return "it holds text that isn't valid Unicode"
    if text.startswith("Exceeds the limit"):
        return "it holds an integer with too many digits"
    if not isinstance(error, msgspec.ValidationError):
        return f"converting it raised {type(error).__name__}"
    # With a cause, the text is a validator's own.
    harmless = None if error.__cause__ else _HARMLESS.match(text)
    place = _PLACE.search(text[-200:])
    return (harmless[0] if harmless else _invalid(error.__cause__)) + (place[0] if place else "")


def _invalid(cause: Any) -> str:
    if type(cause).__module__.startswith("pydantic_core") and hasattr(cause, "errors"):
        first = cause.errors()[0]
        # The location of any other fault may hold the key of a mapping.
        field = f" {first['loc'][-1]!r}" if first["type"] == "missing" else ""
        return f"{cause.title} failed validation ({first['type']}{field})"
    return "it failed validation"


def _refuse_non_finite(value: Any, what: str) -> None:
    for part in _parts(value):
        if (isinstance(part, float) and not math.isfinite(part)) or (
            isinstance(part, Decimal) and part.is_nan()
        ):
            raise ValueError(f"{what} holds NaN or an infinity, which JSON can't store")


def _fields(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, a Struct or a pydantic model."""
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if is_model(type(value)):
        return {**dict(value), **(value.__pydantic_private__ or {})}
    if hasattr(value, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name, None) for field in value.__attrs_attrs__}
    return None


def _children(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    return list((_fields(value) or {}).values())


def _parts(value: Any) -> Iterator[Any]:
    """`value` and all within it, except plain strings and integers."""
    seen: set[int] = set()
    waiting = [value]
    while waiting:
        part = waiting.pop()
        if type(part) not in (str, int) and id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += _children(part)


def _comparable(value: Any) -> Any:
    """`value` in a form for which `==` compares content, in the two cases where it doesn't.

    A class may compare by identity. And a time in an hour that its zone repeats or skips is
    unequal to every time in another zone, even to the same instant at the same offset.
    """
    if isinstance(value, datetime):
        return datetime, value.replace(tzinfo=None), value.utcoffset()
    if isinstance(value, list):
        return list, *map(_comparable, value)
    if isinstance(value, tuple):
        return tuple, *map(_comparable, value)
    if isinstance(value, set | frozenset):
        return set, len(value), frozenset(map(_comparable, value))
    if isinstance(value, Mapping):
        return {_comparable(key): _comparable(item) for key, item in value.items()}
    if (fields := _fields(value)) is not None:
        return type(value), tuple(fields), *map(_comparable, fields.values())
    return value


def _change(sent: Any, received: Any) -> str:
    """Name the first type that storing would change."""
    pairs = [(sent, received)]
    while pairs:
        sent, received = pairs.pop()
        if type(sent) is type(received):
            before, after = _children(sent), _children(received)
            if len(before) == len(after) and not isinstance(sent, set | frozenset):
                pairs += zip(reversed(before), reversed(after), strict=True)
        elif sent != received:
            return (
                f"would not arrive as it is: {type(sent).__name__} would become "
                f"{type(received).__name__}. Annotate it with its exact type, or convert it"
            )
    return "would not arrive as it is: its JSON gives back a different value"
