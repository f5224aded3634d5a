"""What the server sends, before the driver sees it."""

import asyncio
import struct
from collections.abc import Callable, Iterable
from typing import Any, cast

import pamqp.frame
from pamqp.commands import Basic, Connection
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

from aqueue.backends.brokers.rabbitmq.frames import (
    BODY,
    FRAMING,
    HAS_DELIVERY_MODE_AND_ID,
    HEADER,
    METHOD,
    START,
)

_CONNECTION_CLOSE = Connection.Close.index.to_bytes(4)
_DELIVER = Basic.Deliver.index.to_bytes(4)
_OUR_FLAGS = HAS_DELIVERY_MODE_AND_ID.to_bytes(2)
#: Places in a frame.
_CONSUMER_AT = _BODY_SIZE_AT = START.size + 4
_FLAGS_AT = START.size + 12
_tag_and_flag = struct.Struct(">Q?")

#: Takes a consumer's tag, a delivery's tag, how often it was delivered before, and its body.
OnDelivery = Callable[[str, int, int, bytes], None]


class Reader(asyncio.StreamReader):
    """Takes out consumers' deliveries, which cost the driver several times what a job does.

    It hides the properties of any other message if the driver can't decode them. The driver would
    drop the connection instead, each time: one foreign message with a binary correlation id would
    stop its queue for good. It also notes why a handshake failed, which the driver doesn't tell.
    """

    def __init__(self) -> None:
        super().__init__(limit=2**20)
        self.on_delivery: OnDelivery = lambda *_: None
        #: None until the server has sent something.
        self.speaks_amqp: bool | None = None
        self.farewell: Connection.Close | None = None
        self._incomplete = bytearray()
        # The delivery that is arriving. Only one channel consumes, so none comes in between.
        self._channel: int | None = None
        self._consumer, self._tag, self._redeliveries = "", 0, 0
        self._pieces: list[bytearray] = []
        self._bytes_left = 0

    def feed_data(self, data: Iterable[object]) -> None:
        stream = self._incomplete
        stream += data  # type: ignore[arg-type]
        offset, length, rest = 0, len(stream), []
        if self.speaks_amqp is None and stream:
            self.speaks_amqp = stream[0] == METHOD
        while offset + START.size <= length:
            kind, channel, size = START.unpack_from(stream, offset)
            if (end := offset + size + FRAMING) > length:
                break
            frame, offset = stream[offset:end], end
            if kind == METHOD and frame.startswith(_DELIVER, START.size):
                self._begin(channel, frame)
            elif channel == self._channel and kind in (HEADER, BODY):
                self._continue(kind, frame)
            else:
                rest.append(self._for_driver(kind, frame))
        del stream[:offset]
        # The driver gives up on a server that it hasn't heard from.
        super().feed_data(b"".join(rest) if rest or not offset else Heartbeat.value)

    def _begin(self, channel: int, frame: bytearray) -> None:
        end = _CONSUMER_AT + 1 + frame[_CONSUMER_AT]
        self._channel, self._consumer = channel, frame[_CONSUMER_AT + 1 : end].decode()
        self._tag, self._redeliveries = _tag_and_flag.unpack_from(frame, end)

    def _continue(self, kind: int, frame: bytearray) -> None:
        if kind == HEADER:
            self._bytes_left, self._pieces = int.from_bytes(frame[_BODY_SIZE_AT:_FLAGS_AT]), []
            if self._redeliveries:
                self._redeliveries = redeliveries(_decoded(frame))
        else:
            self._pieces.append(frame[START.size : -1])
            self._bytes_left -= len(frame) - FRAMING
        if self._bytes_left <= 0:
            body, self._channel, self._pieces = b"".join(self._pieces), None, []
            self.on_delivery(self._consumer, self._tag, int(self._redeliveries), body)

    def _for_driver(self, kind: int, frame: bytearray) -> bytearray:
        if kind == HEADER and not _is_ours(frame) and _decoded(frame) is None:
            frame[_FLAGS_AT : _FLAGS_AT + 2] = b"\0\0"
        elif kind == METHOD and frame.startswith(_CONNECTION_CLOSE, START.size):
            self.farewell = cast(Connection.Close, _decoded(frame))
        return frame


def redeliveries(header: ContentHeader | None) -> int:
    """How often a message that is marked as redelivered was delivered before."""
    headers = {} if header is None else header.properties.headers or {}
    counts = (headers.get("x-delivery-count"), headers.get("x-acquired-count"))
    return max([1, *(count for count in counts if isinstance(count, int))])


def _is_ours(header: bytearray) -> bool:
    return header.startswith(_OUR_FLAGS, _FLAGS_AT) and header[_FLAGS_AT + 2 : -1].isascii()


def _decoded(frame: bytearray) -> Any:
    try:
        return pamqp.frame.unmarshal(bytes(frame))[2]
    except Exception:
        return None
