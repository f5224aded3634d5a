"""One delivery in this process's hands: what is known of it, and how it ends."""

import asyncio
import random
from contextvars import ContextVar
from datetime import datetime
from time import monotonic
from typing import Any, Literal

from msgspec import Struct

from aqueue.model.codec import redact_all
from aqueue.model.durations import to_datetime
from aqueue.model.errors import (
    AqueueError,
    DeadlinePassedError,
    ForeignMessageError,
    LeaseExpiredError,
    Snooze,
    UnsupportedError,
)
from aqueue.model.job import Delivery, Outcome
from aqueue.model.options import SavedOptions
from aqueue.model.progress import pack_report, read_checkpoint
from aqueue.model.retry import Retry, decide
from aqueue.model.sensitive import NO_SECRETS, Secrets
from aqueue.model.text import describe
from aqueue.runtime.definition import Definition

Interruption = Literal["timeout", "cancelled", "stopping", "lost"]


class Failure(Struct):
    error: BaseException
    secrets: Secrets
    #: The class name and the masked message, fit to be stored.
    exception: str
    message: str

    @property
    def text(self) -> str:
        if isinstance(self.error, LeaseExpiredError | DeadlinePassedError):
            return self.message
        return f"{self.exception}: {self.message}" if self.message else self.exception


class PackedResult(Struct):
    """A return value that another process has already encoded, or found that it can't."""

    result: bytes | None
    error: str | None


class Attempt(Struct, eq=False):
    delivery: Delivery
    #: None if this process doesn't know the job.
    definition: Definition | None
    options: SavedOptions
    retry: Retry
    #: These two are by the monotonic clock.
    received_at: float
    renewed_at: float
    #: Whether the backend has room for progress and a result.
    keeps_state: bool

    task: "asyncio.Task[None] | None" = None
    #: The handler is under way, in a form that a cancellation can reach.
    cancellable: bool = False
    #: Seconds that the handler may run, and when they end.
    timeout: float | None = None
    times_out_at: float | None = None
    interruption: Interruption | None = None
    interrupted_at: float = 0.0
    #: Listeners were told of the claim, and are owed its outcome.
    announced: bool = False
    gate_keys: list[str] | None = None
    #: The latest progress report that the backend is known to have.
    saved_progress: bytes | None = None
    #: Seconds in its slot. Taken only while there is a meter.
    ran_for: float | None = None

    outcome: Outcome | None = None
    failure: Failure | None = None
    record_id: str | None = None
    #: A settle that began with this attempt was sent, and may have been applied.
    sent: bool = False
    #: The backend has answered; `lost` if it said that the job was no longer ours.
    stored: bool = False
    lost: bool = False

    def now(self) -> float:
        """The backend's clock, carried forward by ours."""
        return self.delivery.now + monotonic() - self.received_at

    @property
    def is_suspect(self) -> bool:
        """It may be what kills its process, and one more death would be its last."""
        return self.delivery.died and self.delivery.attempt >= self.retry.max_attempts

    @property
    def gives_up(self) -> bool:
        return self.outcome is not None and self.outcome.status in ("failed", "expired")

    @property
    def secrets(self) -> Secrets:
        definition = self.definition
        return NO_SECRETS if definition is None else definition.codec.secrets(self.delivery.args)

    def interrupt(self, why: Interruption) -> None:
        if self.interruption is None:
            self.interruption, self.interrupted_at = why, monotonic()
            if self.cancellable and self.task is not None:
                self.task.cancel()

    def must_not_run(self) -> bool:
        """Decide the outcome of a delivery that is only to be settled, and say if this is one."""
        delivery = self.delivery
        if delivery.cancel_requested:
            self.outcome = Outcome(delivery, "cancelled")
        elif isinstance(delivery.problem, ForeignMessageError):
            self.outcome = Outcome(delivery, "failed", error=self._blame(delivery.problem))
        elif delivery.kind == "abandoned":
            self._died()
        elif delivery.kind == "overdue" or (
            delivery.expires_at is not None and self.now() >= delivery.expires_at
        ):
            error = self._blame(DeadlinePassedError("Job execution deadline passed"))
            self.outcome = Outcome(delivery, "expired", 0.0, error, delivery.kind == "claimed")
            delivery.kind = "overdue"
        return self.outcome is not None

    def complete(self, result: Any = None) -> None:
        outcome = self.outcome = Outcome(self.delivery, "completed")
        if result is not None and self.definition is not None and self.keeps_state:
            if type(result) is PackedResult:
                outcome.result, outcome.error = result.result, result.error
                return
            try:
                outcome.result = self.definition.results.encode(result)
            except Exception as error:  # The work is done all the same.
                outcome.error = f"The result was not stored: {describe(error)[1]}"

    def fail(self, error: BaseException) -> None:
        delivery = self.delivery
        if isinstance(error, Snooze):
            self.outcome = Outcome(delivery, "pending", error.seconds, refund=True)
            return
        status, delay = decide(
            self.retry,
            delivery.attempt,
            error,
            now=self.now(),
            expires_at=delivery.expires_at,
            roll=random.random(),
        )
        self.outcome = Outcome(delivery, status, delay, self._blame(error))

    def hand_back(self, delay: float = 0.0) -> None:
        """Return the job as it was before the claim."""
        self.failure = None
        self.outcome = Outcome(
            self.delivery, "pending", delay, refund=True, died=self.delivery.died
        )

    def _died(self) -> None:
        self.fail(LeaseExpiredError("Worker lease expired"))
        assert self.outcome is not None
        if self.outcome.status == "failed" and self.delivery.reprieve:
            self.hand_back()
        self.outcome.died = True

    def _blame(self, error: BaseException) -> str:
        secrets = self.secrets
        self.failure = Failure(error, secrets, *describe(error, secrets))
        return self.failure.text


class RunningJob:
    """An attempt, as handlers, middleware and listeners see it."""

    __slots__ = ("_attempt",)

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} id={self.id} attempt={self.attempt}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunningJob) and other._attempt is self._attempt

    def __hash__(self) -> int:
        return id(self._attempt)

    @property
    def id(self) -> str:
        return self._attempt.delivery.id

    @property
    def name(self) -> str:
        return self._attempt.delivery.name

    @property
    def queue(self) -> str:
        return self._attempt.delivery.queue

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self._attempt.delivery.attempt

    @property
    def max_attempts(self) -> int:
        return self._attempt.retry.max_attempts

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._attempt.options.metadata)

    @property
    def scheduled_for(self) -> datetime:
        """When the job was first due. The same on every attempt."""
        return to_datetime(self._attempt.delivery.scheduled_for)

    @property
    def cancel_requested(self) -> bool:
        """The handler should stop: it was cancelled, timed out or lost, or its worker is stopping.

        An `async def` handler is also cancelled. A thread can only look here.
        """
        return self._attempt.interruption is not None

    @property
    def redacted_args(self) -> dict[str, Any]:
        definition, args = self._attempt.definition, self._attempt.delivery.args
        return redact_all(args) if definition is None else definition.codec.redact(args)

    @property
    def checkpoint(self) -> Any:
        """The latest checkpoint given to `progress`, in this attempt or an earlier one."""
        return read_checkpoint(self._attempt.delivery.progress)

    def progress(self, done: float, total: float | None, checkpoint: Any = None) -> None:
        """Returns at once, and is safe in threads. The report is stored within a second."""
        if not self._attempt.keeps_state:
            raise UnsupportedError("a broker has nowhere to keep a job's progress")
        delivery = self._attempt.delivery
        delivery.progress = pack_report(done, total, checkpoint, delivery.progress)


current: ContextVar[Attempt] = ContextVar("aqueue_attempt")


def current_job() -> RunningJob:
    """The job whose handler is running."""
    try:
        return RunningJob(current.get())
    except LookupError:
        raise AqueueError("current_job() works only while a job is being run") from None
