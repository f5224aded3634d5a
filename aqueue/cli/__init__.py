"""The `aqueue` command."""

import click

from aqueue.cli import control, dashboard, failed, inspection, migrate, prune
from aqueue.worker import command as worker
from aqueue.worker import usage


class _Group(usage.Command, click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    "aqueue",
    cls=_Group,
    context_settings=usage.SETTINGS,
    commands=[
        worker.main,
        dashboard.dashboard,
        inspection.stats,
        inspection.ready,
        inspection.history,
        inspection.show,
        failed.failed,
        failed.retry,
        failed.forget,
        control.push,
        control.cancel,
        control.pause,
        control.resume,
        control.clear,
        control.maintain,
        prune.prune,
        migrate.migrate,
    ],
)
@usage.app_option
@click.version_option(None, "--version", package_name="aqueue-jobs", message="aqueue %(version)s")
def main() -> None:
    """Run and operate an aqueue job queue.

    The app gives the jobs and the settings. Without one, AQUEUE_URL and AQUEUE_FAILED_STORE give
    the settings, and every argument of a job shows as redacted.

    \b
    To see what failed and put it right:
      aqueue --app myapp.jobs failed --since 2h
      aqueue --app myapp.jobs retry --all --since 2h
    """
