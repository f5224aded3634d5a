"""The records of jobs that were given up on: by group, one by one, retried or forgotten."""

from collections import Counter
from datetime import datetime, timedelta

from starlette.responses import Response

from aqueue import FailedJob, FailureGroup, JobNotFoundError
from aqueue.app.failed import Filters
from aqueue.dashboard.visit import MOST_ROWS, PAGE, Visit

#: A record's time is rounded to this on its way out of the store.
_TICK = timedelta(microseconds=1)
_MOST_REASONS = 20


async def groups(visit: Visit) -> Response:
    failed, limit = visit.connection.failed, visit.limit
    found = await failed.groups(limit + 1, **_filters(visit))
    return visit.render(
        "failures",
        groups=[(each, await _latest(visit, each)) for each in found[:limit]],
        more=min(4 * limit, MOST_ROWS) if len(found) > limit else None,
        filters=_given(visit),
    )


async def group(visit: Visit) -> Response:
    failed, filters = visit.connection.failed, _group_filters(visit)
    found = await failed.groups(1, **filters)
    after = visit.text("after")
    if after is not None and await failed.get(after) is None:  # Retried or forgotten meanwhile.
        return visit.redirect("/failures/group", **_given(visit))
    records = await failed.list(PAGE + 1, after, **filters) if found else []
    return visit.render(
        "group",
        group=found[0] if found else None,
        records=records[:PAGE],
        after=after,
        has_next=len(records) > PAGE,
        filters=_given(visit),
    )


async def record(visit: Visit) -> Response:
    return visit.render("record", record=await _record(visit))


async def confirm_group(visit: Visit, *, changed: bool = False) -> Response:
    action = _action(visit)
    found = await visit.connection.failed.groups(1, **_group_filters(visit))
    if not found:
        return visit.redirect("/failures/group", **_given(visit))
    # What is confirmed is the records counted here, and not those that fail while someone reads.
    until = found[0].last_failed_at + _TICK
    counted = {"until": until.isoformat(), "count": found[0].count, **_given(visit)}
    return visit.render(
        "confirm",
        409 if changed else 200,
        action=action,
        subject=found[0],
        count=found[0].count,
        changed=changed,
        filters=_given(visit),
        target=visit.url(f"/failures/group/{action}", **counted),
        back=visit.url("/failures/group", **_given(visit)),
    )


async def change_group(visit: Visit) -> Response:
    failed, filters, action = visit.connection.failed, _group_filters(visit), _action(visit)
    filters["until"] = datetime.fromisoformat(visit.text("until") or "")
    # A record is stamped just before its commit, so one can still turn up among those counted.
    if await failed.count(**filters) > visit.number("count"):
        return await confirm_group(visit, changed=True)
    if action == "forget":
        return visit.redirect("/failures", done="forgot", n=await failed.forget_all(**filters))
    form = await visit.form()
    reasons: Counter[str] = Counter()

    def note(record_id: str, reason: str) -> None:
        if reason in reasons or len(reasons) < _MOST_REASONS:
            reasons[reason] += 1

    report = await failed.retry_all(
        expires_in=_seconds(form.get("expires_in")),
        spread=_seconds(form.get("spread")) or 0,
        on_kept=note,
        **filters,
    )
    if not report.failed:
        return visit.redirect("/failures", done="retried", n=report.retried)
    back = visit.url("/failures/group", **_given(visit))
    return visit.render("kept", report=report, reasons=reasons.most_common(), back=back)


async def confirm_record(visit: Visit) -> Response:
    action, found = _action(visit), await _record(visit)
    return visit.render(
        "confirm",
        action=action,
        subject=found,
        count=1,
        changed=False,
        filters={},
        target=visit.url(f"/failures/{found.id}/{action}"),
        back=visit.url(f"/failures/{found.id}"),
    )


async def change_record(visit: Visit) -> Response:
    failed, action, found = visit.connection.failed, _action(visit), await _record(visit)
    if action == "forget":
        done, count = "forgot", int(await failed.forget(found.id))
    else:
        await failed.retry(found.id, _seconds((await visit.form()).get("expires_in")))
        done, count = "retried", 1
    return visit.redirect(
        "/failures/group", name=found.name, exception=found.exception, done=done, n=count
    )


async def _record(visit: Visit) -> FailedJob:
    if (found := await visit.connection.failed.get(visit.path["id"])) is None:
        raise JobNotFoundError("there is no such record; it may have been retried or forgotten")
    return found


async def _latest(visit: Visit, group: FailureGroup) -> str:
    """The message of one of the group's newest records."""
    filters = _filters(visit)
    filters.update(
        {"name": group.name, "exception": group.exception, "since": group.last_failed_at - _TICK}
    )
    return "".join(each.message for each in await visit.connection.failed.list(1, **filters))


def _given(visit: Visit) -> dict[str, str | None]:
    """The filters as the address has them. A group's two are exact, and may be empty."""
    exact = "exception" in visit.query
    return {
        "name": visit.query.get("name") if exact else visit.text("name"),
        "exception": visit.query.get("exception"),
        "queue": visit.text("queue"),
        "message": visit.text("message"),
    }


def _filters(visit: Visit) -> Filters:
    given = _given(visit)
    return Filters(
        name=given["name"],
        exception=given["exception"],
        queue=given["queue"],
        message_contains=given["message"],
    )


def _group_filters(visit: Visit) -> Filters:
    filters = _filters(visit)
    if filters["name"] is None or filters["exception"] is None:
        raise ValueError("a group is named by its job and its exception")
    return filters


def _action(visit: Visit) -> str:
    action: str = visit.path["action"]
    if action not in ("retry", "forget"):
        raise JobNotFoundError("there is no such page")
    return action


def _seconds(text: str | None) -> float | None:
    return float(text) if text else None
