"""`aqueue migrate`, the stubs, and the Alembic example of the docs."""

import re
from contextlib import contextmanager

import alembic.command
import alembic.config
import pytest
import sqlalchemy

from tests.harness import ROOT
from tests.servers import SQL
from tests.servers.base import unique_name

DIALECTS = {"postgres": "postgresql", "mysql": "mysql", "sqlite": "sqlite"}
DRIVERS = {"postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql", "sqlite": "sqlite"}
STORE_TABLES = {"aqueue_schema", "aqueue_failed_jobs"}
on_sql = pytest.mark.backends(*SQL)


@contextmanager
def connect(url):
    scheme, _, rest = url.partition(":")
    engine = sqlalchemy.create_engine(f"{DRIVERS[scheme]}:{rest}", poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        yield connection


def execute(url, script):
    with connect(url) as connection:
        for statement in script.split(";\n\n"):
            connection.execute(sqlalchemy.text(statement))


def tables(url):
    with connect(url) as connection:
        return set(sqlalchemy.inspect(connection).get_table_names())


@contextmanager
def user_without_ddl(backend, url):
    """Yields their URL. They may use the tables that exist by now."""
    if backend == "sqlite":
        yield url
        return
    name, target = unique_name(), sqlalchemy.make_url(url)
    grant = "GRANT SELECT, INSERT, UPDATE, DELETE ON"
    if backend == "postgres":
        user, undo = name, f"DROP OWNED BY {name};\n\nDROP USER {name}"
        execute(url, f"CREATE USER {user} PASSWORD 'pw'")
        execute(url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
        execute(url, f"{grant} ALL TABLES IN SCHEMA public TO {user}")
    else:
        user = f"{name}@'{target.host}'"
        undo = f"DROP USER {user}"
        execute(url, f"CREATE USER {user} IDENTIFIED BY 'pw'")
        execute(url, f"{grant} {target.database}.* TO {user}")
    try:
        yield target.set(username=name, password="pw").render_as_string(hide_password=False)
    finally:
        execute(url, undo)


def use_every_table(cli):
    cli.push("fine", unique_key="k")
    cli("pause", "mail")
    record = cli.fail()
    cli("retry", record.id)
    cli.drain()
    cli("maintain")
    assert cli.json("prune", "history", "--hours", 0) == {"pruned": 1}
    assert cli.json("prune", "failed", "--hours", 0) == {"pruned": 1}
    assert [line for line in cli("migrate").stdout.splitlines() if "up to date" not in line] == []


@pytest.mark.parametrize("dialect", DRIVERS)
def test_each_stub_is_what_print_shows(cli, monkeypatch, dialect):
    monkeypatch.delenv("AQUEUE_URL")
    printed = cli("migrate", "--print", "--dialect", dialect.upper()).stdout
    assert (ROOT / f"stubs/{dialect}.sql").read_text() == printed, (
        f"run: aqueue migrate --print --dialect {dialect} > stubs/{dialect}.sql"
    )


@on_sql
def test_tables_from_a_stub_work_without_ddl_rights(cli, backend, url, monkeypatch):
    execute(url, (ROOT / f"stubs/{DIALECTS[backend]}.sql").read_text())
    monkeypatch.setenv("TEST_NO_TABLES", "1")
    with user_without_ddl(backend, url) as restricted:
        monkeypatch.setenv("AQUEUE_URL", restricted)
        use_every_table(cli)


@on_sql
def test_missing_tables_name_the_command_which_makes_them(each_cli, url, monkeypatch):
    monkeypatch.setenv("TEST_NO_TABLES", "1")
    for command in ("stats", "failed"):
        assert "aqueue migrate" in each_cli.error(command)
    assert tables(url) == set()
    assert "tables for jobs created" in each_cli("migrate").stdout
    use_every_table(each_cli)


@pytest.mark.backends("postgres", "mysql")
def test_a_user_who_cant_create_the_tables_is_told_what_to_run(cli, backend, url, monkeypatch):
    with user_without_ddl(backend, url) as restricted:
        monkeypatch.setenv("AQUEUE_URL", restricted)
        assert "aqueue migrate" in cli.error("stats")
        assert "denied" in cli.error("migrate")


@on_sql
def test_newer_tables_are_refused(each_cli, url):
    each_cli("migrate")
    execute(url, "UPDATE aqueue_schema SET version = 99")
    for command in ("stats", "failed", "push fine", "migrate"):
        assert re.search("version 99, newer .* upgrade aqueue", each_cli.error(*command.split()))
    assert "upgrade aqueue" in each_cli.work(code=1)


@on_sql
@pytest.mark.parametrize("how", ["first use", "migrate", "by name", "print"])
def test_a_failed_store_gets_no_job_tables(cli, backend, url, monkeypatch, how):
    monkeypatch.setenv("AQUEUE_FAILED_STORE", url)
    if how == "by name":
        monkeypatch.setenv("AQUEUE_AUDIT_URL", url)
        monkeypatch.setenv("AQUEUE_FAILED_STORE", "audit")
    if how == "print":
        script = cli("migrate", "--print", "--dialect", backend, "--failed-store-only").stdout
        execute(url, script)
    elif how != "first use":
        cli("migrate")
        monkeypatch.setenv("TEST_NO_TABLES", "1")
    cli.fail()
    assert tables(url) - {"aqueue_marks"} == STORE_TABLES


def test_migrate_covers_every_connection_or_the_one_named(cli, ledger):
    cli("migrate", "--connection", "ledger")
    assert "aqueue_jobs" in tables("sqlite:///ledger.db") - tables("sqlite:///jobs.db")
    assert "ledger.db: tables for jobs up to date" in cli("migrate").stdout
    assert "aqueue_jobs" in tables("sqlite:///jobs.db")


@pytest.mark.backends("sqs")
def test_migrate_creates_the_sqs_queues_that_jobs_name(cli, url, monkeypatch):
    monkeypatch.setenv("AQUEUE_URL", url)
    pushes = [["push", "fine"], ["push", "send", "--args", '{"to": "ann"}']]
    for push in pushes:
        assert "aqueue migrate" in cli.error(*push)
    cli("migrate")
    for push in pushes:
        cli(*push)


ENV = """
import sqlalchemy
from alembic import context
{include_name}
context.configure(
    context.config.attributes["connection"],
    target_metadata=sqlalchemy.MetaData(),
    include_name=include_name,
)
context.run_migrations()
"""


@on_sql
def test_the_alembic_example(each_cli, backend, url, monkeypatch):
    page = (ROOT / "docs/migrations.md").read_text()
    revision, include_name = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    versions = each_cli.folder / "migrations/versions"
    versions.mkdir(parents=True)
    (versions.parent / "env.py").write_text(ENV.format(include_name=include_name))
    (versions / "aqueue_1.py").write_text(revision)
    printed = each_cli("migrate", "--print", "--dialect", backend).stdout
    (versions / "aqueue_1.sql").write_text(printed)
    with connect(url) as connection:
        config = alembic.config.Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(versions.parent))
        alembic.command.upgrade(config, "head")
        alembic.command.check(config)  # Raises if --autogenerate would drop a table.
    monkeypatch.setenv("TEST_NO_TABLES", "1")
    use_every_table(each_cli)
