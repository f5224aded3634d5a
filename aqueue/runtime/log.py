"""Log events: a fixed text, then its context as key=value."""

import json
import logging
from datetime import datetime
from typing import Any

from aqueue.model.text import printable

logger = logging.getLogger("aqueue")


def event(level: int, text: str, error: BaseException | None = None, /, **context: Any) -> None:
    """`error` must already be masked."""
    if not logger.isEnabledFor(level):
        return
    message = text
    for key, value in context.items():
        message += f" {key}={_show(value)}"
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    # Not logger.log(), which walks the stack only to learn that the caller is this function.
    record = logger.makeRecord(logger.name, level, "", 0, printable(message), (), exc_info)
    record.event, record.context = text, context
    logger.handle(record)


def _show(value: Any) -> str:
    if isinstance(value, str):
        if value and " " not in value and '"' not in value and "=" not in value:
            return value
    elif isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    elif isinstance(value, list):
        return ",".join(map(_show, value))
    elif not isinstance(value, dict):
        return str(value)
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
    return text if len(text) <= 4000 else f"{text[:4000]}…"
