import asyncio
import json
import logging
import os
import pty
import runpy
import shutil
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

from aqueue import Retry, Worker
from aqueue.cli import main
from tests.harness import ROOT, usable

APP_MODULE = Path(__file__).with_name("app_module.py")


class Shell:
    """Runs commands in a folder that holds the app `shop.jobs`."""

    def __init__(self, folder):
        self.folder = folder
        self._processes = []

    def __call__(self, *arguments, code=0, input=None):
        """Run `aqueue` in this process, importing the app afresh as a new one would."""
        for name in [name for name in sys.modules if name.split(".")[0] == "shop"]:
            del sys.modules[name]
        handlers, logging.root.handlers = logging.root.handlers, []  # Pytest's own.
        try:
            result = CliRunner().invoke(main, [*map(str, arguments)], input, catch_exceptions=False)
        finally:
            logging.root.handlers = handlers
        assert result.exit_code == code, result.output
        return result

    def json(self, *arguments, code=0):
        return json.loads(self(*arguments, "--json", code=code).stdout)

    def error(self, *arguments, code=1):
        """The one line of a command that must fail."""
        result = self(*arguments, code=code)
        assert result.stdout == ""
        [line] = result.stderr.splitlines()
        assert line.startswith("Error: ")
        return line

    def api(self, use):
        """Await `use(app)`."""

        async def run():
            app = runpy.run_path(APP_MODULE)["app"]
            try:
                return await use(app)
            finally:
                await app.close()

        return asyncio.run(run())

    def push(self, job, args=None, **options):
        return self.api(lambda app: app.push(job, args, **options)).id

    def drain(self, **options):
        self.api(lambda app: Worker(app, until_empty=True, retry=Retry(1), **options).run())

    def fail(self, job="broken", args=None, **options):
        """Have a job given up on, and return its record."""
        job_id = self.push(job, args, **options)
        self.drain(connection=options.get("connection"))
        [record] = self.api(lambda app: app.failed.list(job_id=job_id))
        return record

    def record_ids(self, *filters):
        return [record["id"] for record in self.json("failed", *filters)]

    def start(self, *arguments, module="aqueue", **streams):
        """A real process. What it prints goes to `self.output`."""
        with (self.folder / "output").open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **streams},
            )
        self._processes.append(process)
        return process

    @property
    def output(self):
        return (self.folder / "output").read_bytes().decode()

    def work(self, *arguments, code=0):
        """Run a real worker to its end, and return its log."""
        assert self.start(*arguments, module="aqueue.worker").wait(60) == code, self.output
        return self.output

    def on_terminal(self, *arguments):
        """What a real process writes to a terminal of 80 columns."""
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 80))
        env = {**os.environ, "TERM": "xterm", "COLUMNS": "80"}
        process = self.start(*arguments, stdout=theirs, stderr=theirs, env=env)
        os.close(theirs)
        written = b""
        with suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := os.read(ours, 65536):
                written += chunk
        os.close(ours)
        assert process.wait(60) == 0, written
        return written.decode().replace("\r\n", "\n")

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """The commands, with the app set and a SQLite file."""
    (tmp_path / "shop").mkdir()
    shutil.copy(APP_MODULE, tmp_path / "shop/jobs.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("AQUEUE_APP", "shop.jobs")
    monkeypatch.setenv("AQUEUE_URL", f"sqlite:///{tmp_path}/jobs.db")
    shell = Shell(tmp_path)
    yield shell
    shell.close()


@pytest.fixture
def each_cli(cli, url, failed_url, monkeypatch):
    """The same on each backend."""
    monkeypatch.setenv("AQUEUE_URL", asyncio.run(usable(url)))
    monkeypatch.setenv("AQUEUE_FAILED_STORE", failed_url or "")
    return cli


@pytest.fixture
def ledger(cli, monkeypatch):
    """A named connection."""
    monkeypatch.setenv("AQUEUE_LEDGER_URL", f"sqlite:///{cli.folder}/ledger.db")
