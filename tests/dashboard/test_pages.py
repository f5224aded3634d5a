import pytest

from aqueue import JobQueue
from aqueue.dashboard.chart import _round_up
from tests.dashboard.conftest import add_jobs, open_client
from tests.dashboard.pages import Page, crawl, read
from tests.harness import drain, run_sql, until, with_options
from tests.servers import BROKERS, SQL, STATEFUL

GROUP = "name=send_receipt&exception=ConnectionError"

on_sqlite = pytest.mark.backends("sqlite")


async def confirm(client, address, **form):
    (action,) = (await read(client, address)).posts
    return Page(await client.post(action, data=form))


async def test_every_link_leads_to_a_page_and_a_group_is_retried(shop, client, backend):
    await shop.fail(1, 2)
    await shop.resize.using(delay=600).push("later")
    pages = await crawl(client)
    # A broker can't look a job up, so a record's link to its job leads back to a record.
    assert {address: page.status for address, page in pages.items() if page.status != 200} == {}
    assert "2 records in 1 group" in pages["/failures"].text
    assert "Failed 2" in pages["/"].text

    shop.broken = False
    assert "Retried 2 jobs." in (await confirm(client, f"/failures/group/retry?{GROUP}")).text
    await drain(shop.app)
    assert sorted(shop.sent) == [1, 2]
    assert "No failures" in (await read(client, "/failures")).text


@pytest.mark.backends(*BROKERS)
async def test_a_broker_says_what_it_does_not_know(shop, client):
    await shop.send_receipt.push(1)
    page = await read(client, "/")
    assert "Ready 1" in page.text and "Completed —" in page.text and "doesn't know" in page.text
    assert page.posts == []
    assert "can't list its jobs" in (await read(client, "/jobs")).text
    assert "Not on this backend" in Page(await client.post("/queues/mail/pause")).text


@pytest.mark.backends(*STATEFUL)
async def test_counts_chart_pause_and_cancel(shop, client):
    shop.broken = False
    await shop.fail(1, 2, 3)
    ref = await shop.resize.push("waits")
    page = await read(client, "/")
    assert "Ready 1 Running 0 Pending 1 Completed 3 Failed 0" in page.text
    assert "3 completed" in page.text

    await client.post("/queues/mail/pause")
    assert "mail Paused" in (await read(client, "/")).text
    await client.post("/queues/mail/resume")
    assert await shop.app.paused() == []

    assert "Cancelled." in (await confirm(client, f"/jobs/{ref.id}/cancel")).text
    assert (await shop.app.get(ref.id)).status == "cancelled"


@pytest.mark.backends(*SQL)
@pytest.mark.parametrize("action", ["retry", "forget"])
async def test_only_the_confirmed_records_are_changed(shop, client, action):
    await shop.fail(1, 2)
    await shop.fail(3, queue="default")
    await shop.resize.push("another group")
    await drain(shop.app)
    confirmation = await read(client, f"/failures/group/{action}?{GROUP}&queue=mail")
    assert f"{action.capitalize()} 2 " in confirmation.text
    await shop.fail(4)

    await client.post(confirmation.posts[0])
    left = [record.args.get("order") for record in await shop.app.failed.list()]
    assert left == [3, None, 4]
    assert (await shop.app.stats()).pending == (2 if action == "retry" else 0)


@on_sqlite
async def test_a_record_that_commits_late_asks_for_a_new_confirmation(shop, client, store_url):
    await shop.fail(1)
    confirmation = await read(client, f"/failures/group/forget?{GROUP}")
    await shop.fail(2)
    await run_sql(store_url, "UPDATE aqueue_failed_jobs SET failed_at = failed_at - 600")
    again = Page(await client.post(confirmation.posts[0]))
    assert again.status == 409 and "Forget 2 records?" in again.text
    assert await shop.app.failed.count() == 2


@on_sqlite
async def test_one_record_is_retried_or_forgotten(shop, client):
    await shop.fail(1, 2, 3)
    first, second, third = await shop.app.failed.list()
    assert "Retried 1 job." in (await confirm(client, f"/failures/{first.id}/retry")).text
    assert "Forgot 1 record." in (await confirm(client, f"/failures/{second.id}/forget")).text
    assert await shop.app.failed.list() == [third]
    assert [job.id for job in await shop.app.ready()] == [first.job_id]
    assert (await client.post(f"/failures/{first.id}/retry")).status_code == 404


@on_sqlite
async def test_kept_records_are_explained_and_a_new_deadline_frees_them(shop, client, store_url):
    await shop.fail(1, 2)
    await run_sql(store_url, "UPDATE aqueue_failed_jobs SET expires_at = 1")
    page = await confirm(client, f"/failures/group/retry?{GROUP}")
    assert "kept 2 records" in page.text and "its deadline has passed" in page.text
    assert "choose one under Deadline" in page.text
    await confirm(client, f"/failures/group/retry?{GROUP}", expires_in="3600", spread="600")
    stats = await shop.app.stats()
    assert (stats.pending, stats.ready) == (2, 1)


@on_sqlite
async def test_search_and_paging(shop, client):
    await shop.fail(*range(60))
    record = (await shop.app.failed.list())[0]
    for typed, path in {
        f" {record.job_id.upper()} ": f"/jobs/{record.job_id}",
        record.id: f"/failures/{record.id}",
        "Send_Receipt": "/jobs?name=send_receipt",
        "Order 59": "/failures?message=Order+59",
    }.items():
        assert (await client.get("/search", params={"q": typed})).url.raw_path.decode() == path
    assert "1 record in 1 group" in (await read(client, "/failures?message=Order+59")).text

    first = await read(client, f"/failures/group?{GROUP}")
    (onward,) = (link for link in first.links if "after=" in link)
    second = await read(client, onward)
    assert (first.html.count("data-row"), second.html.count("data-row")) == (50, 10)
    assert (await read(client, "/jobs?status=failed&limit=200")).html.count("data-row") == 60


@on_sqlite
async def test_large_arguments_make_no_large_page(shop, client):
    await shop.resize.push("x" * 2_000_000)
    await drain(shop.app)
    assert max(len(page.html) for page in (await crawl(client)).values()) < 50_000


@on_sqlite
async def test_named_connections(make_app, new_url):
    shop = add_jobs(make_app(connections={"ledger": new_url("sqlite")}))
    await shop.fail(1)
    await shop.fail(2, 3, connection="ledger")
    async with open_client(shop.app) as client:
        assert "3 records in 1 group, from every" in (await read(client, "/failures")).text
        forget = f"/failures/group/forget?{GROUP}"
        assert "from every connection" in (await read(client, forget)).text
        assert "from ledger" in (await read(client, f"{forget}&connection=ledger")).text
        page = await read(client, "/?connection=ledger")
        assert "Failed 2" in page.text
        await client.post(page.posts[0])
        await confirm(client, f"/failures/group/retry?{GROUP}&connection=ledger")
    ledger = shop.app.connection("ledger")
    assert (await shop.app.paused(), await ledger.paused()) == ([], ["default"])
    assert ((await shop.app.stats()).pending, (await ledger.stats()).pending) == (0, 2)


@on_sqlite
async def test_an_id_finds_its_record_from_any_connection(make_app, new_url):
    shop = add_jobs(make_app(connections={name: new_url("sqlite") for name in ("ledger", "crm")}))
    await shop.fail(1)
    await shop.fail(2, connection="crm")
    async with open_client(shop.app) as client:
        for record in await shop.app.failed.list():
            for typed in (record.id, record.job_id):
                page = await read(client, f"/search?q={typed}&connection=ledger")
                assert page.status == 200 and record.message in page.text
        waiting = await shop.resize.using(connection="ledger").push("waits")
        assert "on another connection" in (await read(client, f"/search?q={waiting.id}")).text


@on_sqlite
async def test_schedules(app, client):
    assert "No schedules" in (await read(client, "/schedules")).text
    app.job(lambda: None, name="invoices", cron="30 2 * * *", timezone="Europe/Paris")
    assert "invoices 30 2 * * * Europe/Paris default" in (await read(client, "/schedules")).text


@on_sqlite
async def test_a_bad_address_gets_its_reason(client):
    for address, reason in {
        "/?connection=nowhere": "no connection named 'nowhere'",
        "/?span=year": "span must be one of",
        "/jobs?status=done": "status must be one of",
        "/jobs?queue=a+b": "a queue's name is",
        "/jobs?limit=-1": "limit must be a whole number",
        "/jobs/123": "no job or record has the id '123'",
        "/failures/123": "no such record",
        "/failures/group?name=x": "its job and its exception",
        f"/failures/group/burn?{GROUP}": "no such page",
        "/static/none.js": "no such page",
    }.items():
        page = await read(client, address)
        assert page.status in (400, 404) and reason in page.text, address
    assert (await client.post(f"/failures/group/forget?{GROUP}")).status_code == 400


async def test_an_unreachable_backend_gives_a_calm_page_and_then_recovers(new_url, proxy):
    url = with_options(proxy.through(new_url("postgres")), timeout=1)
    async with JobQueue(url) as app, open_client(app) as client:
        proxy.refuse()
        for address in ("/", "/jobs", "/failures"):
            page = await read(client, address)
            assert page.status == 503 and "Can't reach the server" in page.text
        proxy.heal()

        async def recovered():
            return (await read(client, "/")).status == 200

        await until(recovered)


def test_the_charts_scale_fits_its_peak():
    for peak in (*range(130), 999, 1000, 1001, 10**6, 10**6 + 1):
        scale = _round_up(peak)
        assert peak <= scale <= max(4, 1.5 * peak) and scale % 2 == 0
