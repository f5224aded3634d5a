"""In real Chromium: as the command serves it, and mounted under a prefix in FastAPI."""

import asyncio
import logging
import os
import re
import shutil
import socket
import sys
from contextlib import asynccontextmanager

import pytest
import uvicorn
from fastapi import FastAPI
from playwright.async_api import async_playwright, expect

from aqueue import JobQueue, Worker, dashboard
from tests.dashboard.conftest import add_jobs
from tests.harness import ONCE, ROOT, drain, with_options
from tests.servers import missing

pytestmark = pytest.mark.backends("sqlite")

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=30_000)

#: What the command loads.
served = add_jobs(JobQueue()).app


@pytest.fixture
async def page():
    """Fails the test on a script error, a breach of the policy or a request to another host."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or missing("chromium")
    faults = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        page = await browser.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
        yield page
        await browser.close()
    assert faults == []


@asynccontextmanager
async def command(url, *arguments):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "aqueue", "dashboard", "--app", f"{__name__}:served", *arguments),
        cwd=ROOT,
        env={**os.environ, "AQUEUE_URL": url},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@asynccontextmanager
async def standalone(app, url):
    async with command(url, "--port", "0") as process:
        line = (await process.stdout.readline()).decode()
        yield re.search(r"http://127\.0\.0\.1:\d+/\?token=\S+", line)[0]
        process.terminate()
        assert (await process.stdout.read(), await process.wait()) == (b"", 0)


@asynccontextmanager
async def mounted(app, url=None):
    auth, host = dashboard.TokenAuth(), FastAPI()
    host.mount("/ops/jobs", dashboard.create(app, auth=auth))
    server = uvicorn.Server(uvicorn.Config(host, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/ops/jobs/?token={auth.token}"
        finally:
            server.should_exit = True
            await serving


@pytest.mark.parametrize("serve", [standalone, mounted])
async def test_find_a_failure_retry_its_group_and_pause_a_queue(page, shop, url, serve, caplog):
    caplog.set_level(logging.INFO, "uvicorn.access")
    await shop.resize.push("<img src=x onerror=alert(1)>")
    await shop.fail(1, 2, 3)
    async with serve(shop.app, url) as address:
        await page.goto(address)
        assert "token" not in page.url

        await page.get_by_role("link", name="Failures").click()
        await expect(page.get_by_text("<img src=x onerror=alert(1)>")).to_be_visible()
        await page.get_by_role("searchbox").fill("mail server")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("3 records in 1 group")).to_be_visible()
        await page.get_by_role("link", name="Retry").click()
        await page.get_by_role("button", name="Retry 3 jobs").click()
        await expect(page.get_by_text("Retried 3 jobs.")).to_be_visible()

        await page.get_by_role("link", name="Queues").click()
        mail = page.locator("#queue-mail")
        await expect(mail.locator("[data-label=Pending]")).to_have_text("3")
        shop.broken = False
        async with Worker(shop.app):  # No reload from here on.
            await expect(mail.locator("[data-label=Completed]")).to_have_text("3")
        assert sorted(shop.sent) == [1, 2, 3]

        await page.get_by_role("button", name="Pause mail").click()
        await expect(mail.get_by_text("Paused")).to_be_visible()
        assert await shop.app.paused() == ["mail"]
    assert address.partition("token=")[2] not in caplog.text
    assert serve is standalone or "GET /ops/jobs/ " in caplog.text


async def test_a_refresh_keeps_focus_and_typing_and_the_keys_work(page, shop):
    await shop.fail(1)
    async with mounted(shop.app) as address:
        await page.goto(address)
        await page.keyboard.press("3")
        await page.wait_for_url("**/failures")
        await page.get_by_label("Message has").fill("half a wo")
        await shop.fail(2)
        await expect(page.get_by_text("2 records in 1 group")).to_be_visible()
        await page.keyboard.type("rd")
        await expect(page.get_by_label("Message has")).to_have_value("half a word")

        for key in ("Escape", "j", "Tab"):
            await page.keyboard.press(key)
        await shop.app.push_many(shop.resize.prepare("now the largest group") for _ in range(5))
        await drain(shop.app)
        await expect(page.locator("tbody tr").first).to_contain_text("resize")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("heading", name="Retry 2 jobs?")).to_be_visible()
        await page.wait_for_load_state()
        await page.keyboard.press("Escape")
        await page.wait_for_url("**/failures")


async def test_kept_records_lead_back_to_their_group(page, app):
    await app.push("nobody_knows_it", retry=ONCE)
    await drain(app)
    async with mounted(app) as address:
        await page.goto(address.replace("?", "failures?"))
        await page.get_by_role("link", name="Retry").click()
        await page.get_by_role("button", name="Retry 1 job").click()
        await page.get_by_role("link", name="Back to the group").click()
        await expect(page.get_by_role("link", name="Retry all")).to_be_visible()


async def test_no_page_is_wider_than_a_phone_and_the_theme_is_kept(page, shop):
    ref = await shop.resize.using(queue="q" * 64).push("w" * 3000)
    await drain(shop.app, queues="q" * 64)
    (record,) = await shop.app.failed.list()
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.emulate_media(color_scheme="dark")
    scheme = "getComputedStyle(document.documentElement).colorScheme"
    async with mounted(shop.app) as address:
        await page.goto(address)
        assert await page.evaluate(scheme) == "dark"
        await page.get_by_label("Switch between light and dark").click()
        group = "failures/group?name=resize&exception=ValueError"
        for path in ("", "jobs", f"jobs/{ref.id}", "failures", group, f"failures/{record.id}"):
            await page.goto(address.partition("?")[0] + path)
            assert await page.evaluate("document.documentElement.scrollWidth") == 360, path
            assert await page.evaluate(scheme) == "light"


async def test_an_open_page_says_when_it_is_out_of_date(page, new_url, proxy):
    url = with_options(proxy.through(new_url("postgres")), timeout=1)
    async with JobQueue(url) as app, mounted(app) as address:
        await page.goto(address)
        await expect(page.locator("#queue-default")).to_be_visible()
        proxy.refuse()
        await expect(page.get_by_text("Not up to date")).to_be_visible()
        await expect(page.locator("#queue-default")).to_be_visible()
        proxy.heal()
        await expect(page.get_by_text("Not up to date")).to_be_hidden()


async def test_the_command_fails_in_one_line(url):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for given, reason in ((url, "can't listen on 127.0.0.1"), ("", "no queue URL is set")):
            async with command(given, "--port", port) as process:
                (line,) = (await process.stdout.read()).decode().splitlines()
                assert reason in line and await process.wait() == 1
