"""Finding jobs, looking at one, and cancelling it."""

from starlette.responses import Response

from aqueue import FailedJob, JobNotFoundError
from aqueue.dashboard.visit import MOST_ROWS, Visit
from aqueue.model.ids import normal_id
from aqueue.model.job import STATUSES, to_status

_FEW = 5


async def search(visit: Visit) -> Response:
    """By id, job name or error text. Never by arguments, which would give secrets away."""
    text, app = visit.text("q"), visit.app
    if text is None:
        return visit.redirect("/jobs")
    if (found_id := normal_id(text)) is not None:
        if (record := await app.failed.get(found_id)) is not None:
            return _open_record(visit, record)
        return visit.redirect(f"/jobs/{found_id}")
    names = [name for name in app.job_names if name.casefold() == text.casefold()]
    if names and visit.connection.backend.keeps_history:
        return visit.redirect("/jobs", name=text if text in names else names[0])
    if names:
        return visit.redirect("/failures", name=names[0])
    return visit.redirect("/failures", message=text)


async def listing(visit: Visit) -> Response:
    connection = visit.connection
    if not connection.backend.keeps_history:
        return visit.render("no_history", backend=connection.backend)
    typed, queue, name = visit.text("status"), visit.text("queue"), visit.text("name")
    status, limit = None if typed is None else to_status(typed), visit.limit
    # With no status chosen, a few of each: a backend lists one status at a time.
    shown = limit if status else _FEW

    found = {
        each: await connection.history(each, shown + 1, queue, name=name)
        for each in ([status] if status else STATUSES)
    }
    return visit.render(
        "jobs",
        found=found,
        shown=shown,
        more=min(4 * limit, MOST_ROWS),
        status=status,
        statuses=STATUSES,
        filters={"queue": queue, "name": name},
    )


async def detail(visit: Visit) -> Response:
    connection, job_id = visit.connection, visit.path["id"]
    keeps_history = connection.backend.keeps_history
    job = await connection.get(job_id) if keeps_history else None
    if job is None:
        for record in await visit.app.failed.list(1, job_id=job_id):
            return _open_record(visit, record)
        why = "it may have been pruned" if keeps_history else "a broker's jobs can't be looked up"
        if visit.app.connection_names:
            why += ". If it is on another connection, switch to that one"
        raise JobNotFoundError(f"no job or record has the id {job_id!r:.80}; {why}")
    gave_up = job.status in ("failed", "expired")
    records = await connection.failed.list(5, job_id=job.id) if gave_up else []
    return visit.render("job", job=job, records=records)


async def confirm_cancel(visit: Visit) -> Response:
    job = await visit.connection.get(visit.path["id"])
    if job is None:
        raise JobNotFoundError("that job is gone")
    return visit.render("confirm_cancel", job=job)


async def cancel(visit: Visit) -> Response:
    cancelled = await visit.connection.cancel(visit.path["id"])
    return visit.redirect(
        f"/jobs/{visit.path['id']}", done="cancelled" if cancelled else "finished"
    )


def _open_record(visit: Visit, record: FailedJob) -> Response:
    """A named connection shows only its own records, and the bound one shows all."""
    connection = record.connection if record.connection == visit.connection_name else None
    return visit.redirect(f"/failures/{record.id}", connection=connection)
