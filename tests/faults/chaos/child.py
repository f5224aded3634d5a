"""The application, as the run's worker and pusher processes load it."""

import os

from tests.faults.chaos.bugs import BUGS
from tests.faults.chaos.jobs import Mix

if bug := os.environ["CHAOS_BUG"]:
    BUGS[bug]()

mix = Mix(stateful=bool(os.environ["CHAOS_STATEFUL"]))
app = mix.app
