"""The retry policy, and the one decision that follows a failed attempt."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import msgspec

from aqueue.model.durations import Duration, to_seconds
from aqueue.model.errors import GiveUp, RetryAfter
from aqueue.model.names import check_count


@dataclass(frozen=True, init=False)
class Retry:
    """How often to try a job. The delay doubles per attempt, give or take `jitter` of itself."""

    max_attempts: int
    base_delay: float
    max_delay: float
    jitter: float

    def __init__(
        self,
        max_attempts: int = 10,
        base_delay: Duration = 10,
        max_delay: Duration = 3600,
        jitter: float = 0.1,
    ) -> None:
        if not 0 <= jitter <= 1:
            raise ValueError(f"jitter must be from 0 to 1, not {jitter}")
        vars(self).update(
            max_attempts=check_count(max_attempts, "max_attempts"),
            base_delay=to_seconds(base_delay, "base_delay"),
            max_delay=to_seconds(max_delay, "max_delay"),
            jitter=float(jitter),
        )

    def backoff(self, attempt: int, roll: float) -> float:
        """The delay after attempt number `attempt`, given a random `roll` from 0 to 1."""
        doubled = min(self.base_delay * 2.0 ** min(attempt - 1, 200), self.max_delay)
        return min(doubled * (1 + self.jitter * (2 * roll - 1)), self.max_delay)


def pack_retry(retry: Retry) -> str:
    return f"[{retry.max_attempts},{retry.base_delay},{retry.max_delay},{retry.jitter}]"


@lru_cache(maxsize=256)
def unpack_retry(packed: str) -> Retry:
    return Retry(*msgspec.json.decode(packed, type=tuple[int, float, float, float]))


class Decision(NamedTuple):
    status: Literal["pending", "failed", "expired"]
    delay: float = 0.0


def decide(
    retry: Retry,
    attempt: int,
    error: BaseException,
    *,
    now: float,
    expires_at: float | None,
    roll: float,
) -> Decision:
    """What becomes of a job whose attempt number `attempt` just failed with `error`."""
    if expires_at is not None and now >= expires_at:
        return Decision("expired")
    if attempt >= retry.max_attempts or isinstance(error, GiveUp):
        return Decision("failed")
    delay = error.seconds if isinstance(error, RetryAfter) else retry.backoff(attempt, roll)
    if expires_at is not None and now + delay >= expires_at:
        return Decision("expired")
    return Decision("pending", delay)
