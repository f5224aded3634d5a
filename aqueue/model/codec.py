"""Store a job's arguments as a JSON object by parameter name, and rebuild them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import Parameter
from typing import Any

import msgspec

from aqueue.model.annotations import namespace_of, signature_of
from aqueue.model.errors import UndecodableJobError
from aqueue.model.redaction import Part, hide, leaves
from aqueue.model.sensitive import NO_SECRETS, REDACTED, Secrets
from aqueue.model.values import (
    MAX_PAYLOAD,
    UndefinedNameError,
    ValueCodec,
    decoder_for,
    encode_unannotated,
    result_codec,
    to_json,
    within_limit,
)

__all__ = [
    "MAX_PAYLOAD",
    "ArgumentCodec",
    "ValueCodec",
    "encode_untyped",
    "load_args",
    "redact_all",
    "result_codec",
]

_NOT_PASSED = object()
_SCALARS = frozenset({str, int, float, bool, type(None)})
_split_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_load_object = msgspec.json.Decoder(dict[str, Any], float_hook=float).decode


class ArgumentCodec:
    """The stored form of one function's arguments.

    The usual call goes through one Struct, which binds, encodes, decodes and compares in C.
    Whatever that doesn't settle is done again parameter by parameter, which also finds the
    one to blame.
    """

    encode: Callable[[tuple[Any, ...], dict[str, Any]], bytes]
    """JSON that decodes to equal arguments. Raises TypeError or ValueError if there is none."""
    decode: Callable[[bytes], dict[str, Any]]
    """Keyword arguments for the function. Raises UndecodableJobError."""

    def __init__(self, function: Callable[..., Any], job_name: str) -> None:
        self._job_name = job_name
        self._signature = signature_of(function)
        self._codecs: dict[str, ValueCodec] = {}
        self._extra: ValueCodec | None = None  # For **kwargs.
        self.defaults: dict[str, Any] = {}
        namespace = namespace_of(function)
        for name, parameter in self._signature.parameters.items():
            what = f"parameter {name!r} of job {job_name!r}"
            if parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.POSITIONAL_ONLY):
                raise TypeError(
                    f"{what} is {parameter.kind.description}, but arguments are stored and "
                    "passed by name; make it an ordinary parameter"
                )
            codec = ValueCodec(parameter.annotation, what, namespace)
            with suppress(UndefinedNameError):  # It may be defined further down the module.
                codec.resolved()
            if parameter.kind is Parameter.VAR_KEYWORD:
                self._extra = codec
            else:
                self._codecs[name] = codec
            if parameter.default is not Parameter.empty:
                self.defaults[name] = parameter.default
        self.parameters = tuple(self._codecs)
        self._compiled = False
        self._may_hold_secrets = True
        self.encode, self.decode = self._first_encode, self._first_decode
        with suppress(UndefinedNameError):
            self._compile()

    @property
    def sensitive(self) -> frozenset[str]:
        """The parameters that hold a `Sensitive`, or whose annotation can't be read yet."""
        return frozenset(name for name, codec in self._codecs.items() if _may_be_sensitive(codec))

    def redact(self, data: bytes) -> dict[str, Any]:
        """Plain JSON values to show. What is sensitive, or no longer fits, is replaced."""
        if not self._may_hold_secrets:
            with suppress(Exception):
                values = _load_object(data)
                if _SCALARS.issuperset(map(type, values.values())):  # No field to hide inside.
                    self.decode(data)
                    return values
        return self._sift(data, [])

    def secrets(self, data: bytes) -> Secrets:
        """What to mask in the text of this job's errors."""
        if not self._may_hold_secrets:
            return NO_SECRETS
        hidden: list[Part] = []
        self._sift(data, hidden)
        for name in self.sensitive.intersection(self.defaults):
            with suppress(Exception):  # A default needn't be storable.
                self._sift(to_json({name: self.defaults[name]}), hidden)
        return Secrets(leaves(hidden))

    def _sift(self, data: bytes, hidden: list[Part]) -> dict[str, Any]:
        try:
            values, stored = _load_object(data), _split_object(data)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return redact_all(data)
        shown = dict.fromkeys(values, REDACTED)
        for name, value in values.items():
            shapes = []
            # A validator may raise anything, and an unknown name has no codec.
            with suppress(Exception):
                resolved = self._codec_of(name).resolved()
                shapes.append(resolved.shape)
                resolved.decode(stored[name])
                shown[name] = hide(value, resolved.shape, hidden)
                continue
            hidden.append((value, shapes))
        return shown

    def _codec_of(self, name: str) -> ValueCodec:
        if codec := self._codecs.get(name, self._extra):
            return codec
        raise UndecodableJobError(f"job {self._job_name!r} has no parameter {name!r}")

    def _first_encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        self._compile()
        return self.encode(args, kwargs)

    def _first_decode(self, data: bytes) -> dict[str, Any]:
        try:
            self._compile()
        except TypeError as error:
            raise UndecodableJobError(str(error)) from None
        return self.decode(data)

    def _compile(self) -> None:
        if self._compiled:
            return
        bind = self._struct()
        rebuild, asdict = decoder_for(bind), msgspec.structs.asdict
        optional = tuple(self.defaults)

        def encode(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
            try:
                sent = bind(*args, **kwargs)
                data = to_json(sent)
                if len(data) <= MAX_PAYLOAD and sent == rebuild(data):
                    return data
            except Exception:
                pass
            return self._encode_each(args, kwargs)

        def decode(data: bytes) -> dict[str, Any]:
            try:
                kwargs = asdict(rebuild(data))
            except Exception:
                pass
            else:
                for name in optional:
                    if kwargs[name] is _NOT_PASSED:
                        del kwargs[name]
                return kwargs
            return self._decode_each(data)

        self._may_hold_secrets = bool(
            self.sensitive or (self._extra and _may_be_sensitive(self._extra))
        )
        self.encode, self.decode = encode, decode
        self._compiled = True

    def _struct(self) -> type[msgspec.Struct]:
        """A Struct that is called like the function."""
        positional: list[Any] = []
        keyword_only: list[Any] = []
        for name, codec in self._codecs.items():
            default = _NOT_PASSED if name in self.defaults else msgspec.NODEFAULT
            by_name = self._signature.parameters[name].kind is Parameter.KEYWORD_ONLY
            field = (name, codec.resolved().annotation, default)
            (keyword_only if by_name else positional).append(field)
        base = msgspec.defstruct("KeywordOnly", keyword_only, kw_only=True)
        return msgspec.defstruct(
            "Arguments", positional, bases=(base,), omit_defaults=True, forbid_unknown_fields=True
        )

    def _encode_each(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"job {self._job_name!r}: {error}") from None
        passed = dict(zip(self.parameters, args, strict=False), **kwargs)
        encoded = {
            name: msgspec.Raw(self._codec_of(name).encode(value, self._argument(name)))
            for name, value in passed.items()
        }
        return within_limit(to_json(encoded), f"the arguments of job {self._job_name!r}")

    def _decode_each(self, data: bytes) -> dict[str, Any]:
        stored = None
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            stored = _split_object(data)
        if stored is None:
            raise UndecodableJobError(
                f"the arguments of job {self._job_name!r} aren't a JSON object, "
                "or are nested too deeply"
            )
        kwargs = {
            name: self._codec_of(name).decode(value, self._argument(name))
            for name, value in stored.items()
        }
        for name in self.parameters:
            if name not in kwargs and name not in self.defaults:
                raise UndecodableJobError(f"{self._argument(name)} is missing")
        return kwargs

    def _argument(self, name: str) -> str:
        return f"argument {name!r} of job {self._job_name!r}"


def _may_be_sensitive(codec: ValueCodec) -> bool:
    try:
        return codec.resolved().sensitive
    except TypeError:
        return True


def encode_untyped(args: Mapping[str, Any]) -> bytes:
    """Encode the arguments of a job whose code, and so whose annotations, aren't at hand."""
    if not isinstance(args, Mapping) or not all(isinstance(name, str) for name in args):
        raise TypeError("a job's arguments must be a mapping of parameter names to values")
    encoded = {
        name: msgspec.Raw(encode_unannotated(value, f"argument {name!r}"))
        for name, value in args.items()
    }
    return within_limit(to_json(encoded), "the arguments")


def load_args(data: bytes) -> dict[str, Any]:
    """Stored arguments as plain JSON values. What isn't a JSON object is text under "raw"."""
    try:
        return _load_object(data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return {"raw": bytes(data).decode(errors="backslashreplace")}


def redact_all(data: bytes) -> dict[str, Any]:
    """The names of the arguments alone, for a job whose annotations are unknown."""
    return dict.fromkeys(load_args(data), REDACTED)
