"""The worker command, as a real process."""

import asyncio
import json
import re
import signal
import sqlite3
import subprocess
from contextlib import closing
from datetime import UTC, datetime

import pytest

from aqueue import Retry, Worker
from aqueue.worker import command
from tests.servers import free_port, wait_until

HANGING_LIFESPAN = """
import contextlib

@contextlib.asynccontextmanager
async def hang():
    Path("started").touch()
    yield await asyncio.sleep(600)

app = JobQueue(lifespan=hang)
"""


def start_lingering(cli, how, *options):
    job_id = cli.push("linger_in_thread" if how == "thread" else "linger", {"how": how})
    process = cli.start(*options, module="aqueue.worker")
    wait_until((cli.folder / "started").exists, "the job to start")
    return process, job_id


def add_to_app(cli, source):
    with (cli.folder / "shop/jobs.py").open("a") as module:
        module.write(source)


def test_every_option_of_worker_and_retry_has_a_flag_with_its_default():
    flags = command.main.make_context("worker", []).params
    wanted = {**Worker.__init__.__kwdefaults__, **vars(Retry()), "queues": ()}
    del wanted["retry"]
    assert {name: flags[name] for name in wanted} == wanted


def test_queues_are_a_strict_order_whatever_the_spaces(cli, monkeypatch):
    low, high = cli.push("fine"), cli.push("fine", queue="high")
    cli.push("fine", queue="other")
    monkeypatch.delenv("AQUEUE_APP")
    log = cli.work(
        "shop.jobs:app", "--queue", " high , default,", "--concurrency=1", "--until-empty"
    )
    assert "Worker started queues=high,default concurrency=1" in log
    assert re.findall(r"Job completed id=(\w+)", log) == [high, low]


def test_aqueue_worker_is_the_same_command(cli, ledger, monkeypatch):
    jobs = [cli.push("fine", connection="ledger") for _ in range(3)]
    monkeypatch.delenv("AQUEUE_APP")
    options = ["--connection", "ledger", "--max-jobs", 2, "--maintenance-interval", "None"]
    assert cli.start("--app", "shop.jobs", "worker", *options).wait(60) == 0
    assert re.findall(r"Running job id=(\w+)", cli.output) == jobs[:2]
    assert "reason=max_jobs" in cli.output


def test_the_retry_flags_set_the_policy(cli):
    job_id = cli.push("flaky")
    policy = ["--max-attempts", 4, "--base-delay", 900, "--max-delay", 500, "--jitter", 0]
    began = datetime.now(UTC)
    cli.work("--until-empty", *policy)
    job = cli.api(lambda app: app.get(job_id))
    assert job.max_attempts == 4
    assert 500 <= (job.run_at - began).total_seconds() < 560


@pytest.mark.parametrize("limit", ["max_runtime", "max_memory_mb"])
def test_a_limit_ends_the_worker(cli, limit):
    assert f"reason={limit}" in cli.work(f"--{limit.replace('_', '-')}", 0.1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_first_signal_drains(cli, number):
    process, job_id = start_lingering(cli, "until told", "--grace", 600)
    process.send_signal(number)
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    later = cli.push("fine")
    (cli.folder / "finish").touch()
    assert process.wait(60) == 0
    assert cli.json("show", job_id)["job"]["status"] == "completed"
    assert cli.json("show", later)["job"]["status"] == "pending"


def test_the_second_signal_cuts_the_grace_and_the_attempt_is_not_spent(cli):
    process, job_id = start_lingering(cli, "until told", "--grace", 600)
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    job = cli.json("show", job_id)["job"]
    assert (job["status"], job["attempts"]) == ("pending", 0)


@pytest.mark.parametrize("how", ["thread", "to_thread", "own executor", "swallowing"])
def test_a_handler_that_wont_stop_doesnt_block_the_exit(cli, how):
    add_to_app(cli, "import atexit\natexit.register(print, 'said goodbye')")
    process, _ = start_lingering(cli, how, "--grace", 0)
    process.terminate()
    assert process.wait(30) == 0
    assert "Worker stopped" in cli.output
    assert cli.output.endswith("said goodbye\n")


def test_the_second_signal_ends_a_start_that_hangs(cli):
    add_to_app(cli, HANGING_LIFESPAN)
    process = cli.start(module="aqueue.worker")
    wait_until((cli.folder / "started").exists, "the lifespan")
    process.send_signal(signal.SIGTERM)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0


def test_it_runs_on_uvloop_when_present_and_without(cli):
    pytest.importorskip("uvloop")
    cli.push("name_loop")
    assert "loop is uvloop" in cli.work("--until-empty")
    add_to_app(cli, "import sys\nsys.modules['uvloop'] = None")
    cli.push("name_loop")
    assert "loop is asyncio" in cli.work("--until-empty")


@pytest.mark.parametrize(
    ("arguments", "url", "code", "cause"),
    [
        (["shop.gone"], None, 1, "no module named shop.gone"),
        (["shop.jobs:queue"], None, 1, "no JobQueue named queue"),
        ([], "", 1, "AQUEUE_URL"),
        ([], "redis://127.0.0.1:{port}", 1, "AQUEUE_FAILED_STORE"),
        ([], "postgresql://u:hunter2@127.0.0.1:{port}/db?timeout=0.5", 1, "127.0.0.1"),
        (["--app", ""], None, 2, "AQUEUE_APP"),
        (["--concurrency", 0], None, 2, "concurrency"),
        (["--grace", -1], None, 2, "--grace"),
        (["--queue", " , "], None, 2, "empty"),
    ],
)
def test_a_worker_that_cant_start_says_why_in_one_line(
    cli, monkeypatch, arguments, url, code, cause
):
    if url is not None:
        monkeypatch.setenv("AQUEUE_URL", url.format(port=free_port()))
    [line] = cli.work(*arguments, code=code).splitlines()
    assert line.startswith("Error: ")
    assert cause in line
    assert "hunter2" not in line


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_failed_write_exits_1_and_keeps_the_job(cli, log_format):
    cli("migrate")
    with closing(sqlite3.connect("jobs.db")) as database:
        database.execute(
            "CREATE TRIGGER refuse BEFORE INSERT ON aqueue_failed_jobs "
            "BEGIN SELECT raise(ABORT, 'no room'); END"
        )
    job_id = cli.push("broken")
    *log, last = cli.work("--log-format", log_format, code=1).splitlines()
    assert "Worker failed" in "".join(log)
    assert "no room" in (json.loads(last)["error"] if log_format == "json" else last)
    assert cli.json("show", job_id)["job"]["status"] == "pending"


def test_the_log_level(cli):
    cli.push("fine"), cli.push("broken")
    log = cli.work("--until-empty", "--log-level", "WARNING")
    assert re.findall(r"^\S+Z (\w+) +(Job \w+)", log, re.MULTILINE) == [
        ("ERROR", "Job permanently")
    ]
    cli.push("chat", {"text": "hello"})
    log = cli.work("--until-empty", "--log-level", "Debug")
    assert "INFO     shop: heard hello" in log
    assert "password" not in log


def test_json_lines_carry_the_context(cli):
    fine, broken = cli.push("fine"), cli.push("broken", {"text": "né"})
    lines = [
        json.loads(line) for line in cli.work("--until-empty", "--log-format=JSON").splitlines()
    ]
    events = {line["event"]: line for line in lines}
    completed, failed = events["Job completed"], events["Job permanently failed"]
    assert datetime.fromisoformat(completed.pop("time")) <= datetime.now(UTC)
    assert completed == {"level": "info", "logger": "aqueue", "event": "Job completed", "id": fine}
    assert (failed["level"], failed["id"], failed["args"]) == ("error", broken, {"text": "né"})
    assert failed["traceback"].endswith("ValueError: né")


def test_a_flood_of_lines_is_written_whole_while_the_worker_runs(cli):
    cli.api(lambda app: asyncio.gather(*(app.push("fine") for _ in range(3000))))
    cli.start(module="aqueue.worker")
    wait_until(lambda: cli.output.count("Job completed") == 3000, "every line")
    assert cli.output.count("Running job") == 3000


def test_a_job_that_kills_the_process_is_the_last_line(cli):
    job_id = cli.push("crash")
    assert cli.work(code=9).endswith(f"Running job id={job_id} name=crash\n")


@pytest.mark.parametrize("logger", ["", "aqueue"])
def test_the_apps_own_handlers_get_every_record(cli, logger):
    add_to_app(cli, f"logging.getLogger({logger!r}).addHandler(logging.FileHandler('own.log'))")
    job_id = cli.push("fine")
    assert cli.work("--until-empty").count(f"Job completed id={job_id}") == 1
    assert f"Job completed id={job_id}" in (cli.folder / "own.log").read_text()
