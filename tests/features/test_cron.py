import asyncio
import itertools
import logging
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aqueue import BackendError, JobQueue, Schedule, UnavailableError, Worker, current_job
from aqueue.backends.sql.sqlite import SqliteBackend
from aqueue.db.sqlite import clock_offsets
from aqueue.model.cron import Cron
from aqueue.runtime.scheduler import Scheduler
from tests.harness import drain, events, until, with_options

sqlite = pytest.mark.backends("sqlite")


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


@pytest.fixture
def set_clock(tmp_path):
    """Moves the clock of this test's SQLite files, which then runs on."""

    def set_to(moment):
        moment = at(moment) if isinstance(moment, str) else moment
        clock_offsets[str(tmp_path)] = moment.timestamp() - time.time()

    yield set_to
    clock_offsets.pop(str(tmp_path), None)


def schedule(app, cron, ticks=None, name="tick", **options):
    ticks = [] if ticks is None else ticks

    @app.job(name=name, cron=cron, **options)
    async def tick():
        ticks.append(current_job().scheduled_for)

    return ticks


async def test_three_workers_push_one_job_per_tick(make_app):
    # With no history, only the mark keeps a tick from being pushed twice.
    apps, ticks = [make_app(delete_on_success=True) for _ in range(3)], []
    async with AsyncExitStack() as stack:
        for app in apps:
            schedule(app, "* * * * * *", ticks)
            await stack.enter_async_context(Worker(app))
        await until(lambda: len(ticks) >= 3)
    assert len(set(ticks)) == len(ticks)
    assert {tick.microsecond for tick in ticks} == {0}
    [shown] = await apps[0].schedules()
    assert max(ticks) <= shown.last_run < shown.next_run


@sqlite
@pytest.mark.parametrize(
    ("start", "half_past_two", "noon"),
    [
        (
            "2026-03-28",
            ["2026-03-28 01:30", "2026-03-29 01:00", "2026-03-30 00:30"],
            ["2026-03-28 11:00", "2026-03-29 10:00", "2026-03-30 10:00"],
        ),
        (
            "2026-10-24",
            ["2026-10-24 00:30", "2026-10-25 00:30", "2026-10-26 01:30"],
            ["2026-10-24 10:00", "2026-10-25 11:00", "2026-10-26 11:00"],
        ),
    ],
)
async def test_three_workers_in_paris_over_a_clock_change(
    make_app, url, set_clock, start, half_past_two, noon
):
    app = make_app(with_options(url, poll_interval=0.002), lease=timedelta(days=9))
    nightly = schedule(app, "30 2 * * *", name="nightly", timezone="Europe/Paris")
    midday = schedule(app, "0 12 * * *", name="midday", timezone="Europe/Paris")
    minutely = schedule(app, "* * * * *", name="minutely", timezone="Europe/Paris")
    # Minute by minute through the night of the change, and in strides around it.
    minutes = sorted({*range(180, 62 * 60, 180), *range(24 * 60 - 5, 26 * 60 + 5)})
    moments = [at(start) + timedelta(minutes=minute) for minute in minutes]
    set_clock(start)
    await drain(app)
    async with Worker(app), Worker(app), Worker(app):
        for moment in moments:
            set_clock(moment + timedelta(seconds=1))
            await until(lambda: moment in minutely)  # noqa: B023
    await drain(app)
    assert nightly == list(map(at, half_past_two))
    assert midday == list(map(at, noon))
    assert minutely == moments


@given(
    st.sampled_from(["30 2 * * *", "*/30 2 * * *", "0,30 1-3 * * *", "7 * * * *", "5 30 2 * * *"]),
    st.sampled_from(["2026-03-29 01:00", "2026-10-25 01:00"]),
    st.integers(-9000, 9000),
    st.integers(0, 200_000),
)
def test_the_latest_tick_is_the_one_that_stepping_finds(expression, change, shift, span):
    cron, until_moment = Cron(expression, "Europe/Paris"), at(change).timestamp() + shift
    last, moment = None, until_moment - span
    while (following := cron.next_after(moment)) <= until_moment:
        assert following > moment
        last = moment = following
    assert cron.latest(until_moment - span, until_moment) == last


def test_in_a_repeated_hour_the_next_tick_is_never_a_past_one():
    second_pass = at("2026-10-25 01:10").timestamp()
    following = Cron("30 2 * * *", "Europe/Paris").next_after(second_pass)
    assert following == at("2026-10-26 01:30").timestamp()


def test_seconds_do_not_change_how_a_fixed_time_meets_a_clock_change():
    cron = Cron("15 30 2 * * *", "Europe/Paris")
    assert cron.next_after(at("2026-03-29").timestamp()) == at("2026-03-29 01:00:15").timestamp()
    after_first = at("2026-10-25 00:30:15").timestamp()
    assert cron.next_after(after_first) == at("2026-10-26 01:30:15").timestamp()


@sqlite
async def test_a_new_schedule_waits_and_after_downtime_only_the_latest_tick_runs(app, set_clock):
    ticks = schedule(app, "* * * * *", queue="mail")
    set_clock("2026-01-01 00:00:10")
    await drain(app)
    assert ticks == []
    assert await app.schedules() == [
        Schedule("tick", "* * * * *", "UTC", "mail", None, at("2026-01-01 00:01"))
    ]
    set_clock("2526-05-05 05:05:05")
    await drain(app)
    await drain(app)
    assert ticks == [at("2526-05-05 05:05")]
    assert (await app.schedules())[0].last_run == ticks[0]


@sqlite
async def test_a_changed_schedule_starts_with_its_next_tick(make_app, set_clock):
    old, new, ticks = make_app(), make_app(), []
    schedule(old, "0 3 * * *", ticks)
    schedule(new, "0 4 * * *", ticks)
    for moment, app in [("01-01 00:00", old), ("01-01 05:00", new), ("01-02 04:01", new)]:
        set_clock(f"2026-{moment}")
        await drain(app)
    set_clock("2026-01-03 03:30")
    await drain(old)  # Changed back.
    assert ticks == [at("2026-01-02 04:00")]


@sqlite
async def test_old_and_new_workers_share_their_ticks_during_a_deploy(make_app, url, set_clock):
    quick, ticks = with_options(url, poll_interval=0.002), []
    old, new = (make_app(quick, delete_on_success=True, lease=9999) for _ in range(2))
    schedule(old, "*/2 * * * *", ticks)
    schedule(new, "*/3 * * * *", ticks)
    schedulers = [Scheduler(app._loops.get(), None) for app in (old, new)]
    for minute in range(10):
        set_clock(f"2026-01-01 00:0{minute}:01")
        for scheduler in schedulers * 2:
            await scheduler.run_once()
    marks = old._loops.get().marks(None)[1]
    settled = (await marks.read())[1]
    for scheduler in schedulers:
        await scheduler.run_once()
        assert (await marks.read())[1] == settled  # Between ticks, neither undoes the other.
    await old.process_jobs(20)
    assert [tick.minute for tick in ticks] == [2, 3, 4, 6, 8, 9]


@sqlite
async def test_a_deploy_in_the_middle_of_a_push_does_not_repeat_it(make_app, set_clock):
    old, new, pushes = make_app(), make_app(), []
    schedule(old, "* * * * *")
    schedule(new, "@daily")

    class Interrupted(Scheduler):
        async def _push(self, plan, tick):
            pushes.append(tick)
            await Scheduler(new._loops.get(), None).run_once()
            return True

    scheduler = Interrupted(old._loops.get(), None)
    for moment in ("2026-01-01 12:00:01", "2026-01-01 12:01:01"):
        set_clock(moment)
        await scheduler.run_once()
    assert len(pushes) == 1


@sqlite
@pytest.mark.parametrize("pushed", [False, True])
async def test_a_crash_around_the_push_neither_loses_nor_repeats_the_tick(app, set_clock, pushed):
    class CrashError(Exception):
        pass

    class Crashing(Scheduler):
        async def _push(self, plan, tick):
            if pushed:
                await super()._push(plan, tick)
            raise CrashError

    ticks = schedule(app, "* * * * *")
    set_clock("2026-01-01 00:00:10")
    await drain(app)
    set_clock("2026-01-01 00:01:40")
    with pytest.raises(CrashError):
        await Crashing(app._loops.get(), None).run_once()
    await drain(app)
    assert len(ticks) == pushed  # The tick is still reserved.
    set_clock("2026-01-01 00:02:20")
    await drain(app)
    assert ticks == [at("2026-01-01 00:01"), at("2026-01-01 00:02")]


@sqlite
async def test_a_unique_key_skips_ticks_while_the_last_run_is_unfinished(app, set_clock):
    ticks = schedule(app, "* * * * *", unique_key="only")
    await app.pause("default")
    for minute in range(4):
        set_clock(f"2026-01-01 00:0{minute}:01")
        await drain(app)
    await app.resume("default")
    await drain(app)
    assert (await app.schedules())[0].last_run == at("2026-01-01 00:01")
    set_clock("2026-01-01 00:04:01")
    await drain(app)
    assert [tick.minute for tick in ticks] == [1, 4]


@sqlite
async def test_a_worker_pushes_only_for_its_connection_and_queues(make_app, new_url, set_clock):
    app = make_app(connections={"ledger": new_url("sqlite")})
    mail = schedule(app, "@hourly", name="mail", queue="mail")
    schedule(app, "@hourly", name="low", queue="low")
    ledger = schedule(app, "@hourly", name="ledger", queue="mail", connection="ledger")
    for moment in ("2026-01-01 00:30", "2026-01-01 01:30"):
        set_clock(moment)
        await drain(app, queues="mail")
    assert (len(mail), ledger, (await app.stats()).pending) == (1, [], 0)
    assert [each.name for each in await app.schedules()] == ["low", "mail"]
    assert [each.name for each in await app.connection("ledger").schedules()] == ["ledger"]


@pytest.mark.backends("postgres", "redis")
async def test_ticks_resume_after_an_outage(make_app, url, proxy, caplog):
    app = make_app(with_options(proxy.through(url), timeout=1))
    ticks = schedule(app, "* * * * * *")
    with caplog.at_level(logging.WARNING):
        async with Worker(app):
            await until(lambda: ticks)
            proxy.refuse()
            await until(lambda: events(caplog, "Cron ticks delayed"))
            proxy.heal()
            healed = datetime.now(UTC)
            await until(lambda: max(ticks) > healed)
    assert len(set(ticks)) == len(ticks)


@sqlite
async def test_a_refused_tick_is_tried_again_and_stops_no_other(app, set_clock, monkeypatch):
    refused, other = schedule(app, "@hourly", name="refused"), schedule(app, "@hourly")
    push, refusals = SqliteBackend.push, itertools.count()

    async def refuse(self, jobs, *, repeated):
        if jobs[0].plan.name == "refused" and not other:
            raise BackendError(f"full, {next(refusals)} times")
        return await push(self, jobs, repeated=repeated)

    monkeypatch.setattr(SqliteBackend, "push", refuse)
    set_clock("2026-01-01 00:30")
    await drain(app)
    set_clock("2026-01-01 01:30")
    async with Worker(app):
        await until(lambda: refused)
    assert refused == other == [at("2026-01-01 01:00")] and next(refusals) > 0


@sqlite
async def test_after_an_outage_of_the_queue_alone_only_the_latest_tick_runs(
    app, set_clock, monkeypatch
):
    """As on a broker, whose marks are in another server."""

    async def away(self, jobs, *, repeated):
        raise UnavailableError("away")

    ticks = schedule(app, "* * * * *")
    scheduler = Scheduler(app._loops.get(), None)
    with monkeypatch.context() as patch:
        patch.setattr(SqliteBackend, "push", away)
        for minute in range(5):
            set_clock(f"2026-01-01 00:0{minute}:10")
            await scheduler.run_once()
    await scheduler.run_once()
    await drain(app)
    assert ticks == [at("2026-01-01 00:04")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "* * *"}, "wrong number of fields"),
        ({"cron": ""}, "wrong number of fields"),
        ({"cron": "@reboot"}, "not valid"),
        ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
        ({"cron": "0 0 */31 2 1#5"}, "never comes"),
        ({"cron": "@daily", "timezone": "Europe/Pariss"}, "did you mean Europe/Paris"),
        ({"cron": "@daily", "timezone": "../x"}, "unknown time zone"),
        ({"cron": "@daily", "timezone": "Europe"}, "unknown time zone"),
        ({"timezone": "UTC"}, "no cron="),
    ],
)
def test_a_bad_schedule_is_refused_at_registration(options, cause):
    with pytest.raises(ValueError, match=cause):
        JobQueue().job(lambda: None, **options)


def test_a_zone_of_another_library_is_refused():
    class Paris(tzinfo):  # pytz's would tick twice on the day that the clocks go back.
        pass

    with pytest.raises(TypeError, match=r"a name .* or a ZoneInfo, not .*Paris"):
        Cron("@daily", Paris())
    assert Cron("@daily", timezone(timedelta(hours=2))).next_after(0) == 22 * 3600


def test_a_cron_job_with_required_parameters_is_refused():
    with pytest.raises(TypeError, match="sleep requires delay"):
        JobQueue().job(asyncio.sleep, cron="@daily")


def test_schedules_are_taken_as_people_type_them():
    clean = Cron("0 0 * * *", "America/New_York").version
    assert Cron(" 0  0 * * *\n", " america/new york").version == clean
    assert Cron("@Daily", ZoneInfo("America/New_York")).version == clean


def test_importing_aqueue_loads_neither_cron_nor_processes():
    heavy = "{'cronsim', 'aqueue.runtime.processes.pool', 'aqueue.testing'}"
    check = f"import aqueue, sys; assert not {heavy} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)
