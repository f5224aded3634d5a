"""A job as a broker's message, in four lines:

    ["aqueue",0.0,0,0,false,false,null]       the stamp, padded to a fixed width
    {"version":1,"id":"...","name":"..."}     the head
    {"timeout":60.0}                          the options, or nothing
    {"user_id":42}                            the arguments

A republish replaces the stamp and carries the rest byte for byte. So a message never outgrows a
broker that once took it, and an old worker can pass on what a newer version wrote. Every version
keeps the stamp, and `version` in the head, as they are here.
"""

from functools import lru_cache
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from aqueue.model.codec import MAX_PAYLOAD
from aqueue.model.errors import ForeignMessageError, UndecodableJobError
from aqueue.model.ids import new_job_id
from aqueue.model.job import Job
from aqueue.model.names import check_name
from aqueue.model.options import MAX_OPTIONS
from aqueue.model.retry import unpack_retry

VERSION = 1
#: The name under which a message is recorded when it gives none.
NO_NAME = "(unknown)"

_STAMP_WIDTH = 176
_MAX_HEAD = 848
#: The most that an envelope adds to a job's arguments.
OVERHEAD = _STAMP_WIDTH + _MAX_HEAD + MAX_OPTIONS
#: Where the count of attempts stops, so that it fits the failed-jobs store.
MAX_ATTEMPTS = 2**31 - 1

_Count = Annotated[int, Meta(ge=0, le=MAX_ATTEMPTS)]
_Moment = Annotated[float, Meta(ge=0, lt=253_402_300_800)]  # What a datetime can show.
_UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


class Stamp(Struct, frozen=True, array_like=True, tag="aqueue", gc=False):
    """All that changes about a job between its push and its end."""

    #: Zero once the broker's own delay covers the rest of the wait, so no clock is consulted.
    due: _Moment = 0.0
    spent: _Count = 0
    #: Redeliveries of earlier copies, which were passed on before anyone decided on them.
    undecided: _Count = 0
    died: bool = False
    reprieved: bool = False
    worker_retry: Annotated[str, Meta(max_length=96, pattern=r"^[\[\]0-9.,e+-]+\Z")] | None = None


class Head(Struct, gc=False, omit_defaults=True):
    version: Annotated[int, Meta(ge=1)]
    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}\Z")]
    name: Annotated[str, Meta(max_length=200)]
    scheduled_for: _Moment
    expires_at: _Moment | None = None
    #: Only if that was after `scheduled_for`.
    pushed_at: _Moment = 0.0


class _AnyHead(Struct):
    version: Annotated[int, Meta(gt=VERSION, lt=2**31)]


class Envelope(Struct):
    stamp: Stamp
    head: Head
    options: bytes
    args: bytes
    problem: UndecodableJobError | ForeignMessageError | None = None


_encode = msgspec.json.Encoder().encode
_decode_stamp = msgspec.json.Decoder(Stamp).decode
_decode_head = msgspec.json.Decoder(Head).decode
_decode_any_head = msgspec.json.Decoder(_AnyHead).decode
_check_name = lru_cache(maxsize=1024)(check_name)


def pack_stamp(stamp: Stamp) -> bytes:
    return _encode(stamp).ljust(_STAMP_WIDTH)


_FIRST_STAMP = Stamp()
_FIRST_LINE = pack_stamp(_FIRST_STAMP)


def pack(job: Job, now: float, due: float = 0.0) -> bytes:
    plan = job.plan
    scheduled_for, expires_at = plan.scheduled_for, plan.expires_at
    if scheduled_for is None:
        scheduled_for = (now if plan.run_at is None else plan.run_at) + plan.delay
    if expires_at is None and plan.expires_in is not None:
        expires_at = now + plan.expires_in
    pushed_at = now if scheduled_for < now else 0.0
    head = _encode(Head(VERSION, job.id, plan.name, scheduled_for, expires_at, pushed_at))
    stamp = pack_stamp(Stamp(due)) if due else _FIRST_LINE
    return b"\n".join((stamp, head, plan.options, job.args))


def restamp(body: bytes, stamp: Stamp) -> bytes:
    """The same message under another stamp. `body` must not be foreign."""
    return pack_stamp(stamp) + body[body.index(b"\n") :]


def unpack(body: bytes, now: float) -> Envelope:
    """Read any bytes at all. What is wrong with them becomes the envelope's `problem`."""
    try:
        stamp_line, head_line, rest = body.split(b"\n", 2)
        stamp = _FIRST_STAMP if stamp_line == _FIRST_LINE else _read_stamp(stamp_line)
        options, _, args = rest.partition(b"\n")
        try:
            head = _decode_head(head_line)
            _check_name(head.name)
        except _UNREADABLE:
            head = Head(_decode_any_head(head_line).version, new_job_id(), NO_NAME, now)
        if head.version > VERSION:
            problem = UndecodableJobError(
                f"the message has format {head.version}, and this aqueue reads {VERSION}: "
                "upgrade the worker"
            )
            return Envelope(stamp, head, options[:MAX_OPTIONS], args[:MAX_PAYLOAD], problem)
        if len(options) <= MAX_OPTIONS and len(args) <= MAX_PAYLOAD:
            return Envelope(stamp, head, options, args)
    except _UNREADABLE:
        pass  # Its text may quote the message.
    foreign = ForeignMessageError(f"a message of {len(body)} bytes is not an aqueue job")
    head = Head(VERSION, new_job_id(), NO_NAME, now)
    return Envelope(_FIRST_STAMP, head, b"", body[:MAX_PAYLOAD], foreign)


def _read_stamp(line: bytes) -> Stamp:
    if len(line) > _STAMP_WIDTH:
        raise ValueError
    stamp = _decode_stamp(line)
    if stamp.worker_retry is not None:
        unpack_retry(stamp.worker_retry)
    return stamp
