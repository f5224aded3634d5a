"""`retry --all` over many records."""

import signal
import sqlite3
import time
from contextlib import closing

import psutil
import pytest

from tests.servers import wait_until


def query(sql):
    with closing(sqlite3.connect("jobs.db", timeout=60)) as database, database:
        return [row[0] for row in database.execute(sql)]


def make_records(cli, count, first=1):
    """Records of about 1 KB whose job ids count up. Each thousandth is of a job that is gone."""
    cli("migrate")
    query(f"""
        WITH RECURSIVE numbers(n) AS (
            SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {first + count - 1})
        INSERT INTO aqueue_failed_jobs (id, job_id, queue, name, attempts, status, exception,
            message, failed_at, scheduled_for, options, args)
        SELECT printf('f%031d', n), printf('%032d', n), 'default', iif(n % 1000, 'broken', 'gone'),
            1, 'failed', 'ValueError', 'it broke', 1e9 + n / 100, 1e9, x'',
            CAST(printf('{{"text":"%01000d"}}', n) AS blob)
        FROM numbers""")


def recorded():
    return {int(job_id) for job_id in query("SELECT job_id FROM aqueue_failed_jobs")}


def pending():
    return {int(job_id) for job_id in query("SELECT id FROM aqueue_jobs WHERE state = 'ready'")}


def start_and_freeze_midway(cli, jobs):
    process = cli.start("retry", "--all")
    wait_until(lambda: query("SELECT count(*) FROM aqueue_jobs")[0] >= jobs, "the first jobs")
    process.send_signal(signal.SIGSTOP)
    return process


@pytest.mark.parametrize("count", [20_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_killed_midway_it_loses_none_and_a_second_run_finishes(cli, count):
    make_records(cli, count)
    everything, gone = set(range(1, count + 1)), set(range(1000, count + 1, 1000))
    process = start_and_freeze_midway(cli, count // 4)
    process.kill()
    process.wait()
    assert recorded() > gone
    assert recorded() | pending() == everything

    result = cli("retry", "--all", code=1)
    assert result.stdout.endswith(f"failed {len(gone)}.\n")
    assert [line.split()[1] for line in result.stderr.splitlines()] == [
        f"f{number:031}" for number in sorted(gone)
    ]
    assert (recorded(), pending()) == (gone, everything - gone)


def test_a_record_made_after_it_began_is_left_alone(cli):
    make_records(cli, 2500)
    # While the first page is pushed back, another job is given up on.
    query("""
        CREATE TRIGGER meanwhile AFTER INSERT ON aqueue_jobs WHEN new.id + 0 = 1 BEGIN
            INSERT INTO aqueue_failed_jobs (id, job_id, queue, name, attempts, status, exception,
                message, failed_at, scheduled_for, options, args)
            VALUES (printf('f%031d', 9999), printf('%032d', 9999), 'default', 'fine', 1, 'failed',
                'ValueError', '', (julianday('now') - 2440587.5) * 86400 + 0.002, 1e9, x'',
                CAST('{}' AS blob));
        END""")
    assert cli.json("retry", "--all", code=1) == {"retried": 2498, "failed": 2}
    assert recorded() == {1000, 2000, 9999}


def test_an_interrupt_says_how_far_it_got(cli):
    make_records(cli, 20_000)
    process = start_and_freeze_midway(cli, 3000)
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    assert process.wait(60) == 1
    assert "Stopped early. Retried " in cli.output
    assert "Traceback" not in cli.output
    assert len(recorded() | pending()) == 20_000


def peak_megabytes(process):
    """Sampled, because the figure from `wait4` starts at the parent's own."""
    peak, watched = 0, psutil.Process(process.pid)
    while process.poll() is None:
        peak = max(peak, watched.memory_info().rss)
        time.sleep(0.005)
    return peak / 2**20


@pytest.mark.slow
def test_memory_is_flat(cli):
    peaks = []
    for first, count in ((1, 10_000), (10_001, 100_000)):
        make_records(cli, count, first)
        began, process = time.monotonic(), cli.start("retry", "--all")
        peaks.append(peak_megabytes(process))
        print(f"{count} records: {peaks[-1]:.0f} MB at most, {time.monotonic() - began:.1f} s")
        assert process.returncode == 1
    assert len(pending()) == 110_000 - 110
    assert peaks[1] < peaks[0] + 15
