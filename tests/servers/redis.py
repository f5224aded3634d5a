from tests.servers.base import HOST, Server, find_program, wait_until


class Redis(Server):
    """Redis or Valkey with an append-only file.

    Extra settings go either way: `Redis("--maxmemory", "8mb")` or `Redis(maxmemory="8mb")`.
    """

    def __init__(self, *arguments, **settings):
        self._program = find_program("redis-server", "valkey-server", package="redis-server")
        super().__init__()
        self._arguments = list(arguments)
        for name, value in settings.items():
            self._arguments += [f"--{name.replace('_', '-')}", value]

    def client(self):
        import redis

        url = self.url.replace("valkey", "redis", 1) if self.url.startswith("valkey") else self.url
        return redis.Redis.from_url(url, protocol=2, socket_timeout=30)

    def execute(self, *command):
        with self.client() as client:
            return client.execute_command(*command)

    def info(self, section):
        with self.client() as client:
            return client.info(section)

    def version(self):
        info = self.info("server")
        if "valkey_version" in info:
            return f"Valkey {info['valkey_version']}"
        return f"Redis {info['redis_version']}"

    def _own_url(self):
        return f"redis://{HOST}:{self.port}/0"

    def _launch(self):
        self._spawn(
            self._program,
            *("--bind", HOST, "--port", self.port, "--appendonly", "yes", "--save", ""),
            *self._arguments,
        )

    def _is_ready(self):
        import redis

        try:
            return self.execute("PING")
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:  # Also while it loads its data.
            return False

    def _drop_namespace(self, name):
        # One key a command: in a cluster they may be in different slots.
        with self.client() as client, client.pipeline(transaction=False) as pipeline:
            for key in client.scan_iter(f"*{name}*", count=5000):
                pipeline.unlink(key)
            pipeline.execute()


class _Sentinel(Redis):
    def __init__(self, service, primary, quorum):
        super().__init__()
        self._configuration = (
            f"bind {HOST}\nport {self.port}\n"
            f"sentinel monitor {service} {HOST} {primary.port} {quorum}\n"
            f"sentinel down-after-milliseconds {service} 2000\n"
            f"sentinel failover-timeout {service} 5000\n"
        )

    def _initialise(self):
        (self.directory / "sentinel.conf").write_text(self._configuration)

    def _launch(self):
        self._spawn(self._program, "sentinel.conf", "--sentinel")


class _RedisGroup(Server):
    """Several servers that start and stop together. `nodes` hold the data."""

    def __init__(self, nodes, sentinels=()):
        super().__init__()
        self.nodes, self.sentinels = list(nodes), list(sentinels)
        self._members = [*self.nodes, *self.sentinels]
        self.port = (self.sentinels or self.nodes)[0].port
        for member in self._members:
            self._resources.callback(member.close)

    @property
    def running(self):
        return any(member.running for member in self._members)

    def stop(self):
        for member in reversed(self._members):
            member.stop()

    def kill(self):
        for member in reversed(self._members):
            member.kill()

    def _drop_namespace(self, name):
        if all(node.running for node in self.nodes):
            for node in self._primaries():
                node._drop_namespace(name)

    def _primaries(self):
        return self.nodes


class RedisCluster(_RedisGroup):
    """Three primaries that share the slots."""

    def __init__(self, *arguments, **settings):
        super().__init__(Redis(*arguments, cluster_enabled="yes", **settings) for _ in range(3))
        self._bus_ports = [self._reserve_port() for _ in self.nodes]
        for node, port in zip(self.nodes, self._bus_ports, strict=True):
            node._arguments += ["--cluster-port", port]

    def start(self):
        is_new = self.nodes[0].directory is None
        for node in self.nodes:
            node.start()
        if is_new:
            self._join()
        wait_until(lambda: all(map(self._sees_every_slot, self.nodes)), "the cluster to form")
        return self

    def _own_url(self):
        return f"redis+cluster://{HOST}:{self.port}"

    def _join(self):
        for index, node in enumerate(self.nodes):
            first, end = (16384 * n // len(self.nodes) for n in (index, index + 1))
            node.execute("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            node.execute("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for node in self.nodes[1:]:
            node.execute("CLUSTER", "MEET", HOST, self.port, self._bus_ports[0])

    @staticmethod
    def _sees_every_slot(node):
        return b"cluster_state:ok" in node.execute("CLUSTER", "INFO")


class RedisSentinel(_RedisGroup):
    """A primary, a replica and three sentinels."""

    service = "main"

    def __init__(self, *arguments, **settings):
        settings = {"repl_diskless_sync_delay": 0, **settings}
        primary = Redis(*arguments, **settings)
        replica = Redis(*arguments, "--replicaof", HOST, primary.port, **settings)
        super().__init__(
            [primary, replica], [_Sentinel(self.service, primary, quorum=2) for _ in range(3)]
        )

    @property
    def primary(self):
        """The node that the first sentinel names."""
        port = self._primary_port(self.sentinels[0])
        return next(node for node in self.nodes if node.port == port)

    @property
    def replica(self):
        primary = self.primary
        return next(node for node in self.nodes if node is not primary)

    def start(self):
        for node in self.nodes:
            node.start()
        wait_until(lambda: any(map(self._is_following, self.nodes)), "the replica to sync")
        for sentinel in self.sentinels:
            sentinel.start()
        wait_until(self._sentinels_have_met, "the sentinels to meet")
        return self

    def failover(self):
        """Promote the replica, and return once the old primary, if it runs, follows it.

        Replication is asynchronous, so writes made during the switch can be lost.
        """
        old, new = self.primary, self.replica
        wait_until(self._begin_failover, "a failover to begin")
        wait_until(
            lambda: all(self._primary_port(each) == new.port for each in self.sentinels),
            "the sentinels to agree",
        )
        if old.running:
            old.execute("REPLICAOF", HOST, new.port)  # The sentinels take ten seconds to do it.
            wait_until(lambda: self._is_following(old), "the old primary to follow")

    def _own_url(self):
        addresses = ",".join(f"{HOST}:{sentinel.port}" for sentinel in self.sentinels)
        return f"redis+sentinel://{addresses}/{self.service}"

    def _primaries(self):
        return [node for node in self.nodes if node.info("replication")["role"] == "master"]

    def _primary_port(self, sentinel):
        return int(sentinel.execute("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.service)[1])

    def _sentinels_have_met(self):
        views = [sentinel.info("sentinel")["master0"] for sentinel in self.sentinels]
        return all(view["slaves"] and view["sentinels"] == len(views) for view in views)

    def _begin_failover(self):
        import redis

        try:
            return self.sentinels[0].execute("SENTINEL", "FAILOVER", self.service)
        except redis.ResponseError:  # The last one isn't over, or no replica is fit yet.
            return False

    @staticmethod
    def _is_following(node):
        return node.info("replication").get("master_link_status") == "up"
