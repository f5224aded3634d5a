"""The layer that RabbitMQ and SQS share, against both, below the runtime."""
# ruff: noqa: F811

import asyncio
import json
import time

import pytest

from aqueue.backends import create_backend
from aqueue.backends.brokers import claiming, envelope
from aqueue.backends.brokers.messages import Parcel
from aqueue.model.errors import (
    BackendError,
    ConfigurationError,
    ForeignMessageError,
    UnavailableError,
    UndecodableJobError,
    UnsupportedError,
)
from aqueue.model.retry import Retry, pack_retry
from aqueue.support.urls import parse_url
from tests.backends.brokers import (
    RETRY,
    claim,
    claim_some,
    eventually,
    job,
    numbers,
    prefetched,
    push,
    rig,  # noqa: F401
    settle,
    watching,
)

pytestmark = pytest.mark.backends("rabbitmq", "sqs")


async def redelivered(rig, broker, *held, **options):
    await rig.crash(broker, *held)
    heir = await rig.broker()
    return heir, await claim_some(heir, len(held), **options)


async def test_a_completed_job_is_gone_and_settles_once(rig):
    broker, pushed = await rig.broker(), job(7, options=b'{"timeout":5.0}')
    assert await push(broker, pushed) == {}
    [held] = await claim(broker)
    assert (held.id, held.args, held.options) == (pushed.id, pushed.args, pushed.plan.options)
    assert (held.kind, held.attempt, held.worker_retry) == ("claimed", 1, RETRY)
    assert await broker.renew([held], 30) == []
    assert len(await settle(broker, [held, held])) == 1
    assert await settle(broker, [held], repeated=True) == []
    assert len(await settle(broker, [held], "pending")) == 1
    assert await broker.renew([held], 30) == [held]
    await rig.crash(broker)
    assert await claim(await rig.broker()) == []


async def test_a_retry_spends_an_attempt_and_a_refund_does_not(rig):
    broker = await rig.broker()
    await push(broker, job())
    [first] = await claim(broker)
    await settle(broker, [first], "pending")
    [second] = await claim(broker)
    await settle(broker, [second], "pending", refund=True)
    [third] = await claim(broker)
    assert [(d.attempt, d.kind, d.died) for d in (second, third)] == [(2, "claimed", False)] * 2
    assert (third.id, third.scheduled_for) == (first.id, first.scheduled_for)


async def test_each_redelivery_is_a_dead_attempt_with_one_reprieve_in_all(rig):
    broker = await rig.broker()
    await push(broker, job())
    broker, [held] = await redelivered(rig, broker, *await claim(broker))
    assert (held.kind, held.attempt, held.reprieve) == ("abandoned", 1, True)
    broker, [held] = await redelivered(rig, broker, held)
    assert (held.kind, held.attempt, held.reprieve) == ("abandoned", 2, True)

    await settle(broker, [held], "pending", died=True)
    [held] = await claim(broker)
    assert (held.kind, held.attempt, held.died) == ("claimed", 3, True)
    broker, [held] = await redelivered(rig, broker, held, retry=pack_retry(Retry(99)))
    assert (held.attempt, held.reprieve, held.worker_retry) == (3, True, RETRY)

    await settle(broker, [held], "pending", refund=True, died=True)
    [held] = await claim(broker)
    await settle(broker, [held], "pending", refund=True, died=True)  # A hand-back.
    broker, [held] = await redelivered(rig, broker, *await claim(broker))
    assert (held.kind, held.attempt, held.reprieve) == ("abandoned", 3, False)


async def test_one_refused_job_leaves_the_others_stored(rig):
    broker, urgent = await rig.broker(), job(1, priority=5)
    refused = await push(broker, job(0), urgent, job(2))
    assert list(refused) == [urgent.id]
    assert isinstance(refused[urgent.id], UnsupportedError)
    assert sorted(numbers(await claim(broker))) == [0, 2]


async def test_the_largest_job_survives_a_retry(rig):
    broker = await rig.broker()
    args = b'{"s":"' + b"x" * (broker.max_payload - 8) + b'"}'
    options = b'{"unique_key":"' + b"k" * (16 * 1024 - 17) + b'"}'
    assert await push(broker, *[job(args=args, options=options) for _ in range(2)]) == {}
    await settle(broker, await claim_some(broker, 2), "pending", died=True)
    assert [held.args == args for held in await claim_some(broker, 2)] == [True, True]


async def test_a_refused_republish_leaves_the_original(rig, monkeypatch):
    broker = await rig.broker()
    await push(broker, job(0), job(1))
    retried, done = await claim_some(broker, 2)

    async def refuse(parcels):
        for parcel in parcels:
            parcel.refusal = BackendError("no room")

    monkeypatch.setattr(broker, "_send", refuse)
    with pytest.raises(UnavailableError, match="no room"):
        await settle(broker, [retried], "pending")
    assert await settle(broker, [done]) == []
    _, [again] = await redelivered(rig, broker, retried)
    assert (again.id, again.kind) == (retried.id, "abandoned")


async def test_a_repeated_settle_sends_no_second_replacement(rig, monkeypatch):
    broker = await rig.broker()
    await push(broker, job())
    held = await claim(broker)

    async def fail(messages):
        raise UnavailableError("away")

    with monkeypatch.context() as patch:
        patch.setattr(broker, "_delete", fail)
        with pytest.raises(UnavailableError):
            await settle(broker, held, "pending")
    assert await settle(broker, held, "pending", repeated=True) == []
    assert [delivery.attempt for delivery in await claim(broker)] == [2]


async def test_foreign_messages_are_delivered_raw_and_can_be_handed_back(rig):
    broker, bodies = await rig.broker(), [b"hello", b"[]", b'{"task":"x","args":[]}']
    await rig.send_raw(*bodies)
    await settle(broker, await claim_some(broker, 3), "pending", refund=True)
    broker, held = await redelivered(rig, broker, *await claim_some(broker, 3))
    assert sorted(delivery.args for delivery in held) == sorted(bodies)
    assert all(isinstance(d.problem, ForeignMessageError) and d.kind == "claimed" for d in held)


async def test_a_newer_envelope_is_retried_with_all_that_it_holds(rig):
    broker = await rig.broker()
    stamp, head, rest = envelope.pack(job(), time.time()).split(b"\n", 2)
    head = json.dumps(json.loads(head) | {"version": 2, "tenant": "acme"}).encode()
    await rig.send_raw(b"\n".join([stamp, head, rest, b"a fifth line"]))
    await settle(broker, await claim(broker), "pending")
    [held] = await claim(broker)
    assert isinstance(held.problem, UndecodableJobError)
    assert held.attempt == 2
    assert held.receipt.body.split(b"\n", 1)[1] == b"\n".join([head, rest, b"a fifth line"])


async def test_a_delay_of_several_hops_is_never_early_across_restarts(rig, monkeypatch):
    monkeypatch.setattr("aqueue.backends.brokers.sqs.backend._LONGEST_DELAY", 1)
    began = time.time()
    await push(await rig.broker(), job(delay=2.6))

    async def restart_and_claim():
        broker = await rig.broker()
        held = await claim(broker)
        assert not list(broker._inbox)
        await (settle(broker, held) if held else broker.close())
        return held

    [held] = await eventually(restart_and_claim)
    assert held.now >= began + 2.6
    assert (held.kind, held.attempt) == ("claimed", 1)


@pytest.mark.parametrize("delay", [1200, 30 * 86400])
async def test_a_long_delay_runs_once_and_never_early(rig, delay, monkeypatch):
    """Time is simulated: each hop is noted and skipped, and the clock moves on by that much."""
    clock, hops = [time.time()], []
    due = clock[0] + delay
    if delay > 1200:  # Or SQS would take 2,880 hops.
        monkeypatch.setattr("aqueue.backends.brokers.sqs.backend._LONGEST_DELAY", 9 * 86400)

    async def restart():
        broker = await rig.broker()
        send = broker._send

        async def send_at_once(parcels):
            for parcel in parcels:
                hops.append(parcel.hop)
                parcel.hop = 0
            await send(parcels)

        broker._now, broker._send = lambda: clock[0], send_at_once
        return broker

    await push(await restart(), job(delay=delay))
    held = []
    while not held:
        clock[0] += hops[-1]
        broker = await restart()
        held = await claim(broker, 1, certain=False)
        if not held:
            await broker.close()
    assert due <= clock[0] < due + 1
    assert 1 < len(hops) < 25
    assert (held[0].kind, held[0].attempt) == ("claimed", 1)
    await settle(broker, held)
    assert await claim(broker) == []


async def test_a_long_delay_waits_in_the_broker(rig):
    broker = await rig.broker()
    await push(broker, job(delay=30 * 86400), job(run_at=time.time() + 1200))
    assert await claim(broker) == []
    stats = (await broker.counts(["default"], only=True))["default"]
    assert (stats.pending, stats.ready, stats.completed) == (2, 0, None)


async def test_a_fast_clock_at_the_pusher_delays_nothing(rig):
    pusher, worker = await rig.broker(), await rig.broker()
    pusher._now = lambda: time.time() + 300
    await push(pusher, job(0), job(1, delay=1))
    assert sorted(numbers(await claim_some(worker, 2))) == [0, 1]


async def test_an_early_message_that_was_redelivered_spends_nothing(rig):
    broker = await rig.broker()
    await rig.send_raw(envelope.pack(job(), time.time(), due=time.time() + 2.5))
    broker._inbox.move = lambda: None  # It dies before it can send the next hop.
    assert await claim(broker, certain=False) == []
    await rig.crash(broker)
    [held] = await claim_some(await rig.broker())
    assert (held.kind, held.attempt) == ("claimed", 1)


async def test_a_manual_claim_takes_queues_in_order_and_keeps_nothing(rig):
    broker = await rig.broker("high", "low")
    await push(broker, job(2, "low"), job(3, "low"), job(1, "high"))
    assert numbers(await claim(broker, 2, ("high", "low"))) == [1, 2]
    assert numbers(await claim(await rig.broker(), 2, ("high", "low"))) == [3]


async def test_prefetching_keeps_the_order_of_queues(rig):
    broker, queues = await rig.broker("high", "low"), ("high", "low")
    await push(broker, *(job(0, "low") for _ in range(5)), *(job(1, "high") for _ in range(20)))
    async with watching(broker, 1, queues) as held:
        order = []
        for _ in range(25):
            held = held or await claim_some(broker, queues=queues, certain=False)
            order += numbers(held)
            await settle(broker, held)
            held = None
    assert order == [1] * 20 + [0] * 5


async def test_unwatch_hands_back_unspent_and_forgives_nothing(rig):
    broker = await rig.broker()
    await push(broker, job(0))
    await rig.crash(broker, *await claim(broker))
    broker = await rig.broker("default", "idle")
    async with watching(broker, 20, ("idle",)):
        pass
    task = asyncio.create_task(broker.watch(["default"], 20, lambda: None))
    await push(broker, job(1), job(2))
    await eventually(lambda: prefetched(broker) == 3)
    task.cancel()
    await broker.unwatch()
    await broker.close()
    held = await claim_some(await rig.broker(), 3)
    assert sorted((*numbers([d]), d.kind, d.attempt) for d in held) == [
        (0, "abandoned", 1),
        (1, "claimed", 1),
        (2, "claimed", 1),
    ]


async def test_a_certain_claim_sees_what_prefetching_has_not_brought_yet(rig):
    broker = await rig.broker()
    async with watching(broker, 2):
        for n in range(5):
            await push(broker, job(n))
            held = await claim(broker)
            assert numbers(held) == [n]
            await settle(broker, held)
        assert await claim(broker) == []


async def test_nothing_is_prefetched_beside_a_job_that_may_kill_the_worker(rig):
    broker, once = await rig.broker(), pack_retry(Retry(max_attempts=1))
    async with watching(broker, 10, retry=once):
        await eventually(lambda: broker._prefetching)
        last_chance = envelope.Stamp(died=True, reprieved=True)
        bodies = [envelope.pack(job(n), time.time()) for n in range(6)]
        parcels = [Parcel("default", envelope.restamp(body, last_chance)) for body in bodies]
        await broker._send(parcels)
        [killer] = await claim_some(broker, certain=False, retry=once)
        assert not broker._prefetching
        assert not list(broker._inbox)
        others = await claim_some(heir := await rig.broker(), 5)
        assert {delivery.kind for delivery in others} == {"claimed"}
        await settle(heir, others)
        await settle(broker, [killer])
        await push(broker, job())
        await eventually(lambda: prefetched(broker))


async def test_jobs_that_wait_too_long_in_a_busy_worker_go_to_another(rig, monkeypatch):
    monkeypatch.setattr(claiming, "PATIENCE", 0.2)
    busy, idle = await rig.broker(), await rig.broker()
    async with watching(busy, 1):
        await push(busy, job())
        await eventually(lambda: prefetched(busy))
        await eventually(lambda: not busy._prefetching)
        [held] = await claim_some(idle)
        assert (held.kind, held.attempt) == ("claimed", 1)


async def test_claims_fail_while_the_link_is_down_and_then_recover(rig, proxy):
    broker = await rig.broker(url=proxy.through(rig.url))
    await claim(broker, certain=False)
    task = asyncio.create_task(broker.watch(["default"], 5, lambda: None))
    await eventually(lambda: broker._prefetching)
    proxy.refuse()
    for watch in (task, broker.watch(["default"], 5, lambda: None)):
        with pytest.raises(UnavailableError):
            await watch
        with pytest.raises(UnavailableError):
            await claim(broker, certain=False)
    proxy.heal()
    woken = asyncio.Event()
    task = asyncio.create_task(broker.watch(["default"], 5, woken.set))
    await woken.wait()

    async def push_and_claim():  # On SQS, the poll that was cut off may still be given the first.
        await push(broker, job(4))
        return await claim(broker, certain=False)

    assert set(numbers(await eventually(push_and_claim))) == {4}
    task.cancel()


async def test_clear_drops_ready_jobs_only(rig):
    broker = await rig.broker()
    await push(broker, job(0))
    running = await claim(broker)
    await push(broker, *(job(1) for _ in range(45)), job(2, delay=600))
    await rig.send_raw(envelope.pack(job(3), time.time(), due=time.time() + 600))
    assert await broker.clear("default", 30) == 30
    await push(broker, job(4), job(5, run_at=time.time() - 60))
    assert await broker.clear("default", 30) == 15
    assert (await broker.counts(["default"], only=True))["default"].pending == 4
    assert await settle(broker, running, "pending") == []
    assert sorted(numbers(await claim_some(broker, 3))) == [0, 4, 5]


@pytest.mark.parametrize(
    ("options", "complaint"), [("colour=red", "unknown option"), ("prefix=a b", "prefix")]
)
def test_bad_options_are_refused(backend, options, complaint):
    base = "sqs://" if backend == "sqs" else "amqp://127.0.0.1/"
    with pytest.raises(ConfigurationError, match=complaint):
        create_backend(parse_url(f"{base}?{options}"), create=True)
