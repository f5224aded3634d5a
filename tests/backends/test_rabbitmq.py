# ruff: noqa: F811
"""What is particular to RabbitMQ, below the runtime."""

import asyncio
import subprocess

import aio_pika
import pamqp.frame
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pamqp.commands import Basic

from aqueue import JobQueue, Retry, Worker, current_job
from aqueue.backends import create_backend
from aqueue.backends.brokers.rabbitmq import frames, queues
from aqueue.model.errors import (
    BackendError,
    ConfigurationError,
    ForeignMessageError,
    PayloadTooLargeError,
    SchemaError,
    TransientError,
    UnavailableError,
)
from aqueue.support.calls import persist
from aqueue.support.urls import parse_url
from tests.backends.brokers import (
    claim,
    claim_some,
    eventually,
    job,
    make_rig,  # noqa: F401
    numbers,
    prefetched,
    push,
    rig,  # noqa: F401
    settle,
    watching,
)
from tests.servers import RabbitMQ, free_port

pytestmark = pytest.mark.backends("rabbitmq")


@pytest.fixture(scope="module")
def own_node(servers, tmp_path_factory):
    """A node to break, with a small message limit and TLS."""
    servers["rabbitmq"]  # Skips if it isn't installed.
    folder, tls_port = tmp_path_factory.mktemp("tls"), free_port()
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext"
    subprocess.run(
        [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert],
        check=True,
        capture_output=True,
    )
    settings = {
        "max_message_size": 100_000,
        "listeners.ssl.1": f"127.0.0.1:{tls_port}",
        "ssl_options.certfile": cert,
        "ssl_options.keyfile": key,
    }
    with RabbitMQ(**settings) as node:
        node.tls_url, node.cert = f"amqps://guest:guest@127.0.0.1:{tls_port}/", cert
        yield node


@pytest.fixture
def own_rig(own_node, make_rig):
    with own_node.namespace() as url:
        yield make_rig(url)


async def ready(broker):
    return (await broker.counts(["default"], only=True))["default"].ready


@given(st.floats(0.001, 3e10))
def test_hops_reach_any_delay_and_overshoot_by_little(delay):
    hop = queues.next_hop(delay)
    assert hop in queues.DELAYS
    assert min(delay / 5, queues.DELAYS[-1]) <= hop <= delay + 0.2001


@given(st.binary(min_size=1, max_size=100), st.integers(1, 50))
def test_packed_frames_are_what_the_driver_would_send(body, most):
    stream, found = frames.publish(3, "q", frames.message_id(9), body, most), []
    while stream:
        size, channel, frame = pamqp.frame.unmarshal(stream)
        assert channel == 3
        stream, found = stream[size:], [*found, frame]
    method, header, *pieces = found
    assert (method.routing_key, method.mandatory) == ("q", True)
    assert (header.body_size, header.properties.delivery_mode) == (len(body), 2)
    assert b"".join(piece.value for piece in pieces) == body
    assert frames.acks(3, [7], multiple=True) == pamqp.frame.marshal(Basic.Ack(7, True), 3)


async def test_a_slow_job_neither_stalls_the_rest_nor_is_acknowledged_with_them(rig):
    broker = await rig.broker()
    await push(broker, *map(job, range(60)))
    async with watching(broker, 3) as first:
        await settle(broker, first)
        one, slow, other = await claim_some(broker, 3, certain=False)
        await settle(broker, [other, one])
        for _ in range(28):
            await settle(broker, await claim_some(broker, 2, certain=False))
    await rig.crash(broker)
    heir = await rig.broker()
    assert [held.id for held in await claim_some(heir)] == [slow.id]
    assert await claim(heir) == []


async def test_stopping_under_load_spends_no_attempt(rig):
    broker = await rig.broker()
    await push(broker, *map(job, range(600)))
    for _ in range(4):
        async with watching(broker, 50) as first:
            held = first + await claim_some(broker, 50, certain=False)
            settling = asyncio.create_task(settle(broker, held))
            await asyncio.sleep(0)
        await settling
    rest = await claim_some(broker, 600 - 4 * 51)
    assert {(held.kind, held.attempt) for held in rest} == {("claimed", 1)}


async def test_a_job_outlives_many_redeliveries(rig):
    """RabbitMQ 4 drops a message after 20 by default."""
    broker = await rig.broker()
    await push(broker, job())
    for _ in range(23):
        [held] = await claim_some(broker)
        broker._consumer.current.abort()
    assert (held.kind, held.attempt) == ("abandoned", 22)


async def test_a_lost_channel_is_a_lost_lease(rig, proxy):
    broker = await rig.broker(url=proxy.through(rig.url))
    await push(broker, job())
    [stale] = await claim(broker)
    proxy.cut()
    await eventually(lambda: broker.renew([stale], 30))
    [fresh] = await claim_some(broker)
    assert len(await settle(broker, [stale], "pending")) == 1
    assert len(await settle(broker, [stale])) == 1
    broker._consumer.current.abort()
    assert [held.id for held in await claim_some(broker)] == [fresh.id]
    assert await claim(broker) == []


async def test_a_cancelled_claim_costs_no_lease_and_no_message(rig, proxy):
    broker = await rig.broker(url=proxy.through(rig.url))
    await push(broker, job(0), job(1))
    held = await claim(broker, 1)
    proxy.delay(0.3)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(claim(broker, 1), 0.05)
    proxy.heal()
    held += await claim_some(broker)
    assert [(d.kind, *numbers([d])) for d in held] == [("claimed", 0), ("claimed", 1)]
    assert await settle(broker, held) == []


async def test_a_silent_link_is_given_up_and_replaced(rig, proxy):
    broker = await rig.broker(url=proxy.through(rig.url), timeout=1)
    await claim(broker)
    watch = asyncio.create_task(broker.watch(["default"], 5, lambda: None))
    await eventually(lambda: broker._prefetching)
    proxy.swallow()
    with pytest.raises(UnavailableError):
        await broker.push([job(0)], repeated=False)
    with pytest.raises(UnavailableError):
        await watch
    proxy.heal()
    assert await push(broker, job(1)) == {}


async def test_a_deleted_queue_is_declared_again(rig):
    broker = await rig.broker()

    async def delete():
        async with rig.amqp() as channel:
            await channel.queue_delete(rig.prefix + "default")

    await push(broker, job(0))
    await delete()
    assert await push(broker, job(1)) == {}
    assert await ready(broker) == 1
    async with watching(broker, 5):
        await eventually(lambda: broker._prefetching and broker._watched)
        await eventually(lambda: broker._watched.is_consuming(rig.prefix + "default"))
        await delete()
        await eventually(lambda: not broker._watched.is_consuming(rig.prefix + "default"))
        await push(broker, job(2))
        assert numbers(await claim_some(broker, certain=False)) == [2]


async def test_many_first_pushes_at_once_all_go_through(rig):
    brokers = [await rig.broker() for _ in range(4)]
    for queue in "abcde":
        assert await asyncio.gather(*(push(each, job(0, queue)) for each in brokers)) == [{}] * 4


async def test_a_full_queue_refuses_pushes_and_retries_and_loses_nothing(rig):
    limited = {"x-max-length": 1, "x-overflow": "reject-publish"}
    async with rig.amqp() as channel:
        await channel.declare_queue(rig.prefix + "default", durable=True, arguments=limited)
    broker = await rig.broker(timeout=2)
    [note] = about_queues(await broker.prepare(["default"]))
    assert "other arguments" in note
    await push(broker, job(0))
    [held] = await claim(broker)
    await push(broker, job(1))
    [refusal] = (await push(broker, job(2))).values()
    assert isinstance(refusal, BackendError)
    with pytest.raises(UnavailableError, match="full"):
        await settle(broker, [held], "pending")
    await rig.crash(broker)
    assert sorted(numbers(await claim_some(await rig.broker(), 2))) == [0, 1]


async def test_a_message_whose_properties_the_driver_cannot_read_is_just_foreign(rig):
    broker = await rig.broker()
    await push(broker, job(0))
    link = broker._publisher.current
    packed = frames.publish(link.channel.number, rig.prefix + "default", "?" * 16, b"odd", 100)
    link.write(packed.replace(b"?" * 16, b"\xff" * 16))
    await eventually(lambda: _equals(ready(broker), 2))
    async with rig.amqp() as channel:
        empty = aio_pika.Message(b"", headers={"x-delivery-count": "many"})
        await channel.default_exchange.publish(empty, rig.prefix + "default")
    good, *foreign = await claim_some(broker, 3)
    assert good.problem is None
    assert [(type(d.problem), d.args) for d in foreign] == [
        (ForeignMessageError, b"odd"),
        (ForeignMessageError, b""),
    ]


async def _equals(awaitable, expected):
    return await awaitable == expected


async def test_without_create_queues_come_from_migrate(rig):
    broker = await rig.broker(create=False)
    [refusal] = (await push(broker, job())).values()
    assert isinstance(refusal, SchemaError)
    assert "aqueue migrate" in str(refusal)
    admin = await rig.broker()
    [done] = await admin.migrate(["default"])
    assert done == f"Declared the queue {rig.prefix}default and its delay queues"
    assert await admin.migrate(["default"]) == []
    assert await push(broker, job(), job(delay=30 * 86400)) == {}


async def test_the_longest_attempt_follows_the_server_and_the_url(rig):
    broker = await rig.broker()
    is_old = broker._publisher.current.version < (3, 12)
    assert broker.longest_attempt == (1800 if is_old else 12 * 3600)
    assert (await rig.broker(consumer_timeout=7200)).longest_attempt == 7200


async def test_the_next_host_is_tried(rig):
    login, _, rest = rig.url.rpartition("@")
    broker = await rig.broker(url=f"{login}@127.0.0.1:{free_port()},{rest}")
    assert await push(broker, job()) == {}


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [(":guest@", ":hunter2@", "password was refused"), ("/?", "/nowhere?", "virtual host")],
)
async def test_a_wrong_login_is_a_setting_and_shows_no_password(own_rig, old, new, complaint):
    with pytest.raises(ConfigurationError, match=complaint) as caught:
        await own_rig.broker(url=own_rig.url.replace(old, new))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url", ["amqp://h/?cafile=ca.pem", "amqps://h/?keyfile=k", "amqp://h/?heartbeat=soon"]
)
def test_an_option_that_would_be_ignored_is_refused(url):
    with pytest.raises(ConfigurationError, match="the option"):
        create_backend(parse_url(url), create=True)


async def test_tls_checks_the_certificate(own_node, own_rig):
    url = f"{own_node.tls_url}?prefix={own_rig.prefix}"
    with pytest.raises(ConfigurationError, match="cafile"):
        await own_rig.broker(url=url)
    for options in ({"cafile": own_node.cert}, {"no_verify_ssl": 1}):
        broker = await own_rig.broker(url=url, **options)
        await push(broker, job(5))
        assert numbers(await claim(broker)) == [5]


async def test_a_port_that_speaks_something_else_is_a_setting(own_node, own_rig):
    with pytest.raises(ConfigurationError, match="check the port"):
        await own_rig.broker(url=own_node.tls_url.replace("amqps", "amqp"))


async def test_a_server_that_takes_no_more_connections_is_an_outage(own_node, own_rig):
    limit = 'rabbit_vhost_limit:set(<<"/">>, [{<<"max-connections">>, %d}], <<"tests">>)'
    own_node.evaluate(limit % 0)
    try:
        with pytest.raises(TransientError, match="connection limit"):
            await own_rig.broker()
    finally:
        own_node.evaluate(limit % -1)


async def test_a_worker_outlives_the_servers_consumer_timeout(own_node, own_rig, failed_url):
    async with own_rig.amqp() as channel:  # Made without aqueue's longer timeout.
        await channel.declare_queue(own_rig.prefix + "default", durable=True)
    app, attempts = JobQueue(own_rig.url, failed_store=failed_url, lease=1), []
    timeouts = (
        "application:set_env(rabbit, consumer_timeout, %d),"
        "application:set_env(rabbit, channel_tick_interval, %d)"
    )

    @app.job(retry=Retry(base_delay=0))
    async def work():
        attempts.append(current_job().attempt)
        if attempts == [1]:
            await asyncio.Event().wait()

    own_node.evaluate(timeouts % (1000, 100))
    try:
        async with app, Worker(app, grace=0) as worker:
            await work.push()
            await eventually(lambda: len(attempts) > 1, timeout=10)
            await eventually(lambda: worker.healthy)
    finally:
        own_node.evaluate(timeouts % (1_800_000, 60_000))
    assert attempts == [1, 2]


async def test_the_documented_privileges_are_enough(own_node, own_rig):
    await (await own_rig.broker()).migrate(["default"])
    own_node.evaluate(
        f"""
        rabbit_auth_backend_internal:add_user(<<"app">>, <<"p@ss/word">>, <<"tests">>),
        rabbit_auth_backend_internal:set_permissions(<<"app">>, <<"/">>,
            <<"^$">>, <<"^amq[.]default$">>, <<"^{own_rig.prefix}">>, <<"tests">>)
        """
    )
    broker = await own_rig.broker(url=own_rig.url.replace("guest:guest", "app:p%40ss%2Fword"))
    assert about_queues(await broker.prepare(["default"])) == []
    assert await push(broker, job(delay=0.1)) == {}
    assert await settle(broker, await claim_some(broker), "pending") == []
    [refusal] = (await push(broker, job(0, "other"))).values()
    assert "aqueue migrate" in str(refusal)


async def test_a_message_over_the_servers_limit_fails_alone(own_rig):
    broker, large = await own_rig.broker(), job(args=b"x" * 200_000)
    refused = await push(broker, large, job(1))
    assert list(refused) == [large.id]
    assert isinstance(refused[large.id], PayloadTooLargeError)
    assert numbers(await claim(broker)) == [1]


async def test_a_memory_alarm_stops_pushes_but_not_acknowledgements(own_node, own_rig):
    broker = await own_rig.broker(timeout=1)
    await push(broker, *map(job, range(12)))

    async def within_a_second(call):
        with pytest.raises(UnavailableError):
            await persist(call, 1, "RabbitMQ")

    async with watching(broker, 2) as retried:
        own_node.evaluate("rabbit_alarm:set_alarm({{resource_limit, memory, node()}, []})")
        try:
            await eventually(lambda: own_node.evaluate("rabbit_alarm:get_alarms()") != "[]")
            await within_a_second(lambda _: settle(broker, retried, "pending"))
            await within_a_second(lambda _: settle(broker, retried, "pending", repeated=True))
            await within_a_second(lambda again: broker.push([job(99)], repeated=again))
            for _ in range(11):
                assert await settle(broker, await claim_some(broker, certain=False)) == []
        finally:
            own_node.evaluate("rabbit_alarm:clear_alarm({resource_limit, memory, node()})")
        await persist(lambda _: settle(broker, retried, "pending", repeated=True), 30, "RabbitMQ")
        await eventually(lambda: prefetched(broker))
        assert [(*numbers([d]), d.attempt) for d in await claim(broker)] == [(0, 2)]
        assert await claim(broker) == []


async def test_ready_and_delayed_jobs_survive_a_crash_of_the_server(own_node, own_rig):
    broker = await own_rig.broker()
    await push(broker, job(2, delay=30 * 86400))
    own_node.save_queue_names()
    await push(broker, job(0), job(1, delay=5))
    await asyncio.to_thread(own_node.kill)
    await asyncio.to_thread(own_node.start)
    held = await persist(lambda _: claim_some(broker, 2), 60, "RabbitMQ", UnavailableError)
    assert numbers(held) == [0, 1]
    assert held[1].now >= held[1].scheduled_for
    assert await claim(broker) == []
    assert await eventually(lambda: _pending_is(broker, 1))


async def _pending_is(broker, count):
    return (await broker.counts(["default"], only=True))["default"].pending == count


def about_queues(notes):
    return [note for note in notes if not note.startswith("RabbitMQ ")]


@pytest.mark.parametrize(("version", "is_risky"), [("3.10.8", 1), ("4.1.0", 1), ("4.1.1", 0)])
async def test_a_server_whose_restart_can_drop_a_job_is_reported(rig, version, is_risky):
    broker = await rig.broker()
    (await broker._consumer.get()).connection.server_properties["version"] = version
    notes = await broker.prepare([])
    assert [note.split(" can drop")[0] for note in notes] == [f"RabbitMQ {version}"] * is_risky
