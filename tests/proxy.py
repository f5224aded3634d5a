"""A loopback TCP proxy that breaks the link to a test's server in the ways networks do.

with Proxy() as proxy:
    app = JobQueue(proxy.through(url))
    proxy.drop_replies()
    ...
    proxy.heal()
"""

import queue
import socket
import struct
import threading
import time
from contextlib import ExitStack, suppress
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.servers.base import HOST, reserved_port

DEFAULT_PORTS = {
    "postgres": 5432,
    "postgresql": 5432,
    "mysql": 3306,
    "mariadb": 3306,
    "redis": 6379,
    "valkey": 6379,
    "amqp": 5672,
}


class Proxy:
    """Faults apply to open connections and to new ones, until `heal()`.

    A connection that has lost bytes stays silent in that direction for good, as it would behind
    a firewall that forgot it: TCP never delivers a stream with a hole in it.
    """

    def __init__(self):
        self._lock = threading.Lock()
        self._resources = ExitStack()
        self._ports = {}
        self._links = set()
        self.heal()

    def through(self, url):
        """The same URL by way of this proxy.

        Of a Redis Cluster or Sentinel only the addresses in the URL are covered, not the nodes
        that they point the client to.
        """
        parts = urlsplit(url)
        if parts.scheme == "sqs":
            options = dict(parse_qsl(parts.query))
            options["endpoint"] = self.through(options["endpoint"])
            return f"sqs://?{urlencode(options, safe=':/')}"
        login, at, addresses = parts.netloc.rpartition("@")
        proxied = []
        for address in addresses.split(","):
            target = urlsplit(f"//{address}")
            if not target.hostname:
                raise ValueError(f"a {parts.scheme} URL without a host can't be proxied")
            port = target.port or DEFAULT_PORTS[parts.scheme.partition("+")[0]]
            proxied.append(f"{HOST}:{self._port_for((target.hostname, port))}")
        return parts._replace(netloc=login + at + ",".join(proxied)).geturl()

    @property
    def connections(self):
        """How many are open."""
        return len(self._links)

    def cut(self):
        """Reset the open connections. New ones still work."""
        with self._lock:
            links = list(self._links)
        for link in links:
            link.cut()

    def refuse(self):
        """Reset the open connections, and each new one as it arrives."""
        with self._lock:
            self._refusing = True
        self.cut()

    def delay(self, seconds):
        """Add this much to each round trip, half each way, without limiting throughput."""
        self._one_way_delay = seconds / 2

    def swallow(self):
        """Keep connections open, and deliver nothing."""
        self._dropping = {"requests", "replies"}

    def drop_replies(self):
        """Deliver requests, and lose what the server sends."""
        self._dropping = {"replies"}

    def heal(self):
        self._refusing = False
        self._one_way_delay = 0
        self._dropping = set()

    def close(self):
        self.refuse()
        self._resources.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _port_for(self, target):
        if target not in self._ports:
            port = self._resources.enter_context(reserved_port())
            listener = self._resources.enter_context(socket.create_server((HOST, port)))
            self._resources.callback(_shut_down, listener)
            _in_thread(self._accept, listener, target)
            self._ports[target] = port
        return self._ports[target]

    def _accept(self, listener, target):
        with suppress(OSError):
            while True:
                _in_thread(self._serve, listener.accept()[0], target)

    def _serve(self, client, target):
        with client, suppress(OSError):
            if self._refusing:
                _reset_on_close(client)
                return
            with socket.create_connection(target) as server:
                link = _Link(self, client, server)
                with self._lock:
                    if self._refusing:
                        return
                    self._links.add(link)
                try:
                    link.run()
                finally:
                    with self._lock:
                        self._links.discard(link)


class _Link:
    """One client's connection, and the proxy's own to the server."""

    def __init__(self, proxy, client, server):
        self._proxy, self._client, self._server = proxy, client, server
        self._is_cut = False
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def run(self):
        replies = _in_thread(self._carry, "replies", self._server, self._client)
        self._carry("requests", self._client, self._server)
        _shut_down(self._server)
        replies.join()

    def cut(self):
        self._is_cut = True
        for end in (self._client, self._server):
            _reset_on_close(end)
            _shut_down(end)

    def _carry(self, direction, source, sink):
        in_flight = queue.SimpleQueue()
        deliverer = _in_thread(self._deliver, in_flight, sink)
        lost_bytes = False
        while True:
            try:
                data = source.recv(1 << 18)
            except OSError:
                data = b""
            lost_bytes = lost_bytes or direction in self._proxy._dropping
            if not lost_bytes:  # The end of the stream is delivered, or lost, like data.
                in_flight.put((time.monotonic() + self._proxy._one_way_delay, data))
            if not data:
                break
        in_flight.put(None)
        deliverer.join()

    def _deliver(self, in_flight, sink):
        with suppress(OSError):
            for due, data in iter(in_flight.get, None):
                while not self._is_cut and (wait := due - time.monotonic()) > 0:
                    time.sleep(min(wait, 0.05))
                if data:
                    sink.sendall(data)
                else:
                    sink.shutdown(socket.SHUT_WR)


def _in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, name="proxy", daemon=True)
    thread.start()
    return thread


def _shut_down(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)


def _reset_on_close(end):
    with suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
