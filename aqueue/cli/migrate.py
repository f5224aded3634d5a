"""`migrate`."""

import click

from aqueue.cli import options
from aqueue.cli.output import say
from aqueue.cli.running import App, with_app
from aqueue.db import schema
from aqueue.worker.usage import app_option

_DIALECTS = {
    "postgresql": "postgres",
    "postgres": "postgres",
    "mysql": "mysql",
    "mariadb": "mysql",
    "sqlite": "sqlite",
}
#: The marks are for a broker's cron ticks, which its failed store keeps.
_FAILED_STORE: tuple[schema.Part, ...] = ("failed_jobs", "marks")


@click.command()
@options.connection
@click.option("--print", "only_print", is_flag=True, help="Show the SQL, and connect to nothing.")
@click.option(
    "--dialect",
    type=click.Choice(list(_DIALECTS), case_sensitive=False),
    metavar="NAME",
    help="With --print: postgresql, mysql or sqlite.",
)
@click.option("--failed-store-only", is_flag=True, help="With --print: leave out the job tables.")
@app_option
def migrate(
    connection: str | None, only_print: bool, dialect: str | None, failed_store_only: bool
) -> None:
    """Create or upgrade the tables, or print their SQL.

    It covers every connection and the failed-jobs store, and is safe to repeat. On SQS it creates
    the queue default and every queue that a job of the app names.
    """
    if not only_print:
        if dialect or failed_store_only:
            raise click.UsageError("--dialect and --failed-store-only go with --print")
        _apply(connection=connection)
        return
    if dialect is None or connection is not None:
        raise click.UsageError(
            "--print takes --dialect postgresql, mysql or sqlite, and no --connection"
        )
    parts = _FAILED_STORE if failed_store_only else tuple(schema.VERSIONS)
    click.echo(schema.script(_DIALECTS[dialect], parts), nl=False)


@with_app
async def _apply(app: App, connection: str | None) -> None:
    done = await app.migrate(None if connection is None else [connection])
    for line in done or ["Nothing to do."]:
        say(line)
