"""Secrets stay hidden, job text stays text, and tables fit a terminal."""

import json
import re

import pytest
from rich.cells import cell_len

SECRETS = ("tok'en-9\\z7", "4111-1111")
CHARGE = {"cards": [{"holder": "Ann", "number": SECRETS[1]}], "token": SECRETS[0]}
HOSTILE = (
    "\x1b]0;title\x07\x9b2J\x7f\u202e\r[red]x[/blue] :smile:\n2030-01-01T00:00:00.000Z ERROR y"
)
STYLE = re.compile(r"\x1b\[[012]m")


def listings(record):
    return [["failed"], ["history"], ["show", record["job_id"]], ["show", record["id"]]]


def leaks(text):
    return re.findall(r"en-9|4111", text)


def is_plain(text):
    return text.replace("\n", "").isprintable()


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_sensitive_value_shows_nowhere(cli, monkeypatch, log_format):
    printed = [cli("push", "charge", "--args", json.dumps(CHARGE)).output]
    printed += [cli("ready").output, cli("ready", "--json").output]
    options = ["--until-empty", "--max-attempts", 2, "--base-delay", 0, "--log-level", "debug"]
    log = cli.work(*options, "--log-format", log_format)
    assert "KeyError" in log
    assert "can't charge [redacted]" in log

    [record] = cli.json("failed")
    assert record["args"]["cards"] == [{"holder": "Ann", "number": "[redacted]"}]
    for app in ("shop.jobs", ""):
        monkeypatch.setenv("AQUEUE_APP", app)
        for command in listings(record):
            printed += [cli(*command).output, cli(*command, "--json").output]
            assert "[redacted]" in printed[-1]
            assert "[redacted]" in printed[-2]
    assert not leaks("".join([log, *printed]))


def test_a_sensitive_value_that_doesnt_fit_is_not_quoted(cli, monkeypatch):
    unfit = json.dumps({"cards": SECRETS[1], "token": [SECRETS[0]]})
    assert not leaks(cli.error("push", "charge", "--args", unfit, code=2))
    assert not leaks(cli.error("push", "charge", "--args", unfit[:-2], code=2))
    cli("push", "charge", "--args", unfit, "--app", "")
    cli.drain()
    assert not leaks(cli("failed").output + cli("retry", "--all", code=1).output)


def test_job_text_prints_as_text(cli):
    cli.fail("broken", {"text": HOSTILE}, metadata={HOSTILE: HOSTILE})
    [record] = cli.json("failed")
    assert record["message"] == HOSTILE
    for command in listings(record):
        shown = STYLE.sub("", cli.on_terminal(*command))
        for text in (shown, cli(*command).stdout, cli(*command, "--json").stdout):
            assert is_plain(text)
            assert "[red]x[/blue]" in text
            assert ":smile:" in text
            assert not re.search("^2030", text, re.MULTILINE)
    assert is_plain(cli.error("show", HOSTILE))
    assert is_plain(cli.error("failed", f"--{HOSTILE}", code=2))


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_job_text_cant_forge_a_log_line(cli, log_format):
    cli.push("broken", {"text": HOSTILE}), cli.push("chat", {"text": HOSTILE})
    log = cli.work("--until-empty", "--log-format", log_format)
    assert is_plain(log)
    assert "Traceback" in log
    assert "heard" in log
    assert not re.search("^2030", log, re.MULTILINE)


def test_tables_fit_80_columns_with_ids_whole(cli):
    long = {"text": "日本語 and more " * 500}
    record = cli.fail("broken", long)
    waiting = cli.push("n" * 200, queue="q" * 64)
    for command, whole in [
        (["failed"], record.id),
        (["history"], record.job_id),
        (["ready"], waiting),
        (["show", record.id], record.job_id),
        (["stats"], "q" * 64),
    ]:
        shown = STYLE.sub("", cli.on_terminal(*command))
        assert whole in shown
        assert max(map(cell_len, shown.splitlines())) <= 80
    assert len(cli("failed").stdout) < 1500
    assert long["text"] in cli("show", record.id).stdout


def test_a_table_that_nearly_fits_is_tightened(cli):
    cli.push("fine", queue="notifications")
    assert len(cli.on_terminal("stats").splitlines()) == 1 + len(cli.json("stats")["queues"])


@pytest.mark.parametrize(
    ("command", "bar"),
    [
        ("retry --all", "Retrying.*1/1"),
        ("prune failed --hours 0", "Pruning.*1/1"),
        ("prune history --hours 0 --status failed", r"Pruning.*1/\?"),
    ],
)
def test_long_work_shows_progress_on_a_terminal_only(cli, command, bar):
    cli.fail()
    assert re.search(bar, cli.on_terminal(*command.split()))
    cli.fail()
    assert cli(*command.split()).stderr == ""
