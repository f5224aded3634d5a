"""Where to resume reading the ready index during a long drain.

Each claimed job leaves a dead entry at the head of the index until the next vacuum, and a claim
that starts at the head walks them all: 1.3 ms after 200,000 jobs, more than the claim itself.
A bookmark skips them. It never hides another priority. It can hide a job of its own priority that
became ready with an earlier due time, so it is used only while jobs are plentiful, and the head is
read again every few claims.
"""

from collections.abc import Sequence
from time import monotonic
from typing import Any

#: How many jobs must be claimed without running short before bookmarks are used.
_STREAK = 1000
#: The longest that a job can stay hidden.
_HEAD_SECONDS = 0.1
_NO_BOOKMARK = (-(2**31), 0.0, "")


class Bookmarks:
    def __init__(self) -> None:
        self._places: dict[str, tuple[int, float, str]] = {}
        self._streak = 0
        self._head_read_at = 0.0

    def for_claim(self, queues: Sequence[str]) -> dict[str, Any]:
        """The values for a claim that resumes, or none if this one is to read from the head."""
        now = monotonic()
        if self._streak < _STREAK or now - self._head_read_at > _HEAD_SECONDS:
            self._head_read_at = now
            return {}
        places = zip(*(self._places.get(queue, _NO_BOOKMARK) for queue in queues), strict=True)
        return dict(zip(("priorities", "run_ats", "job_ids"), places, strict=True))

    def advance(self, count: int, queue: str, priority: int, run_at: float, job_id: str) -> None:
        self._streak += count
        self._places[queue] = (priority, run_at, job_id)

    def drop(self) -> None:
        self._streak = 0
        self._places.clear()
