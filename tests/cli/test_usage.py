"""Finding the app, help, exit codes and one-line errors."""

import socket
import subprocess
import sys

import pytest

from aqueue.cli import main
from tests.servers import free_port

COMMANDS = [[name] for name in main.commands] + [["prune", "failed"], ["prune", "history"]]
UNKNOWN = "0" * 32


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_help_fits_80_columns_and_needs_no_settings(cli, monkeypatch, command):
    monkeypatch.delenv("AQUEUE_URL")
    text = cli(*command, "--help").stdout
    assert "--app" in text
    assert max(map(len, text.splitlines())) <= 80


def test_the_app_may_be_named_anywhere_and_beats_the_environment(cli, monkeypatch):
    cli.push("fine", {"number": 7})
    monkeypatch.setenv("AQUEUE_APP", "no.such.module")
    for path in ("shop.jobs", "shop.jobs:app", " shop.jobs ", "shop/jobs.py", "./shop/jobs.py:app"):
        assert cli.json("--app", path, "ready")[0]["args"] == {"number": 7}
        assert cli.json("ready", "--app", path)[0]["args"] == {"number": 7}
    cli("prune", "--app", "shop.jobs", "history", "--hours", 1)


def test_without_an_app_the_environment_gives_the_settings(cli, monkeypatch):
    cli.push("fine", {"number": 7})
    monkeypatch.delenv("AQUEUE_APP")
    assert cli.json("ready")[0]["args"] == {"number": "[redacted]"}
    monkeypatch.delenv("AQUEUE_URL")
    assert "sqlite:///jobs.db" in cli.error("stats")


def test_the_only_queue_of_a_module_is_found_under_any_name(cli):
    (cli.folder / "shop/other.py").write_text("from shop.jobs import app as queue\napp = 'web'")
    assert "mail" in cli("stats", "--app", "shop.other").stdout


@pytest.mark.parametrize(
    ("path", "source", "cause"),
    [
        ("shop.gone", None, "no module named shop.gone"),
        ("shop.job", None, "did you mean shop.jobs?"),
        ("shop.jobs.app", None, "try shop.jobs:app"),
        ("shop", None, "name the module in it"),
        ("nowhere.jobs", None, "no module named nowhere"),
        ("shop.jobs:queue", None, "no JobQueue named queue; try shop.jobs:app"),
        ("shop.jobs:ONCE", None, "is a Retry, not a JobQueue"),
        ("shop.bad", "", "shop.bad has no JobQueue named app"),
        ("shop.bad", "\nimport absent", "at shop/bad.py:2: ModuleNotFoundError: No module named"),
        ("shop.bad", "import os\nos.environ['KEY_']", "at shop/bad.py:2: KeyError: 'KEY_'"),
        ("shop.bad", "def (", "SyntaxError: invalid syntax (bad.py, line 1)"),
        ("redis://:hunter2@host/0", None, "name the app by its module"),
        (".jobs", None, "name the app by its module"),
    ],
)
def test_an_app_that_cant_be_loaded_names_the_cause(cli, path, source, cause):
    if source is not None:
        (cli.folder / "shop/bad.py").write_text(source)
    line = cli.error("stats", "--app", path)
    assert cause in line
    assert "hunter2" not in line


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("faild", 2, "faild"),
        ("failed --limit 0", 2, "limit"),
        ("failed --since yesterday", 2, "--since"),
        ("failed --status done", 2, "failed, expired"),
        ("failed --queue a,b", 2, "queue's name"),
        ("failed --bound --connection ledger", 2, "not both"),
        ("retry", 2, "--all"),
        ("retry RECORD --all", 2, "--all"),
        ("retry RECORD --queue mail", 2, "go with --all"),
        ("retry RECORD --spread 0", 2, "go with --all"),
        ("retry --all --expires-in 0", 2, "expires_in"),
        ("retry --all --spread nan", 2, "--spread"),
        (f"retry RECORD {UNKNOWN}", 1, UNKNOWN),
        (f"forget RECORD {UNKNOWN}", 1, UNKNOWN),
        ("forget RECORD nonsense", 1, "nonsense"),
        (f"cancel JOB {UNKNOWN}", 1, UNKNOWN),
        (f"show {UNKNOWN}", 1, UNKNOWN),
        ("prune failed", 2, "--hours"),
        ("prune failed --hours -1", 2, "--hours"),
        ("prune failed --hours inf", 2, "--hours"),
        ("prune history --hours -1", 2, "--hours"),
        ("prune history --hours 0 failed", 2, "--status"),
        ("prune history --hours 0 --status failed,pending", 2, "pending"),
        ("prune history --hours 0 --status ,", 2, "empty"),
        ("history --status done", 2, "in_progress"),
        ("push fine --args {number:1}", 2, "JSON"),
        ("push fine --args [1]", 2, "JSON object"),
        ('push fine --args {"number":"x"}', 2, "number"),
        ("push send", 2, "to"),
        ("clear --queue default", 2, "--force"),
        ("pause default no/good", 2, "queue's name"),
        ("stats --connection ledger", 1, "AQUEUE_LEDGER_URL"),
        ("migrate --print", 2, "--dialect"),
        ("migrate --dialect mysql", 2, "--print"),
        ("migrate --print --dialect oracle", 2, "oracle"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(cli, arguments, code, cause):
    record, job_id = cli.fail(), cli.push("fine")

    def state():
        stats = cli.json("stats")
        return stats["pending"], stats["failed"], stats["paused"], cli.record_ids()

    typed = arguments.replace("RECORD", record.id).replace("JOB", job_id).split()
    assert cause in cli.error(*typed, code=code)
    assert state() == (1, 1, [], [record.id])


@pytest.mark.parametrize(
    "command", ["pause", "resume", "stats --queue", "failed --queue", "clear --force --queue"]
)
def test_a_mistyped_queue_is_pointed_out(cli, command):
    assert "Did you mean mail?" in cli(*command.split(), "mial").stderr
    for queue in ("mail", "reports"):
        assert cli(*command.split(), queue).stderr == ""


def test_the_worker_points_out_a_mistyped_queue(cli):
    log = cli.work("--queue", "default, mial", "--until-empty")
    [warning] = [line for line in log.splitlines() if "WARNING" in line]
    assert warning.endswith("No job names this queue queue=mial similar=mail")


@pytest.mark.parametrize("variable", ["AQUEUE_URL", "AQUEUE_FAILED_STORE"])
def test_a_mistyped_file_doesnt_pass_for_an_empty_one(cli, monkeypatch, variable):
    monkeypatch.setenv(variable, "sqlite:///jbos.db")
    assert cli("failed").stderr == f"{cli.folder}/jbos.db didn't exist, and was created.\n"
    assert cli("failed").stderr == ""


def test_a_value_error_of_the_apps_own_is_a_failure_and_no_wrong_usage(cli, monkeypatch):
    monkeypatch.setenv("AQUEUE_URL", "inline://")
    lines = cli("push", "broken", code=1).stderr.splitlines()
    assert lines[-1] == "Error: ValueError: it broke"
    assert any("shop/jobs.py" in line for line in lines)


@pytest.mark.parametrize("scheme", ["postgresql", "mysql", "redis", "amqp"])
def test_an_unreachable_server_gives_one_line_and_no_password(cli, monkeypatch, scheme):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("AQUEUE_URL", f"{scheme}://user:hunter2@{address}/0?timeout=0.5")
    monkeypatch.setenv("AQUEUE_FAILED_STORE", "sqlite:///failed.db")
    for command in ("stats", "migrate", "maintain", "push fine", "clear --queue mail --force"):
        line = cli.error(*command.split())
        assert address in line
        assert "hunter2" not in line


@pytest.mark.parametrize(
    ("variable", "url"),
    [
        ("AQUEUE_URL", "postgresql://user@{address}/db?timeout=0.2"),
        ("AQUEUE_URL", "redis://{address}?timeout=0.2"),
        ("AQUEUE_URL", "sqs://?region=us-east-1&endpoint=http://{address}&timeout=0.2"),
        ("AQUEUE_FAILED_STORE", "mysql://user@{address}/db?timeout=0.2"),
    ],
)
def test_migrate_doesnt_wait_long_for_a_silent_server(cli, monkeypatch, variable, url):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv(variable, url.format(address=f"127.0.0.1:{silent.getsockname()[1]}"))
        cli.error("migrate")


def test_python_m_aqueue_and_the_script_are_the_command(cli):
    cli.push("fine")
    assert cli.start("ready").wait(60) == 0
    assert "fine" in cli.output
    # As an installed script, which doesn't have the current directory on its path.
    script = [sys.executable, "-P", "-c", "from aqueue.cli import main; main()", "ready"]
    assert subprocess.check_output(script, text=True) == cli.output


def test_the_library_loads_no_click_and_the_worker_no_rich():
    check = (
        "import sys, aqueue; assert 'click' not in sys.modules;"
        "import aqueue.worker.command; assert 'rich' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
