"""Throwaway servers for tests and benchmarks.

with Postgres() as server, server.namespace() as url:
    ...
"""

from tests.servers.base import NotInstalledError, Server, free_port, wait_until
from tests.servers.moto import Moto
from tests.servers.mysql import MySQL
from tests.servers.pgbouncer import PgBouncer
from tests.servers.postgres import Postgres
from tests.servers.rabbitmq import RabbitMQ
from tests.servers.redis import Redis, RedisCluster, RedisSentinel
from tests.servers.requirements import missing

SQL = ("sqlite", "postgres", "mysql")
STATEFUL = (*SQL, "redis")
BROKERS = ("rabbitmq", "sqs")
ALL = (*STATEFUL, *BROKERS)

KINDS = {
    "postgres": Postgres,
    "pgbouncer": PgBouncer,
    "mysql": MySQL,
    "redis": Redis,
    "redis-cluster": RedisCluster,
    "redis-sentinel": RedisSentinel,
    "rabbitmq": RabbitMQ,
    "sqs": Moto,
}

__all__ = [
    "ALL",
    "BROKERS",
    "KINDS",
    "SQL",
    "STATEFUL",
    "Moto",
    "MySQL",
    "NotInstalledError",
    "PgBouncer",
    "Postgres",
    "RabbitMQ",
    "Redis",
    "RedisCluster",
    "RedisSentinel",
    "Server",
    "free_port",
    "missing",
    "wait_until",
]
