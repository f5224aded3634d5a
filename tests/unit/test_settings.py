"""Settings, options, and the errors for getting them wrong."""

import os
import socket
import sys
from datetime import UTC, datetime

import pytest

import aqueue
from aqueue import (
    AqueueError,
    ConfigurationError,
    JobQueue,
    SchemaError,
    UnavailableError,
    UnsupportedError,
    Worker,
    current_job,
)
from aqueue.model.ids import new_job_id
from tests.harness import drain


async def test_with_no_url_first_use_suggests_one():
    app = JobQueue()
    with pytest.raises(ConfigurationError, match=r"AQUEUE_URL.*sqlite:///jobs\.db"):
        await app.push("job")


async def test_an_argument_beats_the_environment_which_is_read_at_first_use(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    from_environment = JobQueue()
    given = JobQueue("sqlite:///given.db", connections={"ledger": "sqlite:///given-ledger.db"})
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("AQUEUE_URL", "sqlite:///env.db")
    monkeypatch.setenv("AQUEUE_LEDGER_URL", "sqlite:///env-ledger.db")
    for app, prefix in ((given, "given"), (from_environment, "env")):
        assert not list(tmp_path.glob(f"{prefix}*"))
        async with app:
            await app.connection("ledger").push("job")
            assert (await app.stats()).pending == 0
        assert sorted(file.name for file in tmp_path.glob(f"{prefix}*.db")) == [
            f"{prefix}-ledger.db",
            f"{prefix}.db",
        ]
    assert from_environment.connection_names == ["ledger"]


@pytest.mark.parametrize("name", ["Ledger", "1st", "a_b", "a-b", "", "redis://:secret@host"])
def test_a_bad_connection_name_is_refused_before_anything_connects(name):
    app = JobQueue()
    for use in (
        lambda: JobQueue(connections={name: "sqlite:///x.db"}),
        lambda: app.connection(name),
        lambda: app.job(lambda: None, connection=name),
        lambda: Worker(app, connection=name),
    ):
        with pytest.raises(ValueError, match="lowercase letters and digits") as caught:
            use()
        assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mongodb://me:secret@host", "mongodb://; use one of sqlite://"),
        ("jobs.db", "no scheme"),
        ("sqlite://jobs.db", "sqlite:///jobs.db"),
        ("sqlite:///:memory:", "outlive the process"),
        ("sqlite:////no/such/folder/jobs.db", "does its folder exist"),
        ("sqlite:///jobs.db?pol_interval=1", "unknown option 'pol_interval'"),
        ("postgres://me:secret/x@host/db", "percent-encode"),
    ],
)
async def test_a_wrong_url_names_the_cause(url, cause):
    with pytest.raises(ConfigurationError, match=cause) as caught:
        async with JobQueue(url):
            pass
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("scheme", ["postgres", "mysql", "redis", "amqp"])
async def test_an_unreachable_server_is_named_without_its_password(scheme, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        app = JobQueue(
            f"{scheme}://me:secret@{address}/0", failed_store=f"sqlite:///{tmp_path}/f.db"
        )
        for use in (app.push("job"), Worker(app).run()):
            with pytest.raises(UnavailableError, match=address) as caught:
                await use
            assert "secret" not in repr(caught.value) + repr(app)
        await app.close()


@pytest.mark.parametrize(
    ("url", "module", "package"),
    [
        ("postgres://127.0.0.1:1/db", "asyncpg", "asyncpg"),
        ("mysql://127.0.0.1:1/db", "aiomysql", "aiomysql"),
        ("redis://127.0.0.1:1", "redis", "redis"),
        ("amqp://127.0.0.1:1", "aiormq", "aio-pika"),
        ("sqs://?region=x&endpoint=http://127.0.0.1:1", "aiobotocore", "aiobotocore"),
    ],
)
async def test_a_missing_driver_names_its_package(url, module, package, monkeypatch):
    adapters = ("postgres", "mysql", "backends.redis", "backends.brokers")
    for name in list(sys.modules):
        ours = name.startswith("aqueue.") and any(adapter in name for adapter in adapters)
        if ours or name.startswith(f"{module}."):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigurationError, match=f"needs the package {package}"):
        await JobQueue(url).push("job")


async def test_without_create_tables_the_error_names_the_command(tmp_path):
    app = JobQueue(f"sqlite:///{tmp_path}/jobs.db", create_tables=False)
    with pytest.raises(SchemaError, match="aqueue migrate"):
        await app.push("job")
    await app.migrate()
    await app.push("job")
    await drain(app)
    await app.close()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"run_at": datetime(2030, 1, 1)}, ValueError, "no time zone"),  # noqa: DTZ001
        ({"expires_at": "tomorrow"}, TypeError, "expires_at"),
        ({"delay": -1}, ValueError, "delay"),
        ({"delay": float("inf")}, ValueError, "delay"),
        ({"delay": 1, "run_at": datetime.now(UTC)}, ValueError, "not both"),
        ({"queue": "my queue"}, ValueError, "queue's name"),
        ({"priority": 2**40}, ValueError, "priority"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"retry": 3}, TypeError, "Retry"),
        ({"metadata": {"user": 1}}, TypeError, "metadata"),
        ({"metadata": {"a": "x" * 20_000}}, ValueError, "metadata"),
        ({"piority": 1}, TypeError, "did you mean priority"),
    ],
)
def test_a_bad_option_names_the_cause(options, error, cause):
    job = JobQueue().job(lambda: None, name="job")
    with pytest.raises(error, match=cause):
        job.using(**options)


def test_registration_refuses_what_could_never_run():
    app = JobQueue()

    def twice(): ...

    async def generator():
        yield

    assert app.job(twice).name == "twice"
    with pytest.raises(ValueError, match="two jobs are named twice"):
        app.job(twice)
    with pytest.raises(TypeError, match="generator"):
        app.job(generator)
    with pytest.raises(TypeError, match="belongs to a push"):
        app.job(delay=5)


async def test_inline_runs_the_job_inside_push_and_stores_nothing():
    ran = []
    async with JobQueue("inline://") as app:

        @app.job
        def divide(number: int):
            ran.append((current_job().name, 6 // number))

        await divide.push(2)
        await app.push_many([divide.prepare(3)])
        assert ran == [("divide", 3), ("divide", 2)]
        with pytest.raises(ZeroDivisionError):
            await divide.push(0)
        with pytest.raises(UnsupportedError, match="stores nothing"):
            await app.stats()


def test_every_error_is_an_aqueue_error():
    errors = [getattr(aqueue, name) for name in aqueue.__all__ if name.endswith("Error")]
    assert len(errors) > 10
    assert all(issubclass(error, AqueueError) for error in errors)


def test_ids_increase_and_a_fork_makes_other_ones():
    ids = [new_job_id() for _ in range(10_000)]
    assert ids == sorted(set(ids))
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, new_job_id().encode())
        os._exit(0)
    os.waitpid(child, 0)
    assert os.read(reader, 32).decode()[12:] != new_job_id()[12:]
    os.close(reader), os.close(writer)


async def undecorated(*_):
    yield


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda app: app.complete(None), "claim"),
        (lambda app: app.fail("0" * 32, ValueError()), "claim"),
        (lambda app: app.renew(None), "claim"),
        (lambda app: app.failed.count(name=undecorated), "name"),
        (lambda app: aqueue.Worker(app, queues=[1]), "queue"),
        (lambda app: JobQueue(failed_store=app), "failed_store"),
        (lambda app: JobQueue(connections=["ledger"]), "connections"),
        (lambda app: JobQueue(middleware=[undecorated]), "asynccontextmanager"),
        (lambda app: JobQueue(lifespan=undecorated), "asynccontextmanager"),
        (lambda app: JobQueue(middleware=["name"]), "middleware"),
    ],
)
async def test_an_argument_of_the_wrong_kind_is_named(tmp_path, mistake, cause):
    async with JobQueue(f"sqlite:///{tmp_path}/jobs.db") as app:
        with pytest.raises((TypeError, ValueError), match=cause):
            await mistake(app)
