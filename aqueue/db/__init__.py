"""Links to the SQL databases, and their migrations. The queue and the failed store use them."""

from aqueue.db.link import Link
from aqueue.support.drivers import load
from aqueue.support.urls import Url

_LINKS = {
    "sqlite": "aqueue.db.sqlite:SqliteLink",
    "postgres": "aqueue.db.postgres:PostgresLink",
    "mysql": "aqueue.db.mysql:MysqlLink",
}


def create_link(url: Url) -> Link:
    link: type[Link] = load(_LINKS[url.kind], url)
    return link(url)
