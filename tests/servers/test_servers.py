"""The fault tests prove nothing unless the servers and the proxy do what they say."""

import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import aio_pika
import psutil
import pytest
import redis

from tests.servers import Redis, wait_until
from tests.servers.base import is_dead


def prefix_of(url):
    return parse_qs(urlsplit(url).query)["prefix"][0]


@pytest.mark.backends("postgres", "mysql")
def test_a_database_survives_a_crash_and_is_dropped_afterwards(backend, own_server):
    server = own_server(backend)
    with server.namespace() as url:
        server.execute("CREATE TABLE kept AS SELECT 7 AS n", url)
        server.kill()
        server.start()
        assert server.execute("SELECT n FROM kept", url) == [(7,)]
    with pytest.raises(Exception, match=urlsplit(url).path[1:]):
        server.execute("SELECT 1", url)


def test_a_given_server_loses_only_its_namespace_and_cannot_be_stopped(own_server):
    server = Redis.given(own_server("redis").url)
    with server.namespace() as url:
        server.execute("MSET", f"{{{prefix_of(url)}}}:jobs", 1, "theirs", 1)
    assert server.execute("KEYS", "*") == [b"theirs"]
    with pytest.raises(RuntimeError, match="isn't ours"):
        server.stop()


async def test_rabbitmq_queues_go_with_their_namespace(servers):
    server = servers["rabbitmq"]
    if server.given_url:
        pytest.skip("a given server's queues can't be listed")
    with server.namespace() as url:
        async with await aio_pika.connect(server.url) as connection:
            channel = await connection.channel()
            quorum = {"x-queue-type": "quorum"}
            await channel.declare_queue(prefix_of(url), durable=True, arguments=quorum)
        assert prefix_of(url) in server.ctl("list_queues", "name")
    assert prefix_of(url) not in server.ctl("list_queues", "name")


def test_sqs_queues_go_with_their_namespace(servers, proxy):
    with closing(servers["sqs"].client()) as client:
        with servers["sqs"].namespace() as url:
            client.create_queue(QueueName=prefix_of(url) + "default")
            assert prefix_of(proxy.through(url)) == prefix_of(url)
            assert servers["sqs"].endpoint not in proxy.through(url)
        assert "QueueUrls" not in client.list_queues(QueueNamePrefix=prefix_of(url))


@pytest.mark.backends("postgres", "redis")
def test_a_server_dies_with_the_process_that_started_it(backend, own_server):
    own_server(backend).stop()  # Skips the test if it isn't installed.
    script = (
        "from tests.servers import KINDS\n"
        f"server = KINDS[{backend!r}]().start()\n"
        "print(server.pid, server.directory, flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", script], cwd=root, **pipes) as owner:
        pid, directory = owner.stdout.readline().split()
        server = psutil.Process(int(pid))
        owner.kill()
    wait_until(lambda: is_dead(server) and not Path(directory).exists(), "the clean-up", 20)


@pytest.fixture
def server(own_server):
    return own_server("redis")


@pytest.fixture
def client(server, proxy):
    with redis.Redis.from_url(proxy.through(server.url), socket_timeout=30) as client:
        client.ping()
        yield client


@pytest.fixture
def link(server, proxy):
    address = urlsplit(proxy.through(server.url))
    with socket.create_connection((address.hostname, address.port), timeout=30) as link:
        link.sendall(b"PING\r\n")
        assert link.recv(99) == b"+PONG\r\n"
        yield link


def assert_silent(link):
    link.settimeout(0.2)
    with pytest.raises(TimeoutError):
        link.recv(99)


def test_proxy_drops_only_the_reply(server, proxy, link):
    proxy.drop_replies()
    link.sendall(b"SET arrived 1\r\n")
    wait_until(lambda: server.execute("GET", "arrived"), "the request")
    assert_silent(link)


def test_proxy_swallows_requests(server, proxy, link):
    proxy.swallow()
    link.sendall(b"SET arrived 1\r\n")
    assert_silent(link)
    assert server.execute("GET", "arrived") is None


def test_proxy_cuts_open_connections(proxy, link):
    proxy.cut()
    assert link.recv(99) == b""
    wait_until(lambda: proxy.connections == 0, "the link to close")


def test_proxy_refuses_until_healed(proxy, client):
    proxy.refuse()
    for _ in range(2):
        with pytest.raises(redis.ConnectionError):
            client.ping()
    proxy.heal()
    assert client.ping()


def test_proxy_holds_traffic_back(server, proxy, link):
    proxy.delay(600)
    link.sendall(b"PING\r\n")
    assert_silent(link)
