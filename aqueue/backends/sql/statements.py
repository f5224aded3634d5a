"""The pieces of SQL that the dialects build their statements from, and the values they take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from aqueue.model.job import Job, Outcome, Plan

#: In the order of `Delivery`'s fields, after `worker_retry`.
DELIVERY = (
    "id, name, queue, args, options, {attempt}, scheduled_for, expires_at, died, "
    "cancel_requested, progress"
)
CLAIM_ORDER = "priority DESC, run_at, id"
IN_TIME = "(expires_at IS NULL OR expires_at > :now)"
#: These two say it without naming the state, so that no planner prefers a state's index to the id.
LEASED = "lease_until IS NOT NULL"
PENDING = "lease_until IS NULL AND finished_at IS NULL"

#: What a claim changes.
CLAIM = """
    state = 'in_progress', attempts = attempts + 1, token = :token, lease_until = :now + :lease,
    worker_retry = :worker_retry,
    unique_slot = CASE WHEN unique_waiting THEN NULL ELSE unique_slot END
"""


class Indexes(NamedTuple):
    """The words that lead a statement to an index. By default each state has a partial one."""

    #: Ready jobs are ordered within a queue, and held ones within a gate.
    queue: str = "queue"
    gate: str = "gate"
    claim_order: str = CLAIM_ORDER
    #: The other states are ordered by a time. `timed` follows the condition that names one.
    timed: str = ""
    run_at: str = "run_at"
    lease_until: str = "lease_until"
    finished_at: str = "finished_at"
    newest_first: str = "finished_at DESC, queue DESC, id DESC"
    overdue: str = f"expires_at <= :now AND {PENDING} ORDER BY expires_at"


def insert_jobs(*, job_id: str, args: str, plan: str) -> str:
    """An insert that lacks only its FROM. `plan` goes before each of `Plan`'s field names."""
    due = f"COALESCE({plan}run_at, :now) + {plan}delay"
    return f"""
        INSERT INTO aqueue_jobs (
            id, args, name, queue, options, priority, unique_slot, unique_waiting,
            state, run_at, scheduled_for, expires_at, created_at
        )
        SELECT {job_id}, {args}, {plan}name, {plan}queue, {plan}options, {plan}priority,
            {plan}unique_slot, {plan}unique_waiting,
            CASE WHEN {due} > :now THEN 'scheduled' ELSE 'ready' END,
            {due}, COALESCE({plan}scheduled_for, {due}),
            COALESCE({plan}expires_at, :now + {plan}expires_in), :now
    """


def by_plan(jobs: Sequence[Job]) -> list[tuple[Plan, list[Job]]]:
    """Unique slots come in order, so that two pushes don't deadlock over them."""
    groups: dict[int, list[Job]] = {}
    plan = group = None
    for job in jobs:
        if job.plan is not plan or group is None:
            plan = job.plan
            group = groups.setdefault(id(plan), [])
        group.append(job)
    pairs = [(group[0].plan, group) for group in groups.values()]
    return sorted(pairs, key=lambda pair: pair[0].unique_slot or "")


class Change(NamedTuple):
    """What ending a lease writes to the job's row."""

    next_state: str
    #: The job is pending again.
    waits: bool = False
    #: None keeps the due time, and so the job's place in line.
    delay: float | None = None
    refund: int = 0
    next_error: str | None = None
    next_died: bool = False
    next_result: bytes | None = None
    next_gate: str | None = None


#: Job id, token, change.
Ending = tuple[str, int, Change]

_COMPLETED = Change("completed")


def ending(outcome: Outcome) -> Ending:
    status, error, result = outcome.status, outcome.error, outcome.result
    if status == "completed" and error is None and result is None:
        change = _COMPLETED
    elif status == "pending":
        state = "scheduled" if outcome.delay else "ready"
        delay = None if outcome.refund and not outcome.delay else outcome.delay
        change = Change(state, True, delay, int(outcome.refund), error, outcome.died)
    else:
        change = Change(status, False, None, int(outcome.refund), error, False, result)
    return outcome.delivery.id, outcome.delivery.token, change


def are_alike(endings: Sequence[Ending]) -> bool:
    """Whether they share a token and a change, as the jobs of one claim mostly do."""
    return len({each[1:] for each in endings}) == 1


def end_lease(change: str) -> str:
    """The SET list for a `Change`. `change` goes before each of its field names.

    The token stays, so that a repeat can tell that it has been done. No expression reads a column
    that an earlier one sets, because MySQL would show it the new value.
    """
    goes_on = f"{change}waits AND NOT cancel_requested"
    return f"""
        state = CASE WHEN {change}waits AND cancel_requested THEN 'cancelled'
            ELSE {change}next_state END,
        finished_at = CASE WHEN {goes_on} THEN NULL ELSE :now END,
        unique_slot = CASE WHEN {goes_on} THEN unique_slot ELSE NULL END,
        run_at = COALESCE(:now + {change}delay, run_at),
        attempts = attempts - {change}refund,
        error = CASE WHEN {change}refund = 1 THEN error ELSE {change}next_error END,
        died = {change}next_died, result = {change}next_result, gate = {change}next_gate,
        lease_until = NULL
    """


def where(**filters: Any) -> str:
    """Equality conditions for the filters that are given, each with a leading AND."""
    return "".join(f" AND {name} = :{name}" for name, value in filters.items() if value is not None)
