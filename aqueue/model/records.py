"""What inspection and maintenance return."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from aqueue.model.job import Status


@dataclass(frozen=True, slots=True)
class BackendInfo:
    #: Such as "PostgreSQL".
    title: str
    #: Its URL, without credentials or options.
    address: str
    #: False on the brokers, whose jobs can't be listed, looked up, cancelled or paused.
    keeps_history: bool
    clears_delayed: bool


@dataclass(frozen=True, slots=True)
class Progress:
    done: float
    total: float | None


@dataclass(frozen=True, slots=True)
class JobRecord:
    """A job as its backend holds it. `args` has its `Sensitive` values redacted."""

    id: str
    name: str
    queue: str
    status: Status
    attempts: int
    #: None until a worker's policy applies, if the job has none of its own.
    max_attempts: int | None
    error: str | None
    args: dict[str, Any]
    run_at: datetime
    expires_at: datetime | None
    created_at: datetime
    finished_at: datetime | None
    priority: int
    metadata: dict[str, str]
    progress: Progress | None


@dataclass(frozen=True, slots=True)
class FailedJob:
    """The record of a job that was given up on."""

    id: str
    job_id: str
    #: None for the bound connection.
    connection: str | None
    queue: str
    name: str
    #: In full, `Sensitive` values too. Show `redacted_args` to people.
    args: dict[str, Any] = field(repr=False)
    redacted_args: dict[str, Any]
    #: None if the job used its worker's policy.
    max_attempts: int | None
    attempts: int
    status: Status
    exception: str
    message: str
    failed_at: datetime
    expires_at: datetime | None
    metadata: dict[str, str]
    #: Its place in the order of records, so that paging goes on even if it is forgotten.
    _cursor: tuple[float, int] = field(repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class FailureGroup:
    """The records of one job that failed with one exception."""

    name: str
    exception: str
    count: int
    first_failed_at: datetime
    last_failed_at: datetime


@dataclass(frozen=True, slots=True)
class Stats:
    """Jobs by stored status. None stands for a figure that the backend doesn't know."""

    pending: int | None = 0
    in_progress: int | None = 0
    completed: int | None = 0
    failed: int | None = 0
    expired: int | None = 0
    cancelled: int | None = 0
    #: The pending jobs that a worker could claim now.
    ready: int | None = 0
    #: Seconds since the oldest of those was due; 0 when none is ready.
    oldest_ready_age: float | None = 0.0


@dataclass(frozen=True, slots=True)
class Throughput:
    """How many jobs finished, by status, in the interval that begins at `start`."""

    start: datetime
    counts: dict[Status, int]


@dataclass(frozen=True, slots=True)
class Schedule:
    """A job that has `cron=`."""

    name: str
    cron: str
    timezone: str
    queue: str
    #: The latest tick for which a job was pushed.
    last_run: datetime | None
    next_run: datetime


@dataclass(slots=True)
class MaintenanceReport:
    requeued: int = 0
    failed: int = 0
    #: Both recovered attempts and waiting jobs that were past their deadline.
    expired: int = 0


@dataclass(slots=True)
class RetryReport:
    retried: int = 0
    #: Records that were kept, because they couldn't be retried.
    failed: int = 0
