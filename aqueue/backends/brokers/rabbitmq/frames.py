"""The few AMQP frames that every job pays for, packed a batch at a time.

The driver builds each frame as an object and sends it through a task, which costs more than all
the rest of a push.
"""

import asyncio
import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import cast

import pamqp.frame
from pamqp.commands import Basic, Connection

_METHOD, _HEADER, _BODY, _END = 1, 2, 3, 0xCE
_BASIC, _ACK = 60, 80
_CONNECTION_CLOSE = Connection.Close.index.to_bytes(4)
_PERSISTENT = 2
_HAS_DELIVERY_MODE_AND_ID = 0x1080
_ID_LENGTH = 16

_start = struct.Struct(">BHI")
_header = struct.Struct(f">BHIHxxQHBB{_ID_LENGTH}sB")
_ack = struct.Struct(">BHIHHQ?B")
_FRAMING = _start.size + 1
_FLAGS_AT = _start.size + 12
_OUR_FLAGS = _HAS_DELIVERY_MODE_AND_ID.to_bytes(2)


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
            *(_HEADER, channel, _header.size - _FRAMING, _BASIC, len(body)),
            *(_HAS_DELIVERY_MODE_AND_ID, _PERSISTENT, _ID_LENGTH, identity.encode(), _END),
        ),
    ]
    for offset in range(0, len(body), most):
        piece = body[offset : offset + most]
        parts += (_start.pack(_BODY, channel, len(piece)), piece, b"\xce")
    return b"".join(parts)


def acks(channel: int, tags: Iterable[int], *, multiple: bool) -> bytes:
    size = _ack.size - _FRAMING
    return b"".join(
        [_ack.pack(_METHOD, channel, size, _BASIC, _ACK, tag, multiple, _END) for tag in tags]
    )


class TolerantReader(asyncio.StreamReader):
    """Hides the properties of a message if the driver can't decode them.

    It would drop the connection instead, at every redelivery: one foreign message with a binary
    correlation id would stop its queue for good. It also notes why a handshake failed, which the
    driver doesn't tell.
    """

    def __init__(self) -> None:
        super().__init__(limit=2**20)
        self._incomplete = bytearray()
        #: None until the server has sent something.
        self.speaks_amqp: bool | None = None
        self.farewell: Connection.Close | None = None

    def feed_data(self, data: Iterable[object]) -> None:
        stream = self._incomplete
        stream += data  # type: ignore[arg-type]
        offset, length = 0, len(stream)
        if self.speaks_amqp is None and stream:
            self.speaks_amqp = stream[0] == _METHOD
        while offset + _start.size <= length:
            kind, _, size = _start.unpack_from(stream, offset)
            end = offset + size + _FRAMING
            if end > length:
                break
            if kind == _HEADER and not _is_readable(stream[offset:end]):
                stream[offset + _FLAGS_AT : offset + _FLAGS_AT + 2] = b"\0\0"
            elif kind == _METHOD and stream.startswith(_CONNECTION_CLOSE, offset + _start.size):
                frame = pamqp.frame.unmarshal(bytes(stream[offset:end]))[2]
                self.farewell = cast(Connection.Close, frame)
            offset = end
        super().feed_data(stream[:offset])
        del stream[:offset]


def _is_readable(frame: bytearray) -> bool:
    if frame.startswith(_OUR_FLAGS, _FLAGS_AT) and frame[_FLAGS_AT + 2 : -1].isascii():
        return True
    try:
        pamqp.frame.unmarshal(bytes(frame))
    except Exception:
        return False
    return True
