import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aqueue.backends.brokers import envelope
from aqueue.backends.brokers.envelope import OVERHEAD, Stamp, pack, restamp, unpack
from aqueue.model.codec import MAX_PAYLOAD
from aqueue.model.durations import to_datetime
from aqueue.model.errors import ForeignMessageError, UndecodableJobError
from aqueue.model.ids import new_job_id, normal_id
from aqueue.model.job import Job, Plan
from aqueue.model.names import check_name
from aqueue.model.options import MAX_OPTIONS
from aqueue.model.retry import Retry, pack_retry, unpack_retry

NOW = 1_800_000_000.25
BODY = pack(Job("ab" * 16, b'{"n":1}', Plan("work", "default", b'{"timeout":5.0}')), NOW)
STAMP, HEAD, OPTIONS, ARGS = BODY.split(b"\n")

moments = st.floats(0, 2.5e11)
counts = st.integers(0, 2**31 - 1)
retries = st.builds(
    Retry, st.integers(1, 2**31 - 1), st.floats(0, 3e10), st.floats(0, 3e10), st.floats(0, 1)
)
stamps = st.builds(
    Stamp, moments, counts, counts, st.booleans(), st.booleans(), retries.map(pack_retry)
)
names = st.text(min_size=1, max_size=50).filter(str.isprintable)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=40),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=6,
)


def read(body):
    """Unpack, and check all that the runtime and the failed-jobs store rely on."""
    found = unpack(body, NOW)
    assert normal_id(found.head.id) == found.head.id
    check_name(found.head.name)
    for moment in (found.head.scheduled_for, found.head.expires_at, found.stamp.due):
        to_datetime(moment)
    assert len(found.args) <= MAX_PAYLOAD
    assert len(found.options) <= MAX_OPTIONS
    if found.stamp.worker_retry:
        unpack_retry(found.stamp.worker_retry)
    if isinstance(found.problem, ForeignMessageError):
        assert found.args == body[:MAX_PAYLOAD]
    else:
        assert unpack(restamp(body, found.stamp), NOW).args == found.args
    return found


@given(names, st.binary(), moments, st.none() | moments)
def test_a_job_comes_back_as_it_was_packed(name, args, run_at, expires_at):
    job = Job(new_job_id(), args, Plan(name, "q", b"{}", run_at=run_at, expires_at=expires_at))
    found = read(pack(job, NOW))
    assert found.problem is None
    assert (found.head.id, found.head.name, found.options, found.args) == (
        job.id,
        name,
        b"{}",
        args,
    )
    assert (found.head.scheduled_for, found.head.expires_at) == (run_at, expires_at)


def test_relative_times_count_from_the_push():
    head = read(pack(Job(new_job_id(), b"{}", Plan("w", "q", delay=5, expires_in=9)), NOW)).head
    assert (head.scheduled_for, head.expires_at) == (NOW + 5, NOW + 9)


@given(stamps)
def test_a_new_stamp_changes_neither_the_size_nor_the_job(stamp):
    body = restamp(BODY, stamp)
    assert len(body) == len(BODY)
    assert body.split(b"\n")[1:] == [HEAD, OPTIONS, ARGS]
    assert read(body).stamp == stamp


def test_the_largest_envelope_is_within_the_overhead():
    tiny = 1.2345678901234567e-300
    plan = Plan('"' * 200, "q", b"x" * MAX_OPTIONS, run_at=tiny, expires_at=tiny)
    body = pack(Job(new_job_id(), b"", plan), NOW + 0.1234567)
    widest = Stamp(
        tiny, 2**31 - 1, 2**31 - 1, False, False, pack_retry(Retry(2**31 - 1, *[tiny] * 3))
    )
    assert len(restamp(body, widest)) == len(body) <= OVERHEAD
    assert read(restamp(body, widest)).problem is None


@given(st.binary())
def test_arbitrary_bytes_are_a_foreign_message(body):
    assert isinstance(read(body).problem, ForeignMessageError)


@given(st.integers(0, len(BODY)), st.integers(0, 8), st.binary(max_size=8))
def test_a_damaged_envelope_is_read_or_foreign(at, removed, inserted):
    read(BODY[:at] + inserted + BODY[at + removed :])


@given(st.sampled_from(["version", "id", "name", "scheduled_for", "expires_at"]), values)
def test_any_value_in_the_head_is_read_or_foreign(field, value):
    head = json.dumps(json.loads(HEAD) | {field: value}).encode()
    read(b"\n".join([STAMP, head, OPTIONS, ARGS]))


@given(st.integers(0, 6), values)
def test_any_value_in_the_stamp_is_read_or_foreign(index, value):
    stamp = json.loads(STAMP)
    stamp[index] = value
    read(b"\n".join([json.dumps(stamp).encode(), HEAD, OPTIONS, ARGS]))


@pytest.mark.parametrize("retry", ["[0,1,1,0]", "[1,1,1,7]", "[", "[1,1e999,1,0]"])
def test_a_stamp_with_an_unusable_policy_is_foreign(retry):
    body = restamp(BODY, Stamp(worker_retry=retry))
    assert isinstance(read(body).problem, ForeignMessageError)


@pytest.mark.parametrize("line", range(4))
@pytest.mark.parametrize(
    "filler", [b"[", b'{"a":', b"9", b"\xff"], ids=["lists", "objects", "digits", "bytes"]
)
def test_an_oversized_or_deeply_nested_line_is_foreign(line, filler):
    lines = [STAMP, HEAD, OPTIONS, ARGS]
    lines[line] = b'{"more":' + filler * (MAX_PAYLOAD // len(filler) + 1)
    found = read(b"\n".join(lines))
    assert isinstance(found.problem, ForeignMessageError)
    assert len(found.args) == MAX_PAYLOAD


def test_deeply_nested_arguments_are_not_looked_into():
    args = b"[" * 1_000_000
    found = read(b"\n".join([STAMP, HEAD, OPTIONS, args]))
    assert (found.problem, found.args) == (None, args)


def test_each_foreign_message_gets_an_id_and_its_error_quotes_nothing():
    first, second = read(b"hunter2"), read(b"hunter2")
    assert first.head.id != second.head.id
    assert "hunter2" not in str(first.problem)


def test_a_newer_envelope_keeps_its_identity_where_that_can_be_read():
    head = json.dumps(json.loads(HEAD) | {"version": 2, "tenant": [1]}).encode()
    found = read(b"\n".join([STAMP, head, OPTIONS, ARGS]))
    assert isinstance(found.problem, UndecodableJobError)
    assert (found.head.id, found.head.name, found.args) == ("ab" * 16, "work", ARGS)


def test_a_newer_envelope_needs_only_its_stamp_and_version():
    found = read(restamp(STAMP + b'\n{"version":7}\n\x00\x01', Stamp(spent=3)))
    assert isinstance(found.problem, UndecodableJobError)
    assert (found.stamp.spent, found.head.name) == (3, envelope.NO_NAME)
