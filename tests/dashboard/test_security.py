import asyncio

import pytest
from fastapi import FastAPI, HTTPException
from starlette.responses import RedirectResponse

from aqueue import JobQueue, dashboard
from tests.dashboard.conftest import SAME_SITE, SECRET, client_of, open_client
from tests.dashboard.pages import crawl, read
from tests.harness import ONCE, drain

pytestmark = pytest.mark.backends("sqlite")

MARKUP = "\"'><img src=x onerror=alert(1)></pre></title><script>alert(1)</script>{{7*7}}"


@pytest.fixture
async def addresses(shop, client):
    """Every page and every form of a dashboard with a failure and a waiting job."""
    await shop.fail(1)
    await shop.resize.push("waits")
    pages = await crawl(client)
    posts = {action for page in pages.values() for action in page.posts}
    assert {action.partition("?")[0].rpartition("/")[2] for action in posts} == {
        "pause",
        "cancel",
        "retry",
        "forget",
    }
    return [*pages, "/static/dashboard.js", "/search?q=x", "/nowhere"], posts


async def assert_unchanged(app):
    assert (await app.failed.count(), await app.paused()) == (1, [])
    assert (await app.stats()).pending == 1


@pytest.mark.parametrize("auth", [dashboard.TokenAuth(), lambda _: False, lambda _: None])
async def test_nothing_is_shown_or_changed_without_auth(app, addresses, auth):
    pages, posts = addresses
    async with client_of(dashboard.create(app, auth=auth), headers=SAME_SITE) as stranger:
        answers = [await stranger.get(address) for address in [*pages, "/?token=", "/?token=é"]]
        answers += [await stranger.post(address) for address in posts]
    assert {answer.status_code for answer in answers} == {403}
    assert len({answer.text for answer in answers}) == 1
    assert not any(answer.cookies for answer in answers)
    await assert_unchanged(app)


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Sec-Fetch-Site": "cross-site", "Origin": "http://dashboard.test"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://other.test"},
        {"Origin": "http://dashboard.test:81"},
        {"Origin": "null"},
    ],
)
async def test_a_cross_site_post_is_refused(app, addresses, headers):
    async with client_of(dashboard.create(app, auth=lambda _: True), headers=headers) as visitor:
        assert {(await visitor.post(address)).status_code for address in addresses[1]} == {403}
    await assert_unchanged(app)


async def test_the_origin_is_enough_on_plain_http(app):
    async with client_of(dashboard.create(app, auth=lambda _: True)) as visitor:
        await visitor.post("/queues/mail/pause", headers={"Origin": "http://dashboard.test"})
    assert await app.paused() == ["mail"]


async def test_a_get_changes_nothing(app, client, addresses):
    for address in addresses[1]:
        await client.get(address)
    await assert_unchanged(app)


def test_auth_must_be_given():
    with pytest.raises(TypeError, match="auth"):
        dashboard.create(JobQueue())
    with pytest.raises(TypeError, match="auth must be a function"):
        dashboard.create(JobQueue(), auth=None)
    with pytest.raises(ValueError, match="at least 16"):
        dashboard.TokenAuth("")


async def test_what_auth_may_answer(app):
    async def auth(request):
        await asyncio.sleep(0)
        if (user := request.headers.get("user")) is None:
            raise HTTPException(401, "Sign in", {"WWW-Authenticate": "Basic"})
        return {"admin": True, "guest": RedirectResponse("/login")}.get(user, user)

    async with client_of(dashboard.create(app, auth=auth)) as visitor:
        assert (await visitor.get("/", headers={"user": "admin"})).status_code == 200
        assert (await visitor.get("/", headers={"user": "guest"})).headers["location"] == "/login"
        assert (await visitor.get("/")).headers["www-authenticate"] == "Basic"
        with pytest.raises(TypeError, match="not str"):
            await visitor.get("/", headers={"user": "anonymous"})


async def test_the_token_becomes_a_cookie_for_the_prefix(app):
    auth, host = dashboard.TokenAuth(), FastAPI()
    host.mount("/ops/jobs", dashboard.create(app, auth=auth))
    async with client_of(host) as visitor:
        answer = await visitor.get(f"/ops/jobs/failures?queue=mail&token={auth.token}")
        assert answer.headers["location"] == "/ops/jobs/failures?queue=mail"
        cookie = answer.headers["set-cookie"]
        assert "HttpOnly" in cookie and "Path=/ops/jobs;" in cookie and auth.token not in cookie
        pages = await crawl(visitor, "/ops/jobs/")
    assert len(pages) > 4
    assert all(at.startswith("/ops/jobs/") and page.status == 200 for at, page in pages.items())


async def test_signing_in_never_leaves_the_site(app):
    auth = dashboard.TokenAuth()
    async with client_of(dashboard.create(app, auth=auth)) as visitor:
        answer = await visitor.get(f"http://dashboard.test//other.test/?token={auth.token}")
    assert answer.headers["location"] == "/other.test/"


async def test_every_answer_has_a_strict_policy(client, addresses):
    for address in addresses[0]:
        policy = (await client.get(address)).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy


async def test_markup_stays_text(app, client):
    @app.job(name=MARKUP, retry=ONCE, cron="0 0 1 1 *")
    async def odd(text: str = ""):
        raise type(MARKUP, (Exception,), {})(f"{text}\u202e")

    await odd.using(metadata={MARKUP: MARKUP}).push(MARKUP)
    await drain(app)
    await odd.push(MARKUP)
    pages = await crawl(client)
    for name in ("q", "name", "message", "queue", "connection", "status"):
        for path in ("/search", "/jobs", "/failures"):
            pages[path, name] = await read(
                client, str(client.base_url.join(path).copy_set_param(name, MARKUP))
            )
    assert sum(MARKUP in page.text for page in pages.values()) > 10
    for page in pages.values():
        assert [tag for tag, _ in page.elements].count("script") == 2
        assert not any("onerror" in found for _, found in page.elements)
        assert "\u202e" not in page.html


@pytest.mark.backends("sqlite", "postgres", "redis")
async def test_a_sensitive_value_is_on_no_page_and_is_not_found(shop, client, make_app):
    await shop.fail(1, 2)
    await shop.send_receipt.push(3, SECRET)
    async with open_client(make_app()) as without_the_code:
        for visitor in (client, without_the_code):
            pages = await crawl(visitor)
            assert sum("[redacted]" in page.text for page in pages.values()) > 5
            assert not any(SECRET in page.html for page in pages.values())
    assert "send_receipt ConnectionError" in (await read(client, "/search?q=refused")).text
    for guess in (SECRET, SECRET[:5], f"refused {SECRET[0]}"):
        assert "No failure matches" in (await read(client, f"/search?q={guess}")).text
