# ruff: noqa: F811
"""SQS against moto, with replies injected where moto is kinder than AWS."""

import asyncio
import json
import re
import time
from collections import Counter
from email.utils import formatdate

import pytest
from botocore.exceptions import ClientError

from aqueue.backends import create_backend
from aqueue.model.errors import (
    BackendError,
    ConfigurationError,
    PayloadTooLargeError,
    SchemaError,
    TransientError,
    UnavailableError,
)
from aqueue.support.urls import parse_url
from tests.backends.brokers import (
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
from tests.servers import free_port

pytestmark = pytest.mark.backends("sqs")

ALLOWED_TEXT = re.compile("[\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]+")


def intercept(broker, operation, handler):
    """Route one of the SDK's operations through `handler(real, **parameters)`."""
    sdk = broker._client._client
    real = getattr(sdk, operation)
    setattr(sdk, operation, lambda **parameters: handler(real, **parameters))


def fail_entries(broker, operation, which, code, *, ours, times=1):
    """Answer 200, with the chosen entries left undone and listed under `Failed`."""

    async def handler(real, Entries, **parameters):
        nonlocal times
        failing = [entry for entry in Entries if which(entry)] if times else []
        times -= bool(failing)
        rest = [entry for entry in Entries if entry not in failing]
        reply = await real(Entries=rest, **parameters) if rest else {}
        failed = [{"Id": entry["Id"], "SenderFault": ours, "Code": code} for entry in failing]
        return reply | {"Failed": failed}

    intercept(broker, operation, handler)


def holding(n):
    return lambda entry: entry["MessageBody"].endswith(f'{{"n": {n}}}')


async def in_queue(broker):
    stats = (await broker.counts(["default"], only=True))["default"]
    return stats.pending + stats.in_progress


async def test_migrate_creates_queues_that_keep_messages_14_days(rig):
    broker = await rig.broker()
    assert await broker.migrate(["default", "mail"]) == [f"Created the queue {rig.prefix}mail"]
    assert (await broker._queues.attributes("mail"))["MessageRetentionPeriod"] == "1209600"
    assert await broker.prepare(["default", "mail"]) == []


async def test_a_missing_queue_names_the_command_and_spares_other_jobs(rig):
    broker, stray = await rig.broker(), job(0, "nowhere")
    refused = await push(broker, stray, job(1))
    assert list(refused) == [stray.id]
    assert isinstance(refused[stray.id], SchemaError)
    assert numbers(await claim(broker)) == [1]
    with pytest.raises(SchemaError, match="aqueue migrate"):
        await broker.prepare(["nowhere"])


async def test_prepare_reports_short_retention_and_a_redrive_policy(rig):
    broker = await rig.broker()
    target = (await broker._queues.attributes("default"))["QueueArn"]
    policy = json.dumps({"deadLetterTargetArn": target, "maxReceiveCount": 3})
    with rig.sqs() as sqs:
        sqs.create_queue(QueueName=rig.prefix + "theirs", Attributes={"RedrivePolicy": policy})
    retention, redrive = await broker.prepare(["theirs"])
    assert "retention of 4 days" in retention
    assert "redrive policy" in redrive


async def test_a_send_that_partly_fails_is_completed_without_copies(rig):
    broker = await rig.broker()
    fail_entries(broker, "send_message_batch", holding(13), "InternalError", ours=False, times=3)
    assert await push(broker, *map(job, range(25))) == {}
    assert sorted(numbers(await claim(broker, 50))) == list(range(25))


async def test_a_refused_entry_fails_its_job_alone(rig):
    broker, jobs = await rig.broker(), [job(n) for n in range(5)]
    fail_entries(broker, "send_message_batch", holding(3), "InvalidParameterValue", ours=True)
    refused = await push(broker, *jobs)
    assert list(refused) == [jobs[3].id]
    assert isinstance(refused[jobs[3].id], BackendError)
    assert sorted(numbers(await claim(broker))) == [0, 1, 2, 4]


async def test_a_refused_entry_of_a_republish_keeps_its_original(rig):
    broker = await rig.broker()
    await push(broker, job(0), job(1))
    held = await claim(broker)
    fail_entries(broker, "send_message_batch", holding(1), "KmsDisabled", ours=True)
    with pytest.raises(UnavailableError, match="KmsDisabled"):
        await settle(broker, held, "pending")
    stats = (await broker.counts(["default"], only=True))["default"]
    assert (stats.ready, stats.in_progress) == (1, 1)
    assert await settle(broker, held, "pending", repeated=True) == []
    assert await in_queue(broker) == 2


async def test_a_delete_that_partly_fails_is_repeated(rig):
    broker = await rig.broker()
    await push(broker, job(0), job(1))
    held = await claim(broker)
    fail_entries(broker, "delete_message_batch", lambda e: e["Id"] == "1", "Internal", ours=False)
    with pytest.raises(TransientError):
        await settle(broker, held)
    assert await settle(broker, held, repeated=True) == []
    assert await in_queue(broker) == 0


@pytest.mark.parametrize("code", ["ReceiptHandleIsInvalid", "MessageNotInflight"])
async def test_a_stale_receipt_is_a_lost_lease_and_sends_no_retry(rig, code):
    broker = await rig.broker()
    await push(broker, job(0), job(1))
    kept, stale = await claim(broker)
    operation = "change_message_visibility_batch"
    fail_entries(broker, operation, lambda entry: entry["Id"] == "1", code, ours=True)
    assert await broker.renew([kept, stale], 60) == [stale]
    assert [lost.delivery for lost in await settle(broker, [kept, stale], "pending")] == [stale]
    assert await in_queue(broker) == 2


async def test_a_delete_that_did_nothing_brings_the_job_back_as_a_dead_attempt(rig):
    broker = await rig.broker()

    async def pretend(real, Entries, **parameters):
        return {"Successful": [{"Id": entry["Id"]} for entry in Entries]}

    intercept(broker, "delete_message_batch", pretend)
    await push(broker, job())
    [held] = await claim(broker, lease=1)
    assert await settle(broker, [held]) == []
    [again] = await claim_some(broker)
    assert (again.id, again.kind, again.reprieve) == (held.id, "abandoned", True)


async def test_a_duplicate_of_a_held_message_is_not_run_beside_it(rig):
    broker, deleted = await rig.broker(), []

    async def twice(real, **parameters):
        reply = await real(**parameters)
        firsts = [m | {"ReceiptHandle": "superseded"} for m in reply.get("Messages", [])]
        return reply | {"Messages": firsts + reply.get("Messages", [])}

    async def note(real, Entries, **parameters):
        deleted.extend(entry["ReceiptHandle"] for entry in Entries)
        return await real(Entries=Entries, **parameters)

    intercept(broker, "receive_message", twice)
    intercept(broker, "delete_message_batch", note)
    async with watching(broker, 10):
        await push(broker, job())
        await eventually(lambda: prefetched(broker))
        [held] = await claim(broker, certain=False)
        assert await settle(broker, [held]) == []
    assert deleted != ["superseded"]
    assert await in_queue(broker) == 0


async def test_false_empty_short_polls_do_not_fool_a_certain_claim(rig):
    broker = await rig.broker("high", "low")

    async def only_long_polls(real, **parameters):
        return await real(**parameters) if parameters["WaitTimeSeconds"] else {}

    intercept(broker, "receive_message", only_long_polls)
    await push(broker, job(2, "low"), job(1, "high"))
    assert numbers(await claim(broker, 1, ("high", "low"))) == [1]
    assert not list(broker._inbox)
    [low] = await claim(broker, 1, ("high", "low"))
    assert (numbers([low]), low.kind, low.attempt) == ([2], "claimed", 1)
    await push(broker, job(3, "low"))
    assert await broker.clear("low", 100) == 1


async def test_polls_that_get_no_answer_are_not_taken_for_an_empty_queue(rig):
    broker, answering = await rig.broker(), asyncio.Event()

    async def stalled(real, **parameters):
        if parameters["WaitTimeSeconds"]:
            await answering.wait()
        return await real(**parameters)

    intercept(broker, "receive_message", stalled)
    async with watching(broker, 5):
        await eventually(broker._polls)
        await push(broker, job(1))
        asyncio.get_running_loop().call_later(1.5, answering.set)  # Well past `wait`.
        assert numbers(await claim(broker)) == [1]


async def test_clearing_a_backlog_takes_few_round_trips(rig):
    """One request after another wouldn't end within the deadline, far from the service."""
    broker, under_way = await rig.broker(), [0]

    async def count(real, **parameters):
        under_way.append(under_way[-1] + 1)
        reply = await real(**parameters)
        under_way.append(under_way[-1] - 1)
        return reply

    intercept(broker, "receive_message", count)
    await push(broker, *map(job, range(60)))
    assert await broker.clear("default", 55) == 55
    assert max(under_way) == 5


async def test_a_job_over_the_queues_own_size_limit_fails_alone(rig):
    with rig.sqs() as sqs:
        small = {"MaximumMessageSize": "1024"}
        sqs.create_queue(QueueName=rig.prefix + "default", Attributes=small)
    broker, large = await rig.broker(), job(args=b"1" * 2000)
    refused = await push(broker, job(0), large, job(1))
    assert {key: type(error) for key, error in refused.items()} == {large.id: PayloadTooLargeError}
    assert sorted(numbers(await claim(broker))) == [0, 1]


async def test_opening_finds_out_that_the_service_is_away(rig):
    away = re.sub("endpoint=[^&]+", f"endpoint=http://127.0.0.1:{free_port()}", rig.url)
    with pytest.raises(UnavailableError, match="can't be reached"):
        await rig.broker(url=away, create=False)


async def test_opening_needs_good_credentials_but_no_right_to_the_default_queue(rig):
    broker, codes = await rig.broker(create=False), ["AccessDenied", "InvalidClientTokenId"]

    async def refuse(real, **parameters):
        raise ClientError({"Error": {"Code": codes.pop(0)}}, "GetQueueUrl")

    intercept(broker, "get_queue_url", refuse)
    await broker.open()
    with pytest.raises(ConfigurationError, match="InvalidClientTokenId"):
        await broker.open()


async def test_a_failed_tls_handshake_is_named_and_not_waited_out(rig):
    with pytest.raises(UnavailableError, match="SSL") as caught:
        await rig.broker(url=rig.url.replace("endpoint=http", "endpoint=https"))
    assert not isinstance(caught.value, TransientError)


async def test_an_endpoint_that_is_another_service_is_a_setting(rig):
    broker = await rig.broker()

    async def a_web_page(real, **parameters):
        return {"ResponseMetadata": {"HTTPStatusCode": 200}}

    intercept(broker, "get_queue_url", a_web_page)
    with pytest.raises(ConfigurationError, match="not SQS"):
        await broker.prepare(["other"])


async def test_requests_keep_within_what_sqs_takes(rig):
    broker = await rig.broker()

    async def strictly(real, Entries, **parameters):
        assert len(Entries) <= 10
        assert sum(len(entry["MessageBody"].encode()) for entry in Entries) <= 2**20
        assert all(ALLOWED_TEXT.fullmatch(entry["MessageBody"]) for entry in Entries)
        assert all(entry["DelaySeconds"] in range(901) for entry in Entries)
        return await real(Entries=Entries, **parameters)

    def with_text(text, **plan):
        return job(args=json.dumps({"n": text}, ensure_ascii=False).encode(), **plan)

    intercept(broker, "send_message_batch", strictly)
    texts = ["\ufffe \\\uffff \0 \x7f 😀", *["é" * 200_000] * 3, *"abcdefghijkl"]
    swollen, binary = with_text("\uffff" * 300_000), job(args=b"\xff\0")
    refused = await push(broker, *map(with_text, texts), job(delay=5000), swollen, binary)
    assert refused.keys() == {swollen.id, binary.id}
    assert isinstance(refused[swollen.id], PayloadTooLargeError)
    assert sorted(numbers(await claim(broker, 50))) == sorted(texts)


async def test_a_renewal_never_shortens_a_lease_or_asks_for_more_than_12_hours(rig):
    broker, asked = await rig.broker(), []

    async def note(real, Entries, **parameters):
        asked.extend(entry["VisibilityTimeout"] for entry in Entries)
        return await real(Entries=Entries, **parameters)

    intercept(broker, "change_message_visibility_batch", note)
    await push(broker, job())
    [held] = await claim(broker, lease=30)
    assert await broker.renew([held], 5) == []
    assert asked == []
    held.receipt.handle.received_at -= 12 * 3600 - 100
    assert await broker.renew([held], 600) == []
    assert 30 < asked[0] < 100


async def test_prefetched_messages_stay_hidden(rig):
    broker, rival = await rig.broker(), await rig.broker()
    async with watching(broker, 5, lease=1):
        await push(broker, job())
        await eventually(lambda: prefetched(broker))
        until = time.monotonic() + 3
        while time.monotonic() < until:
            assert await claim(rival) == []
        [held] = await claim(broker, certain=False, lease=1)
    assert (held.kind, held.attempt) == ("claimed", 1)


async def test_stopping_lets_an_open_poll_return_and_hands_back_what_it_got(rig):
    broker, release = await rig.broker(), asyncio.Event()
    await claim(broker, certain=False)
    await push(broker, job())
    got = []

    async def slowly(real, **parameters):
        got.append(await real(**parameters))
        await release.wait()
        return got[-1]

    intercept(broker, "receive_message", slowly)
    watch = asyncio.create_task(broker.watch(["default"], 5, lambda: None))
    await eventually(lambda: got)
    watch.cancel()
    asyncio.get_running_loop().call_later(0.1, release.set)
    await broker.unwatch()
    [held] = await claim(await rig.broker())
    assert (held.kind, held.attempt) == ("claimed", 1)


async def test_full_batches_cost_three_requests_for_ten_jobs(rig):
    broker, requests = await rig.broker(), Counter()

    def count(event_name, **_):
        requests[event_name] += 1

    broker._client._client.meta.events.register("before-call.sqs", count)
    await push(broker, *map(job, range(200)))
    async with watching(broker, 50) as first:
        await settle(broker, first + await claim_some(broker, 199, certain=False))
    assert requests.total() <= 0.35 * 200, requests


async def test_times_go_by_the_services_clock_when_ours_is_off(rig):
    broker = await rig.broker()

    async def five_minutes_on(real, **parameters):
        reply = await real(**parameters)
        reply["ResponseMetadata"]["HTTPHeaders"]["date"] = formatdate(
            time.time() + 300, usegmt=True
        )
        return reply

    intercept(broker, "receive_message", five_minutes_on)
    await push(broker, job())
    [held] = await claim(broker)
    assert held.now == pytest.approx(time.time() + 300, abs=30)


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("sqs://?wait=21", "at most 20"),
        ("sqs://?wait=0", "positive"),
        ("sqs://?endpoint=127.0.0.1:1", "http"),
        ("sqs://?endpoint=http://me:hunter2%40127.0.0.1:1", "http"),
        ("sqs://key:hunter2@", "credentials come from"),
    ],
)
def test_bad_urls_are_refused(url, complaint):
    with pytest.raises(ConfigurationError, match=complaint) as caught:
        create_backend(parse_url(url), create=True)
    assert "hunter2" not in str(caught.value)


async def test_a_name_that_is_too_long_is_refused(rig):
    broker = await rig.broker()
    with pytest.raises(ConfigurationError, match="80 characters"):
        await broker.migrate(["q" * 65])
