from types import SimpleNamespace

import httpx
import pytest

from aqueue import Sensitive, dashboard
from tests.harness import ONCE, drain

SECRET = "hunter2-open-sesame"
SAME_SITE = {"Sec-Fetch-Site": "same-origin"}


def add_jobs(app):
    """Jobs that fail until `shop.broken` is false."""
    shop = SimpleNamespace(app=app, broken=True, sent=[])

    @app.job(queue="mail", retry=ONCE)
    async def send_receipt(order: int, token: Sensitive[str] = "none"):
        if shop.broken:
            raise ConnectionError(f"the mail server refused {token} for order {order}")
        shop.sent.append(order)

    @app.job(retry=ONCE)
    async def resize(note: str):
        raise ValueError(note)

    async def fail(*orders, **options):
        await app.push_many(send_receipt.using(**options).prepare(n, SECRET) for n in orders)
        await drain(app, connection=options.get("connection"))

    shop.send_receipt, shop.resize, shop.fail = send_receipt, resize, fail
    return shop


@pytest.fixture
def shop(app):
    return add_jobs(app)


def client_of(asgi, **options):
    transport = httpx.ASGITransport(asgi)
    return httpx.AsyncClient(transport=transport, base_url="http://dashboard.test", **options)


def open_client(app):
    asgi = dashboard.create(app, auth=lambda request: True)
    return client_of(asgi, headers=SAME_SITE, follow_redirects=True)


@pytest.fixture
async def client(app):
    async with open_client(app) as client:
        yield client
