"""No acknowledged push is lost under faults, and the run would notice if one were."""

import pytest

from tests.faults.chaos.faults import FAULTS
from tests.faults.chaos.run import Plan, run
from tests.servers import NotInstalledError, missing

#: These take many seconds each.
LENGTHY = {"lose_store_for_long", "kill_everything"}


@pytest.fixture
def chaos(tmp_path):
    async def play(*arguments, **options):
        try:
            report = await run(Plan(*arguments, **options), tmp_path)
        except NotInstalledError as error:
            missing(str(error))
        print(report)
        return report

    return play


def assert_all_accounted_for(report):
    assert not report.problems, str(report)
    assert (report.pushed, report.faults.total()) == (report.plan.jobs, report.plan.faults)
    assert report.fates["completed"] > report.pushed / 2
    assert report.fates["recorded"]


async def test_a_short_run_loses_nothing(backend, chaos):
    quick = [name for name in FAULTS if name not in LENGTHY]
    if backend == "rabbitmq":  # Before 4.1.1 its own restart can, rarely, drop a message.
        quick.remove("kill_backend")
    jobs, faults = (200, 3) if backend == "sqs" else (1000, 5)
    report = await chaos(backend, jobs, faults, seed=1, store="sqlite", only=quick, time_limit=150)
    assert_all_accounted_for(report)


@pytest.mark.slow
@pytest.mark.timeout(Plan.time_limit + 300)
async def test_a_long_run_loses_nothing(backend, chaos):
    jobs, faults = (5000, 20) if backend == "sqs" else (100_000, 100)
    assert_all_accounted_for(await chaos(backend, jobs, faults, seed=1))


@pytest.mark.parametrize(
    ("bug", "fault"),
    [
        ("delete_before_recording", "kill_workers_mid_record"),
        ("return_before_commit", "kill_pushers_mid_push"),
    ],
)
async def test_the_run_catches_a_planted_bug(chaos, bug, fault):
    report = await chaos("sqlite", 1200, 2, seed=1, only=[fault], bug=bug, time_limit=150)
    assert report.fates["lost"]
    assert str(report).endswith("FAILED")
