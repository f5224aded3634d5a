"""`dashboard`."""

import logging
import sys

import click

from aqueue.cli.running import App, with_app
from aqueue.worker import logs


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8720,
    metavar="N",
    show_default=True,
    help="0 picks a free one.",
)
@with_app
async def dashboard(app: App, host: str, port: int) -> None:
    """Serve the web dashboard, and print its address.

    The address holds a token that is good until the command ends. Without the app, every argument
    shows as redacted and no failure can be retried.
    """
    from aqueue.dashboard.serving import serve  # Its packages are an extra.

    _ = app.backend  # With no URL set, or a wrong one, fail here and not on every page.
    if not (errors := logging.getLogger("uvicorn.error")).handlers:
        errors.addHandler(logs.Lines(sys.stderr))
        errors.propagate = False
    await serve(app, host, port, lambda address: click.echo(f"The dashboard is at {address}"))
