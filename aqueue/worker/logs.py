"""The worker command's log: text or JSON lines on standard error, cheap enough to leave on."""

import asyncio
import json
import logging
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TextIO

import msgspec

from aqueue.model.text import printable
from aqueue.runtime import log

LEVELS = ("debug", "info", "warning", "error", "critical")

_encode = msgspec.json.Encoder(enc_hook=str).encode


class Lines(logging.Handler):
    """Writes the event loop's INFO lines once per turn of the loop, and all others at once."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream
        self._waiting: list[str] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread: int | None = None
        self._millisecond = 0
        self._time = ""

    def follow(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Batch by the turns of this thread's `loop`; with None, batch no more."""
        self._loop, self._loop_thread = loop, None if loop is None else threading.get_ident()
        self.flush()

    def take_info(self, text: str, context: dict[str, Any]) -> bool:
        """Write one of aqueue's events with no `LogRecord`, unless someone else may want one."""
        if (
            threading.get_ident() != self._loop_thread
            or log.logger.handlers
            or log.logger.filters
            or self.filters
            or logging.root.handlers != [self]
        ):
            return False
        if not self._waiting and self._loop is not None:
            self._loop.call_soon(self.flush)
        self._waiting.append(self._info(self._stamp(time.time()), text, context))
        return True

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._waiting.append(self._line(self._stamp(record.created), record))
        except Exception:
            self.handleError(record)
        self.flush()

    def flush(self) -> None:
        assert self.lock is not None
        # A full disk or a closed pipe must not stop the jobs.
        with self.lock, suppress(OSError, ValueError):
            # Not swapped for a new list: the loop's thread appends without the lock.
            lines = self._waiting[:]
            del self._waiting[: len(lines)]
            if lines:
                self._stream.write("\n".join(lines) + "\n")
                self._stream.flush()

    def _stamp(self, moment: float) -> str:
        if (millisecond := int(moment * 1000)) != self._millisecond:
            second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(millisecond // 1000))
            self._millisecond, self._time = millisecond, f"{second}.{millisecond % 1000:03}Z"
        return self._time

    def _info(self, stamp: str, text: str, context: dict[str, Any]) -> str:
        return f"{stamp} INFO     {log.message(text, context)}"

    def _line(self, stamp: str, record: logging.LogRecord) -> str:
        source = "" if record.name == log.logger.name else f"{record.name}: "
        head = printable(f"{stamp} {record.levelname:8} {source}{record.getMessage()}")
        # The margin keeps an exception's text from passing for a line of the log.
        trace = (f"  | {printable(line)}" for line in _traceback(record).splitlines())
        return "\n".join([head, *trace])


class JsonLines(Lines):
    def _info(self, stamp: str, text: str, context: dict[str, Any]) -> str:
        return _json({"time": stamp, "level": "info", "logger": "aqueue", "event": text, **context})

    def _line(self, stamp: str, record: logging.LogRecord) -> str:
        fields = {"time": stamp, "level": record.levelname.lower(), "logger": record.name}
        own = vars(record) if record.name == log.logger.name else {}
        fields["event"] = own.get("event") or record.getMessage()
        fields |= own.get("context", {})
        if trace := _traceback(record):
            fields["traceback"] = trace
        return _json(fields)


FORMATS = {"text": Lines, "json": JsonLines}


def install(level: str, log_format: str) -> Lines:
    """Send every logger's records to standard error."""
    handler, number = FORMATS[log_format](sys.stderr), logging.getLevelNamesMapping()[level.upper()]
    logging.root.addHandler(handler)
    # At DEBUG the drivers log what they send: credentials, and arguments in full.
    logging.root.setLevel(max(number, logging.INFO))
    logging.captureWarnings(True)
    log.logger.setLevel(number)
    log.take_info = handler.take_info
    return handler


def _traceback(record: logging.LogRecord) -> str:
    error = record.exc_info[1] if record.exc_info else None
    lines = [] if error is None else traceback.format_exception(error)
    return "".join([*lines, record.stack_info or ""]).rstrip("\n")


def _json(fields: Mapping[str, Any]) -> str:
    with suppress(UnicodeEncodeError):  # A lone surrogate.
        line = _encode(fields).decode()
        if line.isprintable():
            return line
    return json.dumps(msgspec.to_builtins(fields, enc_hook=str), separators=(",", ":"))
