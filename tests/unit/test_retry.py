from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aqueue import GiveUp, Retry, RetryAfter
from aqueue.model.retry import decide, pack_retry, unpack_retry

seconds = st.floats(0, 1e7)
policies = st.builds(Retry, st.integers(1, 2**31 - 1), seconds, seconds, st.floats(0, 1))
attempts = st.integers(1, 2**31 - 1) | st.integers(1, 12)
rolls = st.floats(0, 1)
errors = st.sampled_from([ValueError(), GiveUp(), RetryAfter(30)])


def decision(retry, attempt, error=None, expires_at=None, roll=0.5):
    return decide(retry, attempt, error or ValueError(), now=1000, expires_at=expires_at, roll=roll)


def test_the_defaults():
    assert Retry() == Retry(10, timedelta(seconds=10), timedelta(hours=1), 0.1)
    delays = [decision(Retry(11), attempt).delay for attempt in range(1, 11)]
    assert delays == [10, 20, 40, 80, 160, 320, 640, 1280, 2560, 3600]
    assert [decision(Retry(), 1, roll=roll).delay for roll in (0, 1)] == [9, 11]


@pytest.mark.parametrize(
    ("attempt", "error", "expires_at", "expected"),
    [
        (3, None, 1000, ("expired", 0)),
        (1, GiveUp(), 1000, ("expired", 0)),
        (3, None, 1001, ("failed", 0)),
        (1, GiveUp(), None, ("failed", 0)),
        (3, RetryAfter(1), None, ("failed", 0)),
        (1, None, 1010, ("expired", 0)),
        (1, None, 1010.001, ("pending", 10)),
        (1, RetryAfter(9000), None, ("pending", 9000)),
    ],
)
def test_the_order_of_the_rules(attempt, error, expires_at, expected):
    assert decision(Retry(3), attempt, error, expires_at) == expected


@given(policies, attempts, errors, st.none() | st.floats(0, 1e5), rolls)
def test_a_job_goes_on_only_with_attempts_and_time_to_spare(retry, attempt, error, deadline, roll):
    status, delay = decision(retry, attempt, error, deadline, roll)
    if status == "pending":
        assert attempt < retry.max_attempts
        assert not isinstance(error, GiveUp)
        assert deadline is None or 1000 + delay < deadline
        assert delay == 30 if isinstance(error, RetryAfter) else 0 <= delay <= retry.max_delay
    elif status == "expired":
        assert deadline is not None
    else:
        assert attempt >= retry.max_attempts or isinstance(error, GiveUp)


@given(policies, attempts, rolls)
def test_the_backoff_never_shrinks(retry, attempt, roll):
    assert retry.backoff(attempt, roll) <= retry.backoff(attempt + 1, roll)


@given(policies)
def test_a_policy_is_saved_exactly(retry):
    assert unpack_retry(pack_retry(retry)) == retry


@pytest.mark.parametrize(
    "wrong",
    [{"max_attempts": 0}, {"base_delay": -1}, {"max_delay": float("nan")}, {"jitter": 2}],
)
def test_a_bad_policy_names_its_field(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        Retry(**wrong)
