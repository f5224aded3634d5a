"""The commands that look at jobs and steer them."""

import asyncio
import re

import pytest

from tests.servers import BROKERS, STATEFUL, wait_until


def ids(jobs):
    return [job["id"] for job in jobs]


@pytest.mark.backends(*STATEFUL)
def test_stats_ready_history_and_show(each_cli):
    cli = each_cli
    older, newer, done = cli.fail(), cli.fail("send", {"to": "ann"}), cli.push("fine")
    cli.drain()
    low, high = cli.push("fine", {"number": 1}), cli.push("fine", priority=5)
    cli.push("fine", delay=600)

    stats = cli.json("stats")
    assert [stats[key] for key in ("pending", "ready", "completed", "failed")] == [3, 2, 1, 2]
    assert stats["queues"]["mail"]["failed"] == cli.json("stats", "--queue", "mail")["failed"] == 1
    assert re.search(r"^default +3 +2 +0 +1 +1 +0 +0 +\d+s$", cli("stats").stdout, re.MULTILINE)

    assert ids(cli.json("ready")) == [high, low]
    assert ids(cli.json("ready", "--limit", 1)) == [high]
    assert cli("ready", "--queue", "mail").stdout == "No job is ready.\n"

    assert ids(cli.json("history")) == [newer.job_id, older.job_id]
    assert ids(cli.json("history", "--queue", "default")) == [older.job_id]
    assert ids(cli.json("history", "--name", "send")) == [newer.job_id]
    assert done in cli("history", "--status", "COMPLETED").stdout
    assert cli.json("history", "--status", "In Progress") == []

    assert cli.json("show", low.upper())["job"]["args"] == {"number": 1}
    shown = cli("show", newer.job_id).stdout
    assert f"Job {newer.job_id}" in shown
    assert f"Failed-job record {newer.id}" in shown
    assert cli("show", newer.id).stdout == shown


@pytest.mark.backends(*BROKERS)
def test_a_broker_shows_what_it_knows_and_refuses_the_rest(each_cli):
    cli = each_cli
    job_id = cli.push("fine")
    assert cli.json("stats")["completed"] is None
    assert re.search(r"^default .* - ", cli("stats").stdout, re.MULTILINE)
    for command in ("ready", "history", "pause mail", f"cancel {job_id}", f"show {job_id}"):
        cli.error(*command.split())
    assert "Delayed jobs remain" in cli("clear", "--queue", "default", "--force").stdout


def test_show_gives_the_record_of_a_connection_that_is_gone(cli, ledger, monkeypatch):
    record = cli.fail(connection="ledger")
    assert cli.json("show", record.id)["job"]["status"] == "failed"
    monkeypatch.delenv("AQUEUE_LEDGER_URL")
    result = cli("show", record.id)
    assert record.job_id in result.stdout
    assert "no connection named ledger" in result.stderr


def test_push_takes_options_and_standard_input(cli):
    options = ["--queue", "high", "--priority", 3, "--delay", 60, "--expires-in", 600]
    pushed = cli("push", "fine", "--args", "-", *options, input='{"number": 4}')
    job = cli.api(lambda app: app.get(pushed.stdout))
    assert (job.args, job.queue, job.priority) == ({"number": 4}, "high", 3)
    assert (job.run_at - job.created_at).total_seconds() == pytest.approx(60, abs=1)
    assert (job.expires_at - job.created_at).total_seconds() == pytest.approx(600, abs=1)

    first = cli.json("push", "fine", "--unique-key", "k")
    assert cli.json("push", "fine", "--unique-key", "k") == {"id": first["id"], "duplicate": True}
    assert "Did you mean fine?" in cli("push", "finne").stderr


def test_cancel_pause_resume_and_clear(cli):
    done = cli.push("fine")
    cli.drain()
    waiting, cleared, mail = cli.push("fine"), cli.push("fine"), cli.push("send", {"to": "ann"})

    result = cli("cancel", waiting.upper(), done, code=1)
    assert (result.stdout, done in result.stderr) == ("Cancelled 1 job.\n", True)
    assert ids(cli.json("history", "--status", "canceled")) == [waiting]

    cli("pause", "default, mail")
    cli.drain()
    assert cli.json("stats")["pending"] == 2
    assert "Paused: default, mail" in cli("stats").stdout
    cli("resume", "default", "mail")
    assert cli.json("stats")["paused"] == []

    assert cli("clear", "--queue", "default", "--force").stdout == "Cleared 1 job from default.\n"
    assert ids(cli.json("ready")) == [mail]
    cli.error("show", cleared)


def test_maintain_recovers_abandoned_jobs(cli, monkeypatch):
    monkeypatch.setenv("TEST_LEASE", "0.001")
    cli.push("fine"), cli.push("broken")

    async def abandon(app):
        await app.claim(), await app.claim()
        await asyncio.sleep(0.01)

    cli.api(abandon)
    result = cli("maintain")
    assert result.stdout == "Requeued 1, failed 1, expired 0.\n"
    assert "Job permanently failed" in result.stderr
    assert cli.json("failed")[0]["message"] == "Worker lease expired"


def test_prune_history_takes_completed_jobs_unless_told_otherwise(cli):
    cli.push("fine")
    record = cli.fail()
    cli("cancel", cli.push("fine"))
    assert cli.json("prune", "history", "--hours", 1) == {"pruned": 0}
    assert cli("prune", "history", "--hours", 0).stdout == "Pruned 1 finished job.\n"
    both = ["--status", "Failed", "cancelled"]
    assert cli.json("prune", "history", "--hours", 0, *both) == {"pruned": 2}
    assert cli.record_ids() == [record.id]


def test_each_command_acts_on_the_named_connection_alone(cli, ledger):
    def there(*arguments):
        return cli.json(*arguments, "--connection", "ledger")

    bound = cli.push("fine")
    first, second = there("push", "fine")["id"], there("push", "fine")["id"]
    assert there("stats")["pending"] == 2
    assert ids(there("ready")) == [first, second]
    assert there("show", first)["job"]["id"] == first
    there("cancel", first)
    assert ids(there("history", "--status", "cancelled")) == [first]
    assert there("prune", "history", "--hours", 0, "--status", "cancelled") == {"pruned": 1}
    there("pause", "default")
    assert (there("stats")["paused"], cli.json("stats")["paused"]) == (["default"], [])
    there("resume", "default")
    assert there("stats")["paused"] == []
    assert there("clear", "--queue", "default", "--force") == {"cleared": 1}
    there("push", "fine", "--expires-in", 0.001)
    wait_until(lambda: there("maintain")["expired"], "the deadline")
    assert ids(cli.json("ready")) == [bound]
