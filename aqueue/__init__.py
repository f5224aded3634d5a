"""An asyncio job queue that never drops a job: it is held, recorded or both."""

from aqueue.app.connection import QueueConnection
from aqueue.app.failed import FailedJobs
from aqueue.app.jobs import JobFunction, JobPusher, JobRef, PreparedJob
from aqueue.app.queue import JobQueue
from aqueue.model.errors import (
    AqueueError,
    BackendError,
    ConfigurationError,
    FailedJobWriteError,
    GiveUp,
    JobFailedError,
    JobNotFoundError,
    JobTimeoutError,
    PartialPushError,
    PayloadTooLargeError,
    ProcessDiedError,
    ResultTimeoutError,
    RetryAfter,
    RetryRefusedError,
    SchemaError,
    Snooze,
    TransientError,
    UnavailableError,
    UndecodableJobError,
    UnknownJobError,
    UnsupportedError,
    WorkerStuckError,
)
from aqueue.model.limits import Limit
from aqueue.model.records import (
    BackendInfo,
    FailedJob,
    FailureGroup,
    JobRecord,
    MaintenanceReport,
    Progress,
    RetryReport,
    Schedule,
    Stats,
    Throughput,
)
from aqueue.model.retry import Retry
from aqueue.model.sensitive import Sensitive
from aqueue.runtime.attempt import RunningJob, current_job
from aqueue.runtime.listeners import Listener
from aqueue.runtime.manual import Claim
from aqueue.worker import Worker

__all__ = [
    "AqueueError",
    "BackendError",
    "BackendInfo",
    "Claim",
    "ConfigurationError",
    "FailedJob",
    "FailedJobWriteError",
    "FailedJobs",
    "FailureGroup",
    "GiveUp",
    "JobFailedError",
    "JobFunction",
    "JobNotFoundError",
    "JobPusher",
    "JobQueue",
    "JobRecord",
    "JobRef",
    "JobTimeoutError",
    "Limit",
    "Listener",
    "MaintenanceReport",
    "PartialPushError",
    "PayloadTooLargeError",
    "PreparedJob",
    "ProcessDiedError",
    "Progress",
    "QueueConnection",
    "ResultTimeoutError",
    "Retry",
    "RetryAfter",
    "RetryRefusedError",
    "RetryReport",
    "RunningJob",
    "Schedule",
    "SchemaError",
    "Sensitive",
    "Snooze",
    "Stats",
    "Throughput",
    "TransientError",
    "UnavailableError",
    "UndecodableJobError",
    "UnknownJobError",
    "UnsupportedError",
    "Worker",
    "WorkerStuckError",
    "current_job",
]
