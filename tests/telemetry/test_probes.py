import asyncio
import re
import socket
from contextlib import suppress

import httpx
import pytest
from prometheus_client import CollectorRegistry

from aqueue import Worker
from aqueue.telemetry import enable_metrics
from aqueue.worker.probes import MAX_CLIENTS, Probes
from tests.harness import Fleet, until, with_options
from tests.telemetry.test_metrics import Scrape

on_sqlite = pytest.mark.backends("sqlite")


async def get(port, path):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as client:
        return await client.get(f"http://127.0.0.1:{port}{path}")


async def start(fleet, **environment):
    process = fleet.start("--http-port", 0, **environment)
    found = await until(lambda: re.search(r"host=127\.0\.0\.1 port=(\d+)", fleet.log(process)))
    return process, int(found[1])


async def until_ready_is(port, status):
    async def reached():
        assert (await get(port, "/live")).status_code == 200
        return (await get(port, "/ready")).status_code == status

    await until(reached)


@pytest.fixture
async def probes(app):
    enable_metrics(app, CollectorRegistry())
    async with Worker(app) as worker, Probes(worker, 0) as probes:
        yield probes


@pytest.mark.parametrize("kind", ["postgres", "redis"])
async def test_live_stays_up_and_ready_goes_down_through_an_outage(
    kind, own_server, new_url, tmp_path
):
    server = own_server(kind)
    fleet = Fleet(tmp_path, with_options(server.url, timeout=1), new_url("sqlite"))
    try:
        process, port = await start(fleet)
        await until_ready_is(port, 200)
        await asyncio.to_thread(server.kill)
        await until_ready_is(port, 503)
        scraped = Scrape((await get(port, "/metrics")).raise_for_status().text)
        assert scraped.values("aqueue_jobs_total", "name")
        assert scraped.values("aqueue_queue_pending_jobs", "queue") == {}
        await asyncio.to_thread(server.start)
        await until_ready_is(port, 200)

        async def depth():
            return "aqueue_queue_pending_jobs{" in (await get(port, "/metrics")).text

        await until(depth)
        process.terminate()
        assert await fleet.exit_code(process) == 0
    finally:
        fleet.close()


@on_sqlite
async def test_probes_need_no_extra(fleet, tmp_path):
    absent = ("prometheus_client", "starlette", "uvicorn", "jinja2", "h11", "opentelemetry")
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    _, port = await start(fleet, PYTHONPATH=str(tmp_path))
    await until_ready_is(port, 200)
    answer = await get(port, "/metrics")
    assert answer.status_code == 404 and "prometheus extra" in answer.text


@on_sqlite
async def test_a_taken_port_stops_the_command_before_it_claims(fleet):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = fleet.start("--http-port", taken.getsockname()[1])
        assert await fleet.exit_code(process) == 1
    (line,) = fleet.log(process).splitlines()
    assert "probes can't be served on 127.0.0.1" in line


@on_sqlite
async def test_garbage_is_refused(probes, caplog):
    for sent, status in {
        b"GET /live/?x=1 HTTP/1.0\n\n": b"200",
        b"HEAD /ready HTTP/1.1\r\nHost: x\r\n\r\n": b"200",
        b"GET /other HTTP/1.1\r\n\r\n": b"404",
        b"POST /live HTTP/1.1\r\n\r\n": b"405",
        b"\x16\x03\x01\xff\x00\n": b"400",
        b"GET /" + b"x" * 20_000: b"400",
        b"GET /live HTTP/1.1\r\n" + b"a: b\r\n" * 1000: b"400",
    }.items():
        reader, writer = await asyncio.open_connection("127.0.0.1", probes.port)
        writer.write(sent)
        answer = await reader.read()
        writer.close()
        assert answer.split()[1] == status
        assert answer.endswith(b"\r\n\r\n") == sent.startswith(b"HEAD")
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@on_sqlite
async def test_idle_clients_lock_nobody_out(app, probes, monkeypatch):
    monkeypatch.setattr("aqueue.worker.probes.CLIENT_SECONDS", 600)
    job = app.job(lambda: 42, name="answer")
    idle = [await asyncio.open_connection("127.0.0.1", probes.port) for _ in range(MAX_CLIENTS + 9)]
    try:
        assert (await get(probes.port, "/ready")).status_code == 200
        assert await (await job.push()).result(30) == 42
        await until(lambda: sum(reader.at_eof() for reader, _ in idle) == 10, 20)
    finally:
        for _, writer in idle:
            writer.close()


@on_sqlite
async def test_a_slow_client_is_dropped(probes, monkeypatch):
    monkeypatch.setattr("aqueue.worker.probes.CLIENT_SECONDS", 0.05)
    reader, writer = await asyncio.open_connection("127.0.0.1", probes.port)
    writer.write(b"GET /live HT")
    with suppress(ConnectionResetError):
        assert await asyncio.wait_for(reader.read(), 30) == b""
    writer.close()
