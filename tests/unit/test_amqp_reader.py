import pamqp.frame
import pytest
from pamqp.body import ContentBody
from pamqp.commands import Basic
from pamqp.header import ContentHeader
from pamqp.heartbeat import Heartbeat

from aqueue.backends.brokers.rabbitmq.reading import Reader

FOR_DRIVER = pamqp.frame.marshal(Basic.QosOk(), 2)


def delivery(tag, pieces, *, redelivered=False, count=None):
    """Its frames, with one of another channel after each."""
    properties = Basic.Properties(headers=count and {"x-delivery-count": count})
    frames = [
        Basic.Deliver("consumer", tag, redelivered, "", "queue"),
        ContentHeader(0, sum(map(len, pieces)), properties),
        *map(ContentBody, pieces),
    ]
    return b"".join(pamqp.frame.marshal(frame, 1) + FOR_DRIVER for frame in frames)


@pytest.mark.parametrize("size", [1, 2, 7, 33, 10_000])
async def test_deliveries_are_taken_out_whole_however_the_stream_is_cut(size):
    stream = (
        delivery(1, [b"job"])
        + delivery(2, [], redelivered=True)
        + delivery(2**40, [b"\xce" * 50, b"\1\0\1", b"end"], redelivered=True, count=3)
    )
    reader, taken = Reader(), []
    reader.on_delivery = lambda *fields: taken.append(fields)
    for start in range(0, len(stream), size):
        reader.feed_data(stream[start : start + size])
    reader.feed_eof()
    assert taken == [
        ("consumer", 1, 0, b"job"),
        ("consumer", 2, 1, b""),
        ("consumer", 2**40, 3, b"\xce" * 50 + b"\1\0\1end"),
    ]
    assert (await reader.read()).replace(Heartbeat.value, b"") == FOR_DRIVER * 10


async def test_the_driver_hears_from_a_server_that_only_delivers():
    reader = Reader()
    reader.feed_data(delivery(1, [b"job"]).replace(FOR_DRIVER, b""))
    reader.feed_eof()
    assert await reader.read() == Heartbeat.value
