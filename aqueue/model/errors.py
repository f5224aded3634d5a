"""Every error that aqueue raises, and the three that a handler raises to steer its job."""

from collections.abc import Sequence
from typing import Any

from aqueue.model.durations import Duration, to_seconds


class AqueueError(Exception):
    """The base of aqueue's errors. A bad argument raises ValueError or TypeError instead."""


class ConfigurationError(AqueueError):
    """A setting, URL, credential or driver is missing or wrong."""


class SchemaError(ConfigurationError):
    """The tables or queues are missing, or are of another version than this code."""


class UnsupportedError(AqueueError):
    """The backend can't do what was asked."""


class BackendError(AqueueError):
    """The server refused a call."""


class UnavailableError(BackendError):
    """The server can't be reached, or didn't answer in time."""


class TransientError(UnavailableError):
    """A dropped link, deadlock, busy database or read-only reply: worth repeating at once."""


class PayloadTooLargeError(AqueueError):
    """A job is larger than its backend takes."""


class PartialPushError(AqueueError):
    """`push_many` stopped partway. `stored` has a `JobRef` for each job known to be stored."""

    def __init__(self, message: str, stored: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.stored = list(stored)


class FailedJobWriteError(AqueueError):
    """The failed-jobs store didn't take a record, so its job was not deleted."""


class RetryRefusedError(AqueueError):
    """A record can't be retried, and was kept."""


class JobNotFoundError(AqueueError):
    """No job or record has that id."""


class JobFailedError(AqueueError):
    """The job ended without a result."""


class ResultTimeoutError(AqueueError, TimeoutError):
    """The job hadn't finished when `result` stopped waiting for it."""


class WorkerStuckError(AqueueError):
    """Every slot holds a handler that was told to stop and hasn't."""


class UnknownJobError(AqueueError):
    """No job with that name is registered in this process."""


class UndecodableJobError(AqueueError):
    """A stored job doesn't fit this code: its arguments changed, or its format is newer."""


class ForeignMessageError(AqueueError):
    """A message on a broker's queue is no job at all."""


class JobTimeoutError(AqueueError):
    """An attempt ran past its timeout."""


class ProcessDiedError(AqueueError):
    """The child process that ran an attempt ended before the attempt did."""


class LeaseExpiredError(AqueueError):
    """The worker that held a job stopped renewing its lease."""


class DeadlinePassedError(AqueueError):
    """A job's deadline passed before it could start."""


class GiveUp(AqueueError):
    """Raise in a handler to fail the job now, skipping its remaining attempts."""


class _Delay(AqueueError):
    def __init__(self, seconds: Duration) -> None:
        self.seconds = to_seconds(seconds, "seconds")
        super().__init__(self.seconds)

    def __str__(self) -> str:
        return f"run again in {self.seconds:g} s"


class RetryAfter(_Delay):
    """Raise in a handler to fail this attempt and choose the delay before the next."""


class Snooze(_Delay):
    """Raise in a handler to run again later without spending an attempt."""
