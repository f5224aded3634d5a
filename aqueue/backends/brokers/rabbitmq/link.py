"""One connection to RabbitMQ with one channel, through aiormq. Once lost, it stays lost."""

import asyncio
import logging
import re
import ssl
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, Self, TypeVar, cast

import aiormq
from yarl import URL

from aqueue.backends.brokers.rabbitmq.reading import Reader
from aqueue.model.errors import (
    AqueueError,
    ConfigurationError,
    TransientError,
    UnavailableError,
)
from aqueue.model.text import printable
from aqueue.support.urls import Url

T = TypeVar("T")

TLS_OPTIONS = ("cafile", "capath", "certfile", "keyfile", "no_verify_ssl")
_DRIVER_OPTIONS = ("auth", "heartbeat", "name")
LINK_OPTIONS = (*TLS_OPTIONS, *_DRIVER_OPTIONS)
_OLDEST_SERVER = (3, 10)
_ACCESS_REFUSED, _NOT_ALLOWED = 403, 530

# What it logs is raised too, and mustn't reach the terminal of a program that set up no logging.
logging.getLogger("aiormq").addHandler(logging.NullHandler())


def check_url(url: Url) -> None:
    for option in TLS_OPTIONS:
        if option in url.options and url.scheme != "amqps":
            raise ConfigurationError(f"{url}: the option {option} needs amqps://")
    if "keyfile" in url.options and "certfile" not in url.options:
        raise ConfigurationError(f"{url}: the option keyfile needs certfile")
    if url.options.get("no_verify_ssl", "0").lower() not in ("0", "1", "false", "true"):
        raise ConfigurationError(f"{url}: the option no_verify_ssl is 0 or 1")
    if url.options.get("auth", "plain").lower() not in ("plain", "external"):
        raise ConfigurationError(f"{url}: the option auth is plain or external")
    if not re.fullmatch("[0-9]{1,4}", url.options.get("heartbeat", "60")):
        raise ConfigurationError(f"{url}: the option heartbeat is 0 to 9999 whole seconds")


class Streams(aiormq.TransportFactory):
    """Gives the driver a socket that is already open."""

    def __init__(self, reader: Reader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def create(
        self, url: URL, **kwargs: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        return self.reader, self.writer


class Link:
    confirms = False
    channel: aiormq.Channel

    def __init__(self, url: Url, streams: Streams) -> None:
        self.url = url
        self.is_open = True
        self.on_lost: Callable[[], None] = lambda: None
        self._transport = streams.writer.transport
        self._reason: BaseException | None = None
        self._closing = False
        self._tasks: set[asyncio.Future[Any]] = set()
        given = {name: url.options[name] for name in _DRIVER_OPTIONS if name in url.options}
        address = URL.build(scheme="amqp", host="rabbitmq", query={"name": "aqueue", **given})
        self.connection = aiormq.Connection(
            address.with_user(url.username).with_password(url.password), transport_factory=streams
        )
        self.connection.vhost = url.path or "/"

    @classmethod
    async def connect(cls, url: Url) -> Self:
        streams = await _open_streams(url)
        link = cls(url, streams)
        try:
            with link.errors():
                await link.connection.connect()
                channel = await link.connection.channel(
                    publisher_confirms=cls.confirms, frame_buffer_size=0
                )
            link.channel = cast(aiormq.Channel, channel)
            if link.version < _OLDEST_SERVER:
                raise ConfigurationError(f"{url}: aqueue needs RabbitMQ 3.10 or newer")
        except BaseException as error:
            link.abort()
            if isinstance(error, TransientError):
                raise _why_turned_away(streams.reader, url) or error from None
            raise
        link.channel.closing.add_done_callback(link._closed)
        return link

    def _closed(self, closing: "asyncio.Future[Any]") -> None:
        self._reason = None if closing.cancelled() else closing.exception()
        if not self._closing:
            self.abort()

    def why_lost(self) -> AqueueError:
        if self._reason is None:
            return TransientError(f"{self.url}: the connection was lost")
        return translate(self._reason, self.url)

    @property
    def version(self) -> tuple[int, ...]:
        text = str(self.connection.server_properties.get("version", ""))
        return tuple(map(int, re.findall("[0-9]+", text)[:3]))

    def abort(self) -> None:
        if self.is_open:
            self.is_open = False
            self._transport.abort()
            self.on_lost()

    async def close(self) -> None:
        self._closing = True
        self._spawn(self.connection.close())
        try:
            await asyncio.wait(self._tasks, timeout=1 if self.is_open else 0)
        finally:
            self.abort()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=1)

    async def call(self, request: Coroutine[Any, Any, T]) -> T:
        """Await a request that goes on if its caller is cancelled.

        The driver answers a cancellation by closing the channel, and so every lease on it.
        """
        task = self.start(request)
        await asyncio.wait([task])
        with self.errors():
            return task.result()

    def start(self, request: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = self._spawn(request)
        self.expect(task)
        return task

    async def aside(self, use: Callable[[aiormq.abc.AbstractChannel], Coroutine[Any, Any, T]]) -> T:
        """Use a channel of its own, because a refusal closes the channel that asked."""

        async def run() -> T:
            channel = await self.connection.channel(publisher_confirms=False)
            result = await use(channel)
            await channel.close()
            return result

        return await self.call(run())

    def write(self, frames: bytes) -> None:
        """Send whole frames. The driver also writes only whole ones, so the two can't mix."""
        if self._transport.is_closing() or self.channel.is_closed:
            raise TransientError(f"{self.url}: the connection was lost")
        self._transport.write(frames)

    def expect(self, answer: "asyncio.Future[Any]") -> None:
        """Give up on the connection if the answer doesn't come."""
        timer = answer.get_loop().call_later(
            self.url.timeout, lambda: self._spawn(self._doubt(answer))
        )
        answer.add_done_callback(lambda _: timer.cancel())

    async def _doubt(self, answer: "asyncio.Future[Any]") -> None:
        # The extra wait lets a loop that was blocked catch up with its socket.
        await asyncio.wait([answer], timeout=0.5)
        if not answer.done() and not await self.is_blocked():
            self.abort()

    async def is_blocked(self) -> bool:
        """Whether the server has said that a memory or disk alarm keeps it from reading."""
        ready = asyncio.create_task(self.connection.ready())
        await asyncio.sleep(0)
        return ready.cancel()

    def _spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: "asyncio.Task[Any]") -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except AqueueError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            raise translate(error, self.url) from None


# Each closes its channel, so where it isn't expected it is a lost link like any other.
class MissingQueueError(TransientError):
    pass


class PreconditionError(TransientError):
    """Such as other arguments than the queue has, or a delivery that was held for too long."""


def _why_turned_away(reader: Reader, url: Url) -> AqueueError | None:
    if reader.speaks_amqp is False:
        return ConfigurationError(
            f"{url} doesn't answer in AMQP 0-9-1: check the port, and whether it needs amqps://"
        )
    if reader.farewell is None:
        return None
    code, text = reader.farewell.reply_code, reader.farewell.reply_text
    if code == _ACCESS_REFUSED:
        return ConfigurationError(f"{url}: the user name or password was refused")
    if code == _NOT_ALLOWED and "connection limit" not in text:
        return ConfigurationError(f"{url}: no such virtual host, or the user may not use it")
    return TransientError(printable(f"{url}: {text}"))  # It is full, starting or stopping.


def translate(error: BaseException, url: Url) -> AqueueError:
    """A lost link shows as almost anything, a cancellation or a bare `Exception` included."""
    text = printable(f"{url}: {' '.join(map(str, error.args)):.300}")
    match error:
        case aiormq.AuthenticationError():
            return ConfigurationError(f"{url}: the server doesn't offer that auth mechanism")
        case aiormq.ChannelAccessRefused():
            return ConfigurationError(text)
        case aiormq.ChannelNotFoundEntity():
            return MissingQueueError(text)
        case aiormq.ChannelPreconditionFailed():
            return PreconditionError(text)
    return TransientError(f"{url}: the connection was lost ({type(error).__name__})")


async def _open_streams(url: Url) -> Streams:
    loop = asyncio.get_running_loop()
    tls = _tls_context(url) if url.scheme == "amqps" else None
    hosts = url.hosts or (("localhost", None),)
    reason = ""
    for host, port in hosts:
        reader = Reader()
        protocol = asyncio.StreamReaderProtocol(reader)
        try:
            async with asyncio.timeout(url.timeout / len(hosts)):
                transport, _ = await loop.create_connection(
                    lambda: protocol,  # noqa: B023
                    host,
                    port or (5671 if tls else 5672),
                    ssl=tls,
                )
        except ssl.SSLCertVerificationError as error:
            raise ConfigurationError(
                f"{url}: {error.verify_message}; see the option cafile"
            ) from None
        except (OSError, UnicodeError) as error:
            reason = str(error) or type(error).__name__
        else:
            return Streams(reader, asyncio.StreamWriter(transport, protocol, reader, loop))
    raise UnavailableError(f"{url} can't be reached: {printable(reason)}")


def _tls_context(url: Url) -> ssl.SSLContext:
    option = url.options.get
    try:
        context = ssl.create_default_context(cafile=option("cafile"), capath=option("capath"))
        if certfile := option("certfile"):
            context.load_cert_chain(certfile, option("keyfile"))
    except OSError as error:
        raise ConfigurationError(f"{url}: a TLS file can't be used: {error}") from None
    if option("no_verify_ssl", "0").lower() in ("1", "true"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


L = TypeVar("L", bound=Link)


class Relinker(Generic[L]):
    """Keeps one link open, and replaces it when it is lost."""

    def __init__(self, kind: type[L], url: Url) -> None:
        self._kind, self._url = kind, url
        self._lock = asyncio.Lock()
        self._link: L | None = None

    @property
    def current(self) -> L | None:
        return self._link if self._link is not None and self._link.is_open else None

    async def get(self) -> L:
        if link := self.current:
            return link
        async with self._lock:
            if link := self.current:
                return link
            await self.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._url.timeout):
                    self._link = await self._kind.connect(self._url)
                    return self._link
        raise UnavailableError(f"{self._url} did not answer within {self._url.timeout:g} s")

    async def close(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            await link.close()
