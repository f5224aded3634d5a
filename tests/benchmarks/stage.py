"""Where benchmarks run: the peers' environment, emptied backends and fresh processes."""

import hashlib
import json
import os
import platform
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psutil

from tests.servers import KINDS, SQL

ROOT = Path(__file__).parents[2]
PEERS = Path(__file__).with_name("peers.txt")


class RunFailedError(Exception):
    pass


def peers_python():
    """The interpreter of the peers' environment, which is made when first needed."""
    key = hashlib.sha256(PEERS.read_bytes() + sys.version.encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    environment = cache / "aqueue-benchmarks" / key
    python, complete = environment / "bin/python", environment / "complete"
    if not complete.exists():
        print(f"Installing the peers into {environment}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", environment], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", PEERS], check=True)
        complete.touch()
    return python


def package_version(python, package):
    script = f"import importlib.metadata as m; print(m.version({package!r}))"
    return subprocess.check_output([python, "-c", script], text=True).strip()


def new_results(options, runs):
    """What a results file starts with."""
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    memory = psutil.virtual_memory().total / 2**30
    return {
        "date": f"{datetime.now(UTC):%Y-%m-%d}",
        "command": " ".join(["python -m tests.benchmarks", *sys.argv[1:]]),
        "commit": commit.stdout.strip(),
        "hardware": f"{os.cpu_count()} cores ({_processor()}), {memory:.0f} GiB, "
        f"{platform.system()} {platform.machine()}",
        "runs": runs,
        "scale": options.scale,
        "versions": {
            "Python": platform.python_version(),
            "uvloop": package_version(sys.executable, "uvloop"),
        },
        "servers": {},
        "failures": [],
    }


def _processor():
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or "unknown"


@contextmanager
def noting_failure(results, what):
    """Let the other runs go on after one fails."""
    try:
        yield
    except RunFailedError as error:
        print(f"{what} FAILED\n{error}", flush=True)
        results["failures"].append(f"{what}: {str(error).strip().splitlines()[-1]}")


class Backend:
    """A throwaway server that hands out empty namespaces."""

    def __init__(self, name):
        self.name = name
        self.server = None if name == "sqlite" else KINDS[name]()

    def __enter__(self):
        if self.server:
            self.server.__enter__()
        return self

    def __exit__(self, *_):
        if self.server:
            self.server.close()

    def version(self):
        return self.server.version() if self.server else f"SQLite {sqlite3.sqlite_version}"

    @contextmanager
    def emptied(self):
        """Yield the `url` and `failed_store` of a namespace with nothing in it."""
        with tempfile.TemporaryDirectory(prefix="aqueue-benchmark-") as directory:
            file = f"sqlite:///{directory}/jobs.db"
            if not self.server:
                yield {"url": file, "failed_store": None}
                return
            with self.server.namespace() as url:
                if self.name == "sqs":
                    (prefix,) = parse_qs(urlsplit(url).query)["prefix"]
                    with closing(self.server.client()) as client:
                        retention = {"MessageRetentionPeriod": str(14 * 86400)}
                        client.create_queue(QueueName=f"{prefix}default", Attributes=retention)
                yield {"url": url, "failed_store": None if self.name in SQL else file}


class Child:
    """A fresh process that takes its arguments as JSON and ends by printing its figures."""

    def __init__(self, python, module, arguments):
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (closed on exit)
        self._process = subprocess.Popen(
            [python, "-m", module, json.dumps(arguments)],
            cwd=ROOT,
            env={k: v for k, v in os.environ.items() if not k.startswith("AQUEUE_")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._errors, self._process:
            self._kill()

    def wait_until_ready(self):
        if not self._process.stdout.readline():
            self.figures(timeout=10)

    def figures(self, timeout):
        try:
            output, _ = self._process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            self._kill()
            raise RunFailedError(f"{self._last_errors()}\nnot done after {timeout} s") from None
        if self._process.returncode:
            raise RunFailedError(self._last_errors() or f"exit status {self._process.returncode}")
        return json.loads(output.splitlines()[-1])

    def _last_errors(self):
        self._errors.seek(0)
        return self._errors.read()[-2500:].strip()

    def _kill(self):
        if self._process.poll() is None:
            for descendant in psutil.Process(self._process.pid).children(recursive=True):
                descendant.kill()
            self._process.kill()
