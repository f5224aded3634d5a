"""A gate is the stored side of one limit for one key: who has a place, and who is held back."""

from collections.abc import Callable

from msgspec import Struct

from aqueue.model.job import Delivery

#: The most jobs that one revision frees at a gate.
FREE_AT_ONCE = 1000


class Gate(Struct):
    """A gate as a backend shows it. One that doesn't exist yet has the defaults."""

    #: Text of at most 255 bytes.
    key: str
    #: Job id to token. The backend leaves out a job that is no longer in progress under that
    #: token, so a place is freed exactly once however its attempt ends.
    holders: dict[str, int] = {}
    #: Opaque to a backend.
    state: bytes = b""
    #: Whether jobs are held back here. May be true when the last of them was cancelled or expired.
    holding: bool = False
    #: When to look at the gate again.
    review_at: float = 0.0


class GateChange(Struct):
    key: str
    holders: dict[str, int]
    state: bytes
    #: None deletes the gate, and is only given when it holds nothing back.
    review_at: float | None
    #: Claimed jobs to hold back here, if their token still matches: pending again with the
    #: attempt refunded and their due time kept, but not ready. As with any pending outcome,
    #: one whose cancel was requested is cancelled instead.
    hold: list[Delivery] = []
    #: How many held jobs to make ready, in claim order, before `hold` is applied. Those of
    #: a paused queue can't use a place, so up to `FREE_AT_ONCE` of them go uncounted.
    free: int = 0


#: Given the backend's clock and the gates by key. Pure, so a backend may call it more than once.
Revise = Callable[[float, dict[str, Gate]], list[GateChange]]
