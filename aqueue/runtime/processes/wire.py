"""What a worker and its child say to each other: MessagePack, each message behind its length."""

import builtins
import traceback
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from aqueue.model.errors import GiveUp, RetryAfter, Snooze
from aqueue.model.sensitive import Secrets, masked_exception
from aqueue.model.text import describe, storable
from aqueue.runtime.processes.locating import Location

LENGTH_BYTES = 4

_MAX_TRACEBACK = 64 * 1024
_STEERING = {kind.__name__: kind for kind in (GiveUp, RetryAfter, Snooze)}


class Load(Struct, tag=True):
    """Import a handler. Answered by `Returned` or `Raised`."""

    name: str
    location: Location


class Run(Struct, tag=True):
    """Run an attempt. Answered by any number of `Progressed`, then `Returned` or `Raised`."""

    #: The `Delivery`'s fields, as far as its progress.
    delivery: list[Any]
    retry: str
    keeps_state: bool
    #: Under `aqueue.testing.capture`: where pushes go, and how far each clock was moved.
    captured_in: str | None
    clock_offsets: dict[str, float]


class Progressed(Struct, tag=True):
    report: bytes


class Returned(Struct, tag=True):
    result: bytes | None = None
    #: Why the return value can't be stored.
    error: str | None = None


class ChildTracebackError(Exception):
    """Shows, as the cause of a stand-in, where in the child the real exception was raised."""


class Raised(Struct, tag=True):
    """An exception as masked text. The object stays behind, since rebuilding one runs its code."""

    module: str
    name: str
    #: Its nearest class that is built in, or that steers a job.
    base: str
    message: str
    traceback: str
    seconds: float

    @classmethod
    def of(cls, error: BaseException, secrets: Secrets) -> "Raised":
        name, message = describe(error, secrets)
        base = next(each for each in type(error).__mro__ if _base(each.__name__) is each)
        text = "".join(traceback.format_exception(masked_exception(error, secrets)))
        return cls(
            module=str(type(error).__module__),
            name=name,
            base=base.__name__,
            message=message,
            traceback=storable(text[-_MAX_TRACEBACK:], 4 * _MAX_TRACEBACK).rstrip(),
            seconds=error.seconds if isinstance(error, RetryAfter | Snooze) else 0.0,
        )

    def stand_in(self) -> Exception:
        base = _base(self.base)
        # These can't be raised, made or printed like the others.
        special = (StopIteration, BaseExceptionGroup, SyntaxError)
        if not issubclass(base, Exception) or issubclass(base, special):
            base = Exception
        message = self.message
        members = {
            "__module__": self.module,
            "__init__": BaseException.__init__,
            "__str__": lambda _: message,
        }
        if issubclass(base, RetryAfter | Snooze):
            members["seconds"] = self.seconds
        error: Exception = type(self.name, (base,), members)(message)
        error.__cause__ = ChildTracebackError(f"\n{self.traceback}")
        return error


def _base(name: str) -> type:
    found = _STEERING.get(name) or getattr(builtins, name, None)
    return found if isinstance(found, type) and issubclass(found, BaseException) else Exception


Reply = Progressed | Returned | Raised

read_request: Callable[[bytes], Load | Run] = msgspec.msgpack.Decoder(Load | Run).decode
read_reply: Callable[[bytearray], Reply] = msgspec.msgpack.Decoder(Reply).decode


def frame(message: Struct) -> bytes:
    packed = msgspec.msgpack.encode(message)
    return len(packed).to_bytes(LENGTH_BYTES) + packed
