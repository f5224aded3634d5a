"""Jobs going into and out of MySQL. Server and driver both pay by the cell, so few are sent."""

from collections.abc import Sequence
from typing import Any

import msgspec

from aqueue.backends.base import ClaimRequest
from aqueue.backends.sql.statements import by_plan
from aqueue.db.link import Row
from aqueue.db.mysql_sql import join_rows, render
from aqueue.model.job import Delivery, Job

_DUE = "(coalesce(:run_at, created_at) + :delay)"
#: A column, its value, and the fields of a plan that call for it. Otherwise it keeps its default.
_OPTIONAL = (
    ("priority", ":priority", ("priority",)),
    ("unique_slot", ":unique_slot", ("unique_slot",)),
    ("unique_waiting", ":unique_waiting", ("unique_waiting",)),
    ("created_at", ":now", ("run_at", "delay", "scheduled_for", "expires_at", "expires_in")),
    ("run_at", _DUE, ("run_at", "delay", "scheduled_for")),
    ("state", "if(run_at > created_at, 'scheduled', 'ready')", ("run_at", "delay")),
    ("scheduled_for", "coalesce(:scheduled_for, run_at)", ("run_at", "delay", "scheduled_for")),
    ("expires_at", "coalesce(:expires_at, created_at + :expires_in)", ("expires_at", "expires_in")),
)
_DEFAULTS = {"priority": 0, "delay": 0.0, "unique_waiting": False}

#: One cell of three lines: the id, what neighbours mostly share, and the arguments.
PICKED = """concat_ws(
    x'0a', id,
    concat_ws(
        ' ', queue, hex(options), attempts + 1, scheduled_for, coalesce(expires_at, ''), died,
        cancel_requested, coalesce(hex(progress), ''), name
    ),
    args
)"""


def inserts(jobs: Sequence[Job], skip_conflicts: bool) -> list[str]:
    groups = [(msgspec.structs.asdict(plan), group) for plan, group in by_plan(jobs)]
    used = {
        name for plan, _ in groups for name, value in plan.items() if value != _DEFAULTS.get(name)
    }
    optional = [each for each in _OPTIONAL if not used.isdisjoint(each[2])]
    columns = "".join(f", {column}" for column, _, _ in optional)
    values = ":name,:queue,:options" + "".join(f",{value}" for _, value, _ in optional)
    rows = []
    for plan, group in groups:
        shared = render(values, plan)
        rows += [f"('{job.id}',x'{job.args.hex()}',{shared})" for job in group]
    head = f"INSERT INTO aqueue_jobs (id, args, name, queue, options{columns}) VALUES "
    return list(join_rows(head, rows, " ON DUPLICATE KEY UPDATE id = id" if skip_conflicts else ""))


def read_picked(rows: Sequence[Row], request: ClaimRequest, now: float) -> list[Delivery]:
    token, retry = request.token, request.worker_retry
    deliveries = []
    known = None
    for (cell,) in rows:
        job_id, shared, args = cell.split(b"\n", 2)
        if shared != known:
            known, (name, queue, *rest) = shared, _read_shared(shared)
        deliveries.append(Delivery(token, now, retry, job_id.decode(), name, queue, args, *rest))
    return deliveries


def _read_shared(shared: bytes) -> tuple[Any, ...]:
    queue, options, attempt, due, deadline, died, cancel, progress, name = shared.decode(
        errors="replace"
    ).split(" ", 8)
    return (
        *(name, queue, bytes.fromhex(options), int(attempt), float(due)),
        float(deadline) if deadline else None,
        *(died == "1", cancel == "1", bytes.fromhex(progress) or None),
    )
