"""What every throwaway server has: ports, a data directory and processes that die with us."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import psutil

HOST = "127.0.0.1"


class NotInstalledError(Exception):
    """A server's program wasn't found. The message says what to install."""


def find_program(*names, package, also_in=()):
    """Return the first of `names` on PATH, or else in the places where packages put servers."""
    for path in (None, os.pathsep.join([*map(str, also_in), "/usr/local/sbin", "/usr/sbin"])):
        for name in names:
            if found := shutil.which(name, path=path):
                return Path(found)
    raise NotInstalledError(f"{names[0]} (apt-get install {package})")


def wait_until(condition, what, timeout=60):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.02)
    return value


@contextmanager
def reserved_port():
    """Yield a free loopback port that no other test run will pick meanwhile.

    It is below the range that outgoing connections use, so it stays free while its server is
    down. The UDP port of the same number is held as the reservation.
    """
    while True:
        port = 10_000 + secrets.randbelow(22_000)
        with socket.socket(type=socket.SOCK_DGRAM) as reservation:
            try:
                reservation.bind((HOST, port))
                with socket.socket() as probe:
                    probe.bind((HOST, port))
            except OSError:
                continue
            yield port
            return


def free_port():
    """A loopback port on which nothing listens."""
    with reserved_port() as port:
        return port


def unique_name():
    return f"aqtest{secrets.token_hex(5)}"


def with_options(url, **options):
    return f"{url}{'&' if '?' in url else '?'}{urlencode(options)}"


def with_database(url, name):
    return urlsplit(url)._replace(path=f"/{name}").geturl()


@contextmanager
def if_we_die(script, *arguments):
    """Run a shell script if this process ends, even by SIGKILL, inside the block."""
    watcher = subprocess.Popen(
        ["sh", "-c", f"read _; {script}", "sh", *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    with watcher:
        try:
            yield
        finally:
            watcher.kill()


class Server:
    """A server of our own. `stop` and `kill` keep its port and data; `close` gives them up."""

    stop_signal = signal.SIGTERM
    orphan_signal = "KILL"
    refuses_root = False
    given_url = None

    def __init__(self):
        self._resources = ExitStack()
        self._watchers = ExitStack()
        self._processes = []
        self.directory = None
        self.port = self._reserve_port()

    @classmethod
    def given(cls, url):
        """Someone else's running server, good for namespaces only."""
        server = cls.__new__(cls)
        server.given_url, server.port = url, urlsplit(url).port
        return server

    @property
    def url(self):
        """The whole server's URL. Tests use `namespace()`."""
        return self.given_url or self._own_url()

    @property
    def pid(self):
        return self._processes[-1].pid

    @property
    def running(self):
        return bool(self.given_url or self._processes)

    @contextmanager
    def namespace(self):
        """Yield an aqueue URL that shares nothing with any other, and clean up after it."""
        name = unique_name()
        url = self._create_namespace(name)
        try:
            yield url
        finally:
            if self.running:
                self._drop_namespace(name)

    def start(self):
        self._refuse_if_given()
        if self.running:
            return self
        try:
            if self.directory is None:
                self._make_directory()
                self._initialise()
            self._launch()
            wait_until(self._has_started, f"{type(self).__name__} to start", timeout=120)
        except BaseException as error:
            error.add_note(self.log()[-3000:])
            self.kill()
            raise
        return self

    def stop(self):
        """Shut down cleanly."""
        self._refuse_if_given()
        if self._processes:
            self._processes[-1].send_signal(self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self._processes[-1].wait(30)
        self.kill()

    def kill(self):
        """Crash: SIGKILL for every process of the server."""
        self._refuse_if_given()
        while self._processes:
            process = self._processes.pop()
            if process.poll() is None:
                _kill_tree(process)
        self._watchers.close()

    def restart(self):
        self.stop()
        self.start()

    def close(self):
        self.kill()
        self._resources.close()

    def log(self):
        path = self.directory and self.directory / "server.log"
        return path.read_text(errors="replace") if path and path.exists() else ""

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def _own_url(self):
        raise NotImplementedError

    def _initialise(self):
        """Fill the new, empty directory."""

    def _launch(self):
        """Spawn the processes, the server proper last."""
        raise NotImplementedError

    def _is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def _create_namespace(self, name):
        return with_options(self.url, prefix=name)

    def _drop_namespace(self, name):
        raise NotImplementedError

    def _has_started(self):
        for process in self._processes:
            if process.poll() is not None:
                raise RuntimeError(f"{process.args[0]} exited with status {process.returncode}")
        return self._is_ready()

    def _refuse_if_given(self):
        if self.given_url:
            raise RuntimeError("this server isn't ours to start or stop; use own_server")

    def _reserve_port(self):
        return self._resources.enter_context(reserved_port())

    def _account(self):
        if not (self.refuses_root and os.geteuid() == 0):
            return {}
        nobody = pwd.getpwnam("nobody")
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def _make_directory(self):
        self.directory = Path(tempfile.mkdtemp(prefix=f"aqueue-{type(self).__name__.lower()}-"))
        self._resources.enter_context(if_we_die('sleep 2; rm -rf "$1"', self.directory))
        self._resources.callback(shutil.rmtree, self.directory, ignore_errors=True)
        if account := self._account():
            os.chown(self.directory, account["user"], account["group"])

    def _run(self, *command, stdin="", env=None):
        """Run one of the server's tools, and return what it printed."""
        done = subprocess.run(
            list(map(str, command)),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=120,
            cwd=self.directory,
            env=env,
            **self._account(),
        )
        if done.returncode:
            raise RuntimeError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def _spawn(self, *command, env=None):
        with (self.directory / "server.log").open("ab") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.directory,
                env=env,
                start_new_session=True,
                **self._account(),
            )
        self._processes.append(process)
        script = 'kill -s "$1" -- "-$2"; kill -s CONT -- "-$2"'
        self._watchers.enter_context(if_we_die(script, self.orphan_signal, process.pid))


def _kill_tree(process):
    # Killing the group isn't enough: each PostgreSQL backend starts a session of its own.
    root = psutil.Process(process.pid)
    root.suspend()
    family = [root, *root.children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    wait_until(lambda: all(map(is_dead, family)), "killed processes to end")


def is_dead(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True
