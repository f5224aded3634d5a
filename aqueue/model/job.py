"""A job on its way into a backend, out of it, and back in with its outcome.

Moments are seconds since 1970, by the backend's clock where it has one.
"""

from typing import Any, Literal

from msgspec import Struct

Status = Literal["pending", "in_progress", "completed", "failed", "expired", "cancelled"]
FINISHED: tuple[Status, ...] = ("completed", "failed", "expired", "cancelled")
STATUSES: tuple[Status, ...] = ("pending", "in_progress", *FINISHED)


def to_status(typed: str, among: tuple[Status, ...] = STATUSES) -> Status:
    text = str(typed).strip().lower().replace("-", "_").replace(" ", "_")
    for status in among:
        if text == status or (text, status) == ("canceled", "cancelled"):
            return status
    raise ValueError(f"status must be one of {', '.join(among)}, not {typed!r:.80}")


class Plan(Struct, frozen=True, gc=False):
    """All that a push says about a job but its arguments. Jobs pushed alike share one object."""

    name: str
    queue: str
    #: A packed `SavedOptions`, which a backend stores and returns without looking inside.
    options: bytes = b""
    priority: int = 0
    #: The job is due `delay` after `run_at`, or after the push if that is None.
    run_at: float | None = None
    delay: float = 0.0
    #: The deadline is `expires_at`, else `expires_in` after the push, else none.
    expires_at: float | None = None
    expires_in: float | None = None
    #: What the handler is told. None means the time at which the job is first due.
    scheduled_for: float | None = None
    #: 32 hex characters that at most one unfinished job may hold.
    unique_slot: str | None = None
    #: Free the slot at the first claim, not when the job finishes.
    unique_waiting: bool = False


class Job(Struct, gc=False):
    id: str
    #: A JSON object by parameter name, opaque to a backend.
    args: bytes
    plan: Plan


class Delivery(Struct, eq=False):
    """A job held under a lease. Every change to it is conditional on `token`."""

    token: int
    #: The backend's clock when it handed the job over.
    now: float
    #: The packed policy of the worker that made the latest claim, if there was one.
    worker_retry: str | None
    id: str
    name: str
    queue: str
    args: bytes
    options: bytes
    #: Attempts spent, this one included. Taking a job over doesn't count one.
    attempt: int
    scheduled_for: float
    expires_at: float | None
    #: The previous attempt ended without an outcome: its process may have been killed.
    died: bool = False
    cancel_requested: bool = False
    #: The latest packed progress and checkpoint.
    progress: bytes | None = None
    #: `claimed` is to be run. The others were taken over only to be settled: `abandoned` when
    #: its lease ended (or a broker redelivered it), `overdue` when it waited past its deadline.
    kind: Literal["claimed", "abandoned", "overdue"] = "claimed"
    #: Why the message couldn't be read: `UndecodableJobError` fails the attempt like any error;
    #: `ForeignMessageError`, with the raw bytes in `args`, is given up on at once.
    problem: Exception | None = None
    #: For `abandoned`: the job may never have started, and hasn't yet had its one extra run.
    reprieve: bool = False
    #: The adapter's own handle on the message.
    receipt: Any = None


class Outcome(Struct, eq=False):
    """What is to become of a delivery. It is already decided; a backend only stores it."""

    delivery: Delivery
    #: Never `in_progress`. `pending` becomes `cancelled` if a cancel was requested meanwhile.
    status: Status
    #: For `pending`: seconds from now until the job is due.
    delay: float = 0.0
    #: Replaces the stored error, except that a refund leaves that as it is.
    error: str | None = None
    #: Give back the attempt that the claim counted.
    refund: bool = False
    #: The next delivery's `died`.
    died: bool = False
    #: For `completed`: the packed return value, unless that was None.
    result: bytes | None = None


class StoredJob(Struct):
    """A job as a backend that keeps state shows it."""

    id: str
    name: str
    queue: str
    status: Status
    attempts: int
    args: bytes
    options: bytes
    worker_retry: str | None
    error: str | None
    result: bytes | None
    progress: bytes | None
    run_at: float
    expires_at: float | None
    created_at: float
    finished_at: float | None
