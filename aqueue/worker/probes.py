"""`/live`, `/ready` and `/metrics`, answered on the worker's own event loop."""

import asyncio
import logging
import re
from contextlib import suppress
from http import HTTPStatus
from importlib.util import find_spec
from time import monotonic
from typing import Self

from aqueue.model.errors import ConfigurationError
from aqueue.runtime import log
from aqueue.support.calls import cancel_and_wait
from aqueue.telemetry import enable_metrics
from aqueue.worker.worker import Worker

MAX_CLIENTS = 64
CLIENT_SECONDS = 10.0

_MAX_REQUEST = 16 * 1024
_REQUEST_LINE = re.compile(rb"([A-Z]+) (/[^\s?]*)\S* HTTP/1\.[01]\r?\n")
_TEXT = "text/plain; charset=utf-8"
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"

_Answer = tuple[HTTPStatus, bytes, str]


class Probes:
    """Serves a worker's probes for as long as it is entered. Port 0 picks a free `port`."""

    def __init__(self, worker: Worker, port: int, host: str = "127.0.0.1") -> None:
        if not 0 <= port <= 65535:
            raise ValueError(f"a port is from 0 to 65535, not {port}")
        if not host.strip():  # To asyncio that would mean every interface.
            raise ValueError("the host is empty; use 0.0.0.0 to listen on every interface")
        self.port = port
        self._host = host.strip()
        self._worker = worker
        self._metrics = enable_metrics(worker.app) if find_spec("prometheus_client") else None
        #: Oldest first.
        self._clients: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
        self._scraping = asyncio.Lock()
        self._next_scrape = 0.0

    async def __aenter__(self) -> Self:
        try:
            self._server = await asyncio.start_server(
                self._accept, self._host, self.port, limit=_MAX_REQUEST
            )
        except (OSError, UnicodeError) as error:
            raise ConfigurationError(
                f"probes can't be served on {self._host}:{self.port}: {error}"
            ) from None
        self.port = self._server.sockets[0].getsockname()[1]
        log.event(logging.INFO, "Serving probes", host=self._host, port=self.port)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        await cancel_and_wait(*self._clients)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._clients) >= MAX_CLIENTS:
            # The oldest goes, not the newest: idle clients mustn't lock the real probe out.
            oldest = next(iter(self._clients))
            self._hang_up(oldest)
            oldest.cancel()
        task = asyncio.create_task(self._serve(reader, writer))
        self._clients[task] = writer
        task.add_done_callback(self._hang_up)

    def _hang_up(self, task: "asyncio.Task[None]") -> None:
        if (writer := self._clients.pop(task, None)) is not None:
            writer.transport.abort()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):  # TimeoutError is one.
            async with asyncio.timeout(CLIENT_SECONDS):
                method, path = await _read_request(reader)
                status, body, kind = await self._answer(method, path)
                head = (
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {kind}\r\n"
                    f"Content-Length: {len(body)}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n"
                )
                writer.write(head.encode() + (b"" if method == "HEAD" else body))
                writer.close()
                await writer.wait_closed()

    async def _answer(self, method: str, path: str) -> _Answer:
        if not method:
            return HTTPStatus.BAD_REQUEST, b"not an HTTP request\n", _TEXT
        if method not in ("GET", "HEAD"):
            return HTTPStatus.METHOD_NOT_ALLOWED, b"use GET\n", _TEXT
        if path == "/live":
            return HTTPStatus.OK, b"live\n", _TEXT
        if path == "/ready":
            if self._worker.healthy:
                return HTTPStatus.OK, b"ready\n", _TEXT
            return HTTPStatus.SERVICE_UNAVAILABLE, b"not ready\n", _TEXT
        if path == "/metrics":
            return await self._scrape()
        return HTTPStatus.NOT_FOUND, b"there are /live, /ready and /metrics\n", _TEXT

    async def _scrape(self) -> _Answer:
        if self._metrics is None:
            return HTTPStatus.NOT_FOUND, b"/metrics needs aqueue's prometheus extra\n", _TEXT
        async with self._scraping:
            # However often they come, scrapes get about a tenth of the loop's time.
            await asyncio.sleep(self._next_scrape - monotonic())
            began = monotonic()
            try:
                body = await self._metrics.render(self._worker._terms.connection)
            except Exception as error:  # The registry also holds the application's collectors.
                log.event(logging.ERROR, "Metrics could not be collected", error)
                return HTTPStatus.INTERNAL_SERVER_ERROR, b"see the worker's log\n", _TEXT
            self._next_scrape = monotonic() + min(9 * (monotonic() - began), 1.0)
        return HTTPStatus.OK, body, _PROMETHEUS_TEXT


async def _read_request(reader: asyncio.StreamReader) -> tuple[str, str]:
    """The method and the path, both empty if this is no request. Headers are read and dropped."""
    with suppress(ValueError):  # A line is too long.
        match = _REQUEST_LINE.fullmatch(await reader.readline())
        room = _MAX_REQUEST
        while match and room > 0:
            line = await reader.readline()
            if not line.strip():
                return match[1].decode(), match[2].decode("latin-1").rstrip("/")
            room -= len(line) + 100  # So that tiny lines run out of room too.
    return "", ""
