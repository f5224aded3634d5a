"""Log events: a fixed text, then its context as key=value."""

import logging
from collections.abc import Callable
from datetime import datetime
from json.encoder import encode_basestring
from typing import Any

import msgspec

from aqueue.model.text import printable
from aqueue.runtime import tracebacks

logger = logging.getLogger("aqueue")

#: The worker command's shortcut for INFO events, whose `LogRecord` costs more than a short job.
#: It returns False to have the event logged the usual way.
take_info: Callable[[str, dict[str, Any]], bool] | None = None

_to_json = msgspec.json.Encoder(enc_hook=str).encode


def event(level: int, text: str, error: BaseException | None = None, /, **context: Any) -> None:
    """`error` must already be masked."""
    if not logger.isEnabledFor(level):
        return
    if take_info is not None and level == logging.INFO and not error and take_info(text, context):
        return
    exc_info = None if error is None else (type(error), error, error.__traceback__)
    # Not logger.log(), which walks the stack only to learn that the caller is this function.
    record = logger.makeRecord(logger.name, level, "", 0, message(text, context), (), exc_info)
    record.event, record.context = text, context
    try:
        if error is not None and record.exc_info is exc_info and tracebacks.is_plain(logger):
            record.exc_text = tracebacks.format_error(error).removesuffix("\n")
        logger.handle(record)
    except Exception:  # From a filter. It is shown as a handler's would be, and costs no job.
        logging.Handler().handleError(record)


def message(text: str, context: dict[str, Any]) -> str:
    for key, value in context.items():
        text += f" {key}={_show(value)}"
    return printable(text)


def _show(value: Any) -> str:
    if isinstance(value, str):
        if value and " " not in value and '"' not in value and "=" not in value:
            return value
        text = encode_basestring(value)
    elif isinstance(value, dict):
        text = _to_json(value).decode()
    elif isinstance(value, datetime):
        return value.isoformat(timespec="seconds")
    else:
        return ",".join(map(_show, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= 4000 else f"{text[:4000]}…"
