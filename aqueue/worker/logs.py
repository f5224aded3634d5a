"""The worker command's log: text or JSON lines on standard error, cheap enough to leave on."""

import asyncio
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TextIO

import msgspec

from aqueue.model.text import printable
from aqueue.runtime import log
from aqueue.runtime.tracebacks import format_error

LEVELS = ("debug", "info", "warning", "error", "critical")

#: So many lines a second are written at once, so that a job that blocks the loop or kills the
#: process is the last one that the log names. Past that, a write per line would slow the worker.
_UNBATCHED = 500

_FRACTIONS = [f".{millisecond:03}Z" for millisecond in range(1000)]

_encode = msgspec.json.Encoder(enc_hook=str).encode


class Lines(logging.Handler):
    """Writes each line at once; only a flood of aqueue's INFO lines waits for the loop's turn."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self._stream = stream
        self._waiting: list[str] = []
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread: int | None = None
        self._flush_is_due = False
        self._second = (0, "")
        self._allowance = _UNBATCHED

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
        self._waiting.append(self._info(self._stamp(time.time()), text, context))
        if self._allowance > 0 or self._loop is None:
            self._allowance -= 1
            self.flush()
        elif not self._flush_is_due:
            self._flush_is_due = True
            self._loop.call_soon(self._end_turn)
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

    def disown(self) -> None:
        """In a forked child: the waiting lines and the loop are the parent's."""
        self._waiting, self._loop, self._loop_thread = [], None, None

    def _end_turn(self) -> None:
        self._flush_is_due = False
        self.flush()

    def _stamp(self, moment: float) -> str:
        second, text = self._second
        if second != int(moment):
            second, text = int(moment), time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(moment))
            self._second, self._allowance = (second, text), _UNBATCHED
        return text + _FRACTIONS[int((moment - second) * 1000)]

    def _info(self, stamp: str, text: str, context: dict[str, Any]) -> str:
        return f"{stamp} INFO     {log.message(text, context)}"

    def _line(self, stamp: str, record: logging.LogRecord) -> str:
        source = "" if record.name == log.logger.name else f"{record.name}: "
        head = printable(f"{stamp} {record.levelname:8} {source}{record.getMessage()}")
        return "\n".join([head, *with_margin(_traceback(record))])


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
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=handler.disown)
    return handler


def with_margin(trace: str) -> list[str]:
    """A traceback's lines, so marked that an exception's text can't pass for other output."""
    return [f"  | {printable(line)}" for line in trace.splitlines()]


def _traceback(record: logging.LogRecord) -> str:
    error = record.exc_info[1] if record.exc_info else None
    text = record.exc_text or ("" if error is None else format_error(error))
    return f"{text.rstrip()}\n{record.stack_info or ''}".strip("\n")


def _json(fields: Mapping[str, Any]) -> str:
    with suppress(UnicodeEncodeError):  # A lone surrogate.
        line = _encode(fields).decode()
        if line.isprintable():
            return line
    return json.dumps(msgspec.to_builtins(fields, enc_hook=str), separators=(",", ":"))
