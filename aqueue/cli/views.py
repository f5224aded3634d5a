"""What is shown of a job and of a record. A record's full arguments never get past here."""

from dataclasses import fields
from typing import Any

from aqueue import FailedJob, JobRecord


def record_json(record: FailedJob) -> dict[str, Any]:
    shown = {field.name: getattr(record, field.name) for field in fields(record) if field.repr}
    shown["args"] = shown.pop("redacted_args")
    return shown


def record_row(record: FailedJob) -> dict[str, Any]:
    return {
        "ID": record.id,
        "Failed (UTC)": record.failed_at,
        "Connection": record.connection,
        "Queue": record.queue,
        "Name": record.name,
        "Attempts": record.attempts,
        "Exception": _exception(record),
        "Arguments": record.redacted_args or None,
    }


def record_fields(record: FailedJob) -> dict[str, Any]:
    return {
        "Job": record.job_id,
        "Name": record.name,
        "Status": record.status,
        "Connection": record.connection,
        "Queue": record.queue,
        "Attempts": _attempts(record),
        "Failed (UTC)": record.failed_at,
        "Deadline (UTC)": record.expires_at,
        "Exception": _exception(record),
        "Arguments": record.redacted_args,
        "Metadata": record.metadata or None,
    }


def job_row(job: JobRecord) -> dict[str, Any]:
    when = {"Finished (UTC)": job.finished_at} if job.finished_at else {"Due (UTC)": job.run_at}
    return {
        "ID": job.id,
        **when,
        "Queue": job.queue,
        "Name": job.name,
        "Attempts": job.attempts or None,
        "Arguments": job.args or None,
        "Error": job.error,
    }


def job_fields(job: JobRecord) -> dict[str, Any]:
    progress = job.progress and (job.progress.done, job.progress.total)
    return {
        "Name": job.name,
        "Status": job.status,
        "Queue": job.queue,
        "Priority": job.priority or None,
        "Attempts": _attempts(job),
        "Progress": progress and " of ".join(f"{n:,.15g}" for n in progress if n is not None),
        "Created (UTC)": job.created_at,
        "Due (UTC)": job.run_at,
        "Deadline (UTC)": job.expires_at,
        "Finished (UTC)": job.finished_at,
        "Error": job.error,
        "Arguments": job.args,
        "Metadata": job.metadata or None,
    }


def _exception(record: FailedJob) -> str:
    return f"{record.exception}: {record.message}" if record.message else record.exception


def _attempts(job: JobRecord | FailedJob) -> str:
    return f"{job.attempts} of {job.max_attempts}" if job.max_attempts else str(job.attempts)
