import itertools
import os
import signal
from contextlib import ExitStack

import hypothesis
import pytest

from tests.harness import app, fleet, make_app, queue_url, store_url  # noqa: F401
from tests.proxy import Proxy
from tests.servers import ALL, KINDS, SQL, NotInstalledError, missing
from tests.servers.moto import use_dummy_credentials
from tests.servers.requirements import SKIP_PREFIX

GIVEN_URL_VARIABLES = {
    kind: f"TEST_AQUEUE_{kind.upper()}_URL" for kind in ("postgres", "mysql", "redis", "rabbitmq")
}

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")


def pytest_configure(config):
    config.addinivalue_line("markers", "backends(*names): the values that `backend` takes")
    use_dummy_credentials()
    # A shell's background job ignores SIGINT, and so would the commands that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames and not _sets_backend_itself(metafunc.definition):
        marker = metafunc.definition.get_closest_marker("backends")
        names = marker.args if marker else ALL
        if not names or not set(names) <= {*ALL, *KINDS}:
            raise ValueError(f"backends() takes names from {ALL}, not {names}")
        metafunc.parametrize("backend", names, indirect=True)


def _sets_backend_itself(test):
    for marker in test.iter_markers("parametrize"):
        names = marker.args[0]
        if "backend" in (names.replace(" ", "").split(",") if isinstance(names, str) else names):
            return True
    return False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log lone surrogates, which xdist can't send from one process to another."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


def pytest_terminal_summary(terminalreporter):
    reasons = {report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])}
    wanted = sorted(reason.partition(SKIP_PREFIX)[2] for reason in reasons if SKIP_PREFIX in reason)
    if wanted:
        terminalreporter.section("to run the skipped tests, install", yellow=True)
        for what in wanted:
            terminalreporter.line(what)


def _start(stack, kind, *arguments, **options):
    try:
        return stack.enter_context(KINDS[kind](*arguments, **options))
    except NotInstalledError as error:
        return missing(str(error))


class SharedServers(dict):
    """Servers by kind, each started when first asked for."""

    def __init__(self, stack):
        self._stack = stack

    def __missing__(self, kind):
        given = kind in GIVEN_URL_VARIABLES and os.environ.get(GIVEN_URL_VARIABLES[kind])
        self[kind] = KINDS[kind].given(given) if given else _start(self._stack, kind)
        return self[kind]


@pytest.fixture(autouse=True)
def _no_aqueue_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AQUEUE_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def servers():
    """`servers["postgres"]`: shared by all tests, so not to be stopped or reconfigured."""
    with ExitStack() as stack:
        yield SharedServers(stack)


@pytest.fixture
def own_server():
    """`own_server("redis", maxmemory="8mb")` starts a server that this test may break."""
    with ExitStack() as stack:
        yield lambda kind, *arguments, **options: _start(stack, kind, *arguments, **options)


@pytest.fixture
def backend(request):
    """Each backend's name in turn, or those in the test's `backends` marker."""
    return request.param


@pytest.fixture
def new_url(servers, tmp_path):
    """`new_url("postgres")` gives the URL of an empty namespace that lasts for this test."""
    numbers = itertools.count(1)

    def create(kind):
        if kind == "sqlite":
            return f"sqlite:///{tmp_path}/aqueue-{next(numbers)}.db"
        return stack.enter_context(servers[kind].namespace())

    with ExitStack() as stack:
        yield create


@pytest.fixture
def url(backend, new_url):
    return new_url(backend)


@pytest.fixture
def failed_url(backend, new_url):
    """What to pass as `failed_store`: a SQL backend is its own."""
    return None if backend in (*SQL, "pgbouncer") else new_url("sqlite")


@pytest.fixture
def proxy():
    with Proxy() as proxy:
        yield proxy
