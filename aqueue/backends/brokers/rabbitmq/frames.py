"""The few AMQP frames that every job pays for, packed a batch at a time.

The driver builds each frame as an object and sends it through a task, which costs more than all
the rest of a push.
"""

import struct
from collections.abc import Iterable
from functools import lru_cache

import pamqp.frame
from pamqp.commands import Basic

METHOD, HEADER, BODY, _END = 1, 2, 3, 0xCE
_BASIC, _ACK = 60, 80
_PERSISTENT = 2
HAS_DELIVERY_MODE_AND_ID = 0x1080
_ID_LENGTH = 16

START = struct.Struct(">BHI")
_header = struct.Struct(f">BHIHxxQHBB{_ID_LENGTH}sB")
_ack = struct.Struct(">BHIHHQ?B")
FRAMING = START.size + 1


def message_id(number: int) -> str:
    return f"{number:016x}"


@lru_cache(maxsize=1024)
def _publish_method(channel: int, queue: str) -> bytes:
    return pamqp.frame.marshal(Basic.Publish(routing_key=queue, mandatory=True), channel)


def publish(channel: int, queue: str, identity: str, body: bytes, most: int) -> bytes:
    """A persistent, mandatory message, with at most `most` bytes of `body` in a frame."""
    parts = [
        _publish_method(channel, queue),
        _header.pack(
            *(HEADER, channel, _header.size - FRAMING, _BASIC, len(body)),
            *(HAS_DELIVERY_MODE_AND_ID, _PERSISTENT, _ID_LENGTH, identity.encode(), _END),
        ),
    ]
    for offset in range(0, len(body), most):
        piece = body[offset : offset + most]
        parts += (START.pack(BODY, channel, len(piece)), piece, b"\xce")
    return b"".join(parts)


def acks(channel: int, tags: Iterable[int], *, multiple: bool) -> bytes:
    size = _ack.size - FRAMING
    return b"".join(
        [_ack.pack(METHOD, channel, size, _BASIC, _ACK, tag, multiple, _END) for tag in tags]
    )
