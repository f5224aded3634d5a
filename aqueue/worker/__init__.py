"""The worker, and the command that runs one: `python -m aqueue.worker`."""

from aqueue.worker.worker import Worker

__all__ = ["Worker"]
