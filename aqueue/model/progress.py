"""A job's progress and checkpoint as they are stored: the JSON array [done, total, checkpoint]."""

import math
from typing import Any

import msgspec

from aqueue.model.codec import ValueCodec
from aqueue.model.records import Progress

_checkpoints = ValueCodec(Any, "the checkpoint")
_reports = msgspec.json.Decoder(tuple[int | float, int | float | None, msgspec.Raw])


def pack_report(done: float, total: float | None, checkpoint: Any, previous: bytes | None) -> bytes:
    """With no new checkpoint, the one in the `previous` report is kept."""
    for figure in (done, 0 if total is None else total):
        if type(figure) not in (int, float) or not math.isfinite(figure):
            raise TypeError("progress takes two finite numbers, or None for an unknown total")
    if checkpoint is not None:
        saved = msgspec.Raw(_checkpoints.encode(checkpoint))
    else:
        saved = _reports.decode(previous)[2] if previous else msgspec.Raw(b"null")
    return msgspec.json.encode((done, total, saved))


def read_progress(report: bytes | None) -> Progress | None:
    return Progress(*_reports.decode(report)[:2]) if report else None


def read_checkpoint(report: bytes | None) -> Any:
    return _checkpoints.decode(bytes(_reports.decode(report)[2])) if report else None
