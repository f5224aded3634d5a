"""The worker's side: a child process for each CPU, started when needed and then reused."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import astuple

from aqueue.db.sqlite import clock_offsets
from aqueue.model.errors import ProcessDiedError
from aqueue.model.retry import pack_retry
from aqueue.runtime.attempt import Attempt, PackedResult
from aqueue.runtime.definition import Definition
from aqueue.runtime.processes import locating, wire
from aqueue.runtime.settings import Settings

# A new interpreter, because a fork would copy the locks that other threads hold. Its arguments
# are the two descriptors, then the worker's import path.
_START = """
import sys
fds, sys.path[:] = sys.argv[1:3], sys.argv[3:]
del sys.argv[1:]
from aqueue.runtime.processes.child import serve
serve(*map(int, fds))
"""
_IMPORT_SECONDS = 300.0
_REAP_SECONDS = 1.0


def usable_cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    else:  # noqa: RET505
        return os.cpu_count() or 1


class _Child:
    def __init__(self) -> None:
        self.loaded: set[str] = set()
        self._loop = asyncio.get_running_loop()
        self._channel, their_channel = socket.socketpair()
        # A pipe, because a socket sends no signal while a thread is reading it.
        reading, writing = os.pipe()
        self._lifeline = os.fdopen(writing, "wb", 0)
        with their_channel, os.fdopen(reading, "rb", 0) as their_lifeline:
            fds = (their_channel.fileno(), their_lifeline.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, (*fds, *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                # Out of reach of Ctrl-C, and in one group with whatever it starts.
                start_new_session=True,
            )
        self._channel.setblocking(False)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    async def ask(self, request: Struct, attempt: Attempt) -> wire.Returned | wire.Raised:
        try:
            await self._loop.sock_sendall(self._channel, wire.frame(request))
            while True:
                length = int.from_bytes(await self._read(wire.LENGTH_BYTES))
                reply = wire.read_reply(await self._read(length))
                if not isinstance(reply, wire.Progressed):
                    return reply
                attempt.delivery.progress = reply.report
        except (EOFError, ConnectionError):
            pass
        code = await self.end()
        how = f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
        raise ProcessDiedError(f"the job's process {how}")

    async def end(self) -> int:
        """Kill it, and wait until it is gone, so that it can't overlap its job's retry."""
        self._kill()
        while (code := self._process.poll()) is None:
            await asyncio.sleep(0.005)
        self.close()
        return code

    def close(self) -> None:
        self._kill()
        self._channel.close()
        self._lifeline.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_REAP_SECONDS)

    def _kill(self) -> None:
        if self._process.returncode is None:  # Once it is reaped, its id may be another's.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := await self._loop.sock_recv(self._channel, size - len(data))):
                raise EOFError
            data += part
        return data


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


class ProcessPool:
    def __init__(self, settings: Settings, start_timeout: Callable[[Attempt], None]) -> None:
        self._settings = settings
        self._start_timeout = start_timeout
        self._turns = asyncio.Semaphore(usable_cpus())
        self._children: set[_Child] = set()
        self._idle: list[_Child] = []

    async def run(self, attempt: Attempt, definition: Definition) -> PackedResult:
        """Cancelling this kills the child, and all that it started."""
        attempt.times_out_at = None  # The timeout is the handler's, not its wait's.
        async with self._turns:
            child = self._take()
            try:
                reply = await self._run_in(child, attempt, definition)
            except BaseException:
                await child.end()
                self._children.discard(child)
                raise
            self._idle.append(child)
        if isinstance(reply, wire.Raised):
            raise reply.stand_in()
        return PackedResult(reply.result, reply.error)

    def close(self) -> None:
        while self._children:
            self._children.pop().close()

    def _take(self) -> _Child:
        while self._idle:
            if (child := self._idle.pop()).is_alive:
                return child
            child.close()
            self._children.discard(child)
        self._children.add(child := _Child())
        return child

    async def _run_in(
        self, child: _Child, attempt: Attempt, definition: Definition
    ) -> wire.Returned | wire.Raised:
        if definition.name not in child.loaded:
            await self._load(child, attempt, definition)
        if attempt.must_not_run():  # Its deadline passed while it waited.
            return wire.Returned()
        self._start_timeout(attempt)
        fields = astuple(attempt.delivery)[: attempt.delivery.__struct_fields__.index("kind")]
        retry, captured_in = pack_retry(attempt.retry), self._settings.captured_in
        request = wire.Run(list(fields), retry, attempt.keeps_state, captured_in, clock_offsets)
        return await child.ask(request, attempt)

    async def _load(self, child: _Child, attempt: Attempt, definition: Definition) -> None:
        name = definition.name
        assert definition.location is not None
        locating.check_still_there(definition.function, name)
        try:
            async with asyncio.timeout(_IMPORT_SECONDS):
                reply = await child.ask(wire.Load(name, definition.location), attempt)
        except TimeoutError:
            raise ProcessDiedError(
                f"the job's process was killed after {_IMPORT_SECONDS:g} s of importing its module"
            ) from None
        if isinstance(reply, wire.Raised):
            raise reply.stand_in()  # The child goes with it: its imports are half done.
        child.loaded.add(name)
