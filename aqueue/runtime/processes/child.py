"""The life of a child process: run one attempt after another, and die with the worker."""

import fcntl
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from contextvars import Context
from typing import Any

from msgspec import Struct

from aqueue.db.sqlite import clock_offsets
from aqueue.model.job import Delivery
from aqueue.model.options import unpack_options
from aqueue.model.retry import unpack_retry
from aqueue.model.sensitive import NO_SECRETS
from aqueue.runtime.attempt import Attempt, current
from aqueue.runtime.definition import Definition
from aqueue.runtime.processes import locating, wire
from aqueue.runtime.settings import Settings

_PROGRESS_SECONDS = 0.1


class _ReportingDelivery(Delivery):
    """Passes on the progress that `current_job().progress` leaves here."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "progress":
            self.receipt.report(value)


class _Replies:
    """The way back to the worker, for any of the handler's threads."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._unsent: bytes | None = None
        self._quiet_until = 0.0
        self._ended = False

    def report(self, progress: bytes) -> None:
        # At once where possible: a long call into C may keep the timer's thread from running.
        with self._lock:
            was_waiting, self._unsent = self._unsent is not None, progress
            if (wait := self._quiet_until - time.monotonic()) <= 0:
                self._flush()
            elif not was_waiting:
                threading.Timer(wait, self._flush_later).start()

    def end(self, reply: Struct) -> None:
        for stream in (sys.stdout, sys.stderr):  # A child is never given time to do so at exit.
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        with self._lock:
            self._flush()
            self._ended = True
            self._channel.sendall(wire.frame(reply))

    def _flush_later(self) -> None:
        with self._lock:
            self._flush()

    def _flush(self) -> None:
        if self._unsent is not None and not self._ended:
            self._channel.sendall(wire.frame(wire.Progressed(self._unsent)))
            self._unsent, self._quiet_until = None, time.monotonic() + _PROGRESS_SECONDS


def serve(channel_fd: int, lifeline: int) -> None:
    _die_with_worker(lifeline)
    # A service manager may signal every process of a service, and the worker then drains. These
    # are handled and not ignored, because programs that a handler starts would inherit that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    channel = socket.socket(fileno=channel_fd)
    channel.set_inheritable(False)
    requests = channel.makefile("rb")
    inherited = [channel_fd]

    def leave_channel() -> None:
        # A process that a handler forks mustn't hide this one's death, or resist `terminate()`.
        if inherited:
            os.dup2(os.open(os.devnull, os.O_RDWR), inherited.pop(), inheritable=False)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=leave_channel)
    definitions: dict[str, Definition] = {}
    while length := requests.read(wire.LENGTH_BYTES):
        request = wire.read_request(requests.read(int.from_bytes(length)))
        replies = _Replies(channel)
        if isinstance(request, wire.Load):
            replies.end(_load(request, definitions))
        else:
            replies.end(Context().run(_run, request, definitions, replies))


def _die_with_worker(lifeline: int) -> None:
    """Kill this process group when the pipe closes, which it does however the worker ends."""

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":  # The kernel does it, even while a handler holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, name="aqueue-lifeline", daemon=True).start()


def _load(request: wire.Load, definitions: dict[str, Definition]) -> Struct:
    try:
        definitions[request.name] = Definition(locating.load(request.location), request.name, {})
    except BaseException as error:
        return wire.Raised.of(error, NO_SECRETS)
    return wire.Returned()


def _run(request: wire.Run, definitions: dict[str, Definition], replies: _Replies) -> Struct:
    Settings.captured_in = request.captured_in
    clock_offsets.update(request.clock_offsets)
    delivery = _ReportingDelivery(*request.delivery)
    delivery.receipt = replies
    definition, now = definitions[delivery.name], time.monotonic()
    options, retry = unpack_options(delivery.options), unpack_retry(request.retry)
    attempt = Attempt(delivery, definition, options, retry, now, now, request.keeps_state)
    current.set(attempt)
    try:
        attempt.complete(definition.function(**definition.codec.decode(delivery.args)))
    except BaseException as error:
        return wire.Raised.of(error, definition.codec.secrets(delivery.args))
    assert attempt.outcome is not None
    return wire.Returned(attempt.outcome.result, attempt.outcome.error)
