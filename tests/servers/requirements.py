"""What a test does when a program that it needs isn't installed."""

import os

SKIP_PREFIX = "not installed: "


def missing(what_to_install):
    """Skip the running test, or fail it under TEST_AQUEUE_REQUIRE_SERVERS=1."""
    import pytest  # Not at the top: plain scripts use this package too.

    __tracebackhide__ = True
    if os.environ.get("TEST_AQUEUE_REQUIRE_SERVERS") == "1":
        pytest.fail(SKIP_PREFIX + what_to_install, pytrace=False)
    pytest.skip(SKIP_PREFIX + what_to_install)
