"""`failed`, `retry`, `forget` and `prune failed`."""

import re
import uuid
from datetime import timedelta, timezone

import pytest

from tests.servers import wait_until


def test_a_failure_is_listed_shown_retried_and_forgotten(each_cli):
    cli = each_cli
    job_id = cli("push", "send", "--args", '{"to": "ann"}').stdout.strip()
    cli.drain()
    [record] = cli.json("failed")
    assert (record["job_id"], record["args"]) == (job_id, {"to": "ann"})
    assert cli.json("show", job_id)["records"] == [record]
    assert cli.json("stats")["failed"] == 1

    assert cli("retry", record["id"]).stdout == "Retried 1, failed 0.\n"
    assert cli("failed").stdout == "No failed jobs.\n"
    cli.drain()
    assert cli.json("retry", "--all") == {"retried": 1, "failed": 0}
    cli.drain()
    [again] = cli.json("failed")
    assert (again["job_id"], again["attempts"]) == (job_id, 1)

    assert cli("forget", again["id"]).stdout == "Forgot 1 record.\n"
    cli.drain()
    assert cli.json("failed") == []


def test_the_listing_is_oldest_first_with_every_column(cli, ledger):
    first, second = cli.fail(), cli.fail("send", {"to": "ann"}, connection="ledger")
    rows = [re.split(r"  +", line) for line in cli("failed").stdout.splitlines()]
    assert rows[0] == [
        *("ID", "Failed (UTC)", "Connection", "Queue"),
        *("Name", "Attempts", "Exception", "Arguments"),
    ]
    assert rows[1][0] == first.id
    assert rows[2] == [
        *(second.id, f"{second.failed_at:%Y-%m-%d %H:%M:%S}", "ledger", "mail"),
        *("send", "1", "ConnectionError: no route to ann", '{"to": "ann"}'),
    ]


def test_the_listing_stops_at_50_and_says_how_to_go_on(cli):
    async def push(app):
        for _ in range(51):
            await app.push("broken")

    cli.api(push)
    cli.drain()
    everything = cli.record_ids("--limit", 99)
    assert cli.record_ids() == everything[:50]
    assert cli("failed").stderr == f"50 of 51. For more: --after {everything[49]}\n"
    assert cli.record_ids("--after", everything[49]) == everything[50:]
    assert cli("failed", "--limit", 51).stderr == ""


def test_each_filter_selects_for_listing_and_for_retry(cli, ledger):
    first, second = cli.fail(), cli.fail("send", {"to": "ann"}, connection="ledger")
    between = second.failed_at - (second.failed_at - first.failed_at) / 2
    both = [first, second]
    for filters, wanted in [
        (["--queue", " mail "], [second]),
        (["--connection", "LEDGER"], [second]),
        (["--bound"], [first]),
        (["--status", "FAILED"], both),
        (["--status", "Expired"], []),
        (["--name", "broken "], [first]),
        (["--exception", "ConnectionError"], [second]),
        (["--message-contains", "no route"], [second]),
        (["--job-id", first.job_id.upper()], [first]),
        (["--since", between.isoformat()], [second]),
        (["--since", between.astimezone(timezone(timedelta(hours=9))).isoformat()], [second]),
        (["--since", f"{between:%Y-%m-%dt%H:%M:%S.%fz}"], [second]),
        (["--until", f"{between:%Y-%m-%d %H:%M:%S.%f}"], [first]),
        (["--until", f"{between:%Y-%m-%d %H:%M:%S.%f} UTC"], [first]),
        (["--since", first.failed_at.date()], both),
        (["--since", second.failed_at.date() + timedelta(days=1)], []),
        (["--since", "2h"], both),
        (["--until", "30m"], []),
    ]:
        assert cli.record_ids(*filters) == [record.id for record in wanted], filters
        assert cli.json("retry", "--all", "--dry-run", *filters)["retried"] == len(wanted)
    cli("retry", "--all", "--connection", "ledger")
    assert cli.record_ids() == [first.id]
    assert [job["id"] for job in cli.json("ready", "--connection", "ledger")] == [second.job_id]
    assert cli.json("ready") == []


def test_ids_work_as_typed(cli):
    one, two, three = cli.fail(), cli.fail(), cli.fail()
    typed = [one.id.upper(), f" {uuid.UUID(two.id)},", one.id]
    assert cli.json("retry", *typed) == {"retried": 2, "failed": 0}
    assert three.id in cli.error("forget", three.job_id)
    assert cli.json("forget", three.id.upper(), three.id) == {"forgotten": 1}


@pytest.mark.parametrize("everything", [True, False])
def test_a_record_that_cant_be_retried_is_kept_reported_and_exits_1(cli, everything):
    gone, good = cli.fail("gone"), cli.fail()
    which = ["--all"] if everything else [gone.id, good.id]
    dry = cli("retry", *which, "--dry-run", code=1)
    assert dry.stdout == "Would retry 1; 1 would fail. Nothing was changed.\n"
    assert (cli.record_ids(), cli.json("ready")) == ([gone.id, good.id], [])

    result = cli("retry", *which, code=1)
    assert result.stdout == "Retried 1, failed 1.\n"
    assert result.stderr.startswith(f"record {gone.id} was kept: no job named 'gone'")
    assert cli.record_ids() == [gone.id]
    assert [job["id"] for job in cli.json("ready")] == [good.job_id]


def test_retry_without_the_app_says_to_name_it(cli, monkeypatch):
    cli.fail()
    monkeypatch.delenv("AQUEUE_APP")
    assert "--app" in cli("retry", "--all", code=1).stderr


def test_an_expired_job_needs_a_new_deadline(cli):
    cli.push("fine", delay=60, expires_in=0.001)
    wait_until(lambda: cli.json("maintain")["expired"], "the deadline")
    assert "--expires-in" in cli("retry", "--all", code=1).stderr
    cli("retry", "--all", "--expires-in", 600)
    [job] = cli.api(lambda app: app.ready())
    assert (job.expires_at - job.run_at).total_seconds() == pytest.approx(600, abs=1)


def test_spread_spaces_the_jobs(cli):
    records = [cli.fail(), cli.fail()]
    cli("retry", "--all", "--spread", 1000)
    first, second = (cli.api(lambda app, r=r: app.get(r.job_id)) for r in records)
    assert (second.run_at - first.run_at).total_seconds() == pytest.approx(500, abs=5)


def test_prune_failed_deletes_only_older_records(cli):
    record = cli.fail()
    for hours in (0.01, 9_999_999_999):
        assert cli.json("prune", "failed", "--hours", hours) == {"pruned": 0}
    assert cli.record_ids() == [record.id]
    assert cli("prune", "failed", "--hours", 0).stdout == "Pruned 1 failed-job record.\n"
    assert cli.record_ids() == []
    assert cli.json("stats")["failed"] == 1
