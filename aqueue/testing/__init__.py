"""Test an application's jobs with no server: `async with capture(app) as q: ...`."""

from aqueue.testing.capturing import Capture, capture

__all__ = ["Capture", "capture"]
