"""Where jobs are held. An adapter, and so its driver, is imported when its URL is first used."""

from aqueue.backends.base import Backend
from aqueue.support.drivers import load
from aqueue.support.urls import Url

_ADAPTERS = {
    "sqlite": "aqueue.backends.sql.sqlite:SqliteBackend",
    "postgres": "aqueue.backends.sql.postgres:PostgresBackend",
    "mysql": "aqueue.backends.sql.mysql:MysqlBackend",
    "redis": "aqueue.backends.redis.backend:RedisBackend",
    "rabbitmq": "aqueue.backends.brokers.rabbitmq:RabbitBackend",
    "sqs": "aqueue.backends.brokers.sqs:SqsBackend",
}


def create_backend(url: Url, *, create: bool) -> Backend:
    adapter: type[Backend] = load(_ADAPTERS[url.kind], url)
    return adapter(url, create=create)
