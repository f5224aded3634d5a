"""Redis servers that are full, locked down, clustered or failing over."""

import asyncio
import re
import subprocess
import traceback
from pathlib import Path

import pytest

from aqueue.model.errors import BackendError, ConfigurationError, TransientError, UnavailableError
from aqueue.model.gates import GateChange
from aqueue.model.ids import new_job_id, new_token
from aqueue.model.job import Job, Plan
from aqueue.support.calls import persist
from tests.backends.test_redis import PLAN, claim, connect, hold, ids, push, settle, stats
from tests.servers import free_port, missing, wait_until

__all__ = ["connect"]


async def be_woken(store):
    woken = asyncio.Event()
    watching = asyncio.create_task(store.watch(["default"], 1, woken.set))
    await asyncio.wait_for(woken.wait(), 20)
    woken.clear()
    await store.set_paused("default", True)
    await store.set_paused("default", False)
    await asyncio.wait_for(woken.wait(), 20)
    watching.cancel()
    await asyncio.wait([watching])


async def use_every_operation(store, jobs):
    """All that a worker and an operator do, but push and watch. `jobs` are at least three."""
    first, second = await claim(store, 2)
    assert await store.renew([first], 120) == []
    await store.save_progress([(first, b"half")])
    await hold(store, "g", [second])
    assert await store.gates_to_review(due_only=True, after="", limit=5) == ["g"]
    assert await store.revise_gates(["g"], lambda *_: [GateChange("g", {}, b"", None, free=1)]) == 1
    assert await settle(store, [first], "pending", error="again") == []
    assert await store.cancel(jobs[2].id)
    assert await store.marks.swap("tick", None, b"1")
    assert (await store.marks.read())[1] == {"tick": b"1"}
    assert await store.take_abandoned(5, 60, new_token(), []) == []
    assert await store.take_overdue(5, 60, new_token()) == []
    assert (await store.get([first.id]))[0].progress == b"half"
    assert (await store.throughput(await store.now() - 60, 120, 1))[0]["cancelled"] == 1
    completed = []
    while claimed := await claim(store):
        assert await settle(store, claimed, result=b"1") == []
        completed += ids(claimed)
    assert sorted(completed) == ids(jobs[:2] + jobs[3:])


async def test_settings_that_lose_jobs_are_reported_without_config(connect, own_server):
    server = own_server("redis")
    server.execute("ACL", "SETUSER", "app", "on", ">pw", "~*", "&*", "+@all", "-config")
    store = await connect(server.url.replace("//", "//app:pw@"))
    assert await store.prepare(["default"]) == []
    server.execute("CONFIG", "SET", "maxmemory-policy", "volatile-lru")
    assert await store.prepare(["default"]) == []
    server.execute("CONFIG", "SET", "maxmemory-policy", "allkeys-lru", "appendonly", "no")
    eviction, persistence = await store.prepare(["default"])
    assert "allkeys-lru" in eviction
    assert "appendonly yes" in persistence


async def test_a_full_server_refuses_pushes_whole_and_still_drains(connect, own_server):
    server = own_server("redis")
    jobs = await push(await connect(server.url), 300)
    server.execute("CONFIG", "SET", "maxmemory", 1)  # So it stays full, whatever is deleted.
    server.execute("SCRIPT", "FLUSH")
    store = await connect(server.url, history_bytes=10**7)

    refused = [Job(new_job_id(), b"{}", Plan("send", "new", unique_slot="a" * 32))]
    before = sorted(server.execute("KEYS", "*"))
    with pytest.raises(BackendError, match="is full") as caught:
        await store.push(refused, repeated=False)
    assert not isinstance(caught.value, UnavailableError)
    assert sorted(server.execute("KEYS", "*")) == before
    assert await store.get(ids(refused)) == []
    with pytest.raises((TransientError, TimeoutError)):  # Redis 8 refuses; that must not be fatal.
        await asyncio.wait_for(store.watch(["default"], 1, lambda: None), 0.1)
    await use_every_operation(store, jobs)


async def test_default_history_leaves_a_small_server_room_for_pushes(connect, own_server):
    store = await connect(own_server("redis", maxmemory="8mb").url)
    for _ in range(40):  # Twice its memory in all.
        await push(store, 100, args=b"x" * 4000)
        await settle(store, await claim(store))
    assert 100 < (await stats(store)).completed < 1000


async def test_scripts_are_loaded_again_after_a_flush_or_restart(connect, own_server):
    server = own_server("redis")
    store = await connect(server.url)
    jobs = await push(store)
    server.execute("SCRIPT", "FLUSH")
    jobs += await push(store)
    await asyncio.to_thread(server.restart)
    assert ids(await claim(store)) == ids(jobs)


@pytest.mark.parametrize("login", ["", ":hunter2@", "nobody:hunter2@"])
async def test_a_wrong_password_is_a_setting_and_is_not_shown(connect, own_server, login):
    server = own_server("redis", requirepass="p@ss/word")
    with pytest.raises(ConfigurationError, match="user name or password") as caught:
        await connect(server.url.replace("//", f"//{login}"))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None
    await push(await connect(server.url.replace("//", "//:p%40ss%2Fword@")))


async def test_a_server_that_is_away_or_lacks_the_database(connect, own_server):
    with pytest.raises(UnavailableError, match="can't be reached"):
        await connect(f"redis://127.0.0.1:{free_port()}")
    with pytest.raises(ConfigurationError, match="out of range"):
        await connect(own_server("redis").url, db=99)


async def test_a_server_older_than_7_is_refused(connect, new_url, monkeypatch):
    from aqueue.backends.redis import server

    async def read_info(link):
        return {"redis_version": "6.2.6"}

    monkeypatch.setattr(server, "read_info", read_info)
    with pytest.raises(ConfigurationError, match=r"6\.2\.6; aqueue needs Redis 7"):
        await connect(new_url("redis"))


def documented_acl():
    page = (Path(__file__).parents[2] / "docs/redis.md").read_text()
    return re.search(r"```text\n(ACL SETUSER.*?)```", page, re.DOTALL)[1].split()


async def test_the_documented_privileges_are_enough(connect, own_server):
    server = own_server("redis")
    server.execute(*documented_acl())
    url = server.url.replace("//", "//aqueue:password@")
    store = await connect(url, db=3)
    assert await store.prepare(["default"]) == []
    jobs = await push(store, 3)
    assert await store.push(jobs, repeated=True) == {}
    assert await store.requeue(jobs) == {}
    await be_woken(store)
    await use_every_operation(store, jobs)
    assert await store.prune(await store.now(), "completed", 10) == 2
    assert await store.clear("default", 10) == 0
    assert not server.execute("ACL", "LOG")

    server.execute("ACL", "SETUSER", "aqueue", "-zadd")
    with pytest.raises(ConfigurationError, match="may not run ZADD"):
        await connect(url)


async def test_tls_checks_the_server_and_shows_a_client_certificate(connect, own_server, tmp_path):
    cert, secret, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    make = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext"
    try:
        subprocess.run(
            [*make.split(), "subjectAltName=IP:127.0.0.1", "-keyout", secret, "-out", cert],
            check=True,
            capture_output=True,
        )
    except FileNotFoundError:
        missing("openssl")
    own_server(
        "redis", tls_port=port, tls_cert_file=cert, tls_key_file=secret, tls_ca_cert_file=cert
    )
    url = f"rediss://127.0.0.1:{port}?ssl_certfile={cert}&ssl_keyfile={secret}"
    misnamed = url.replace("127.0.0.1", "localhost")

    jobs = await push(await connect(url, ssl_ca_certs=cert))
    assert ids(await claim(await connect(url, ssl_cert_reqs="none"))) == ids(jobs)
    await connect(misnamed, ssl_ca_certs=cert, ssl_check_hostname="False")
    with pytest.raises(ConfigurationError, match="not trusted"):
        await connect(url)
    with pytest.raises(ConfigurationError, match="not trusted"):
        await connect(misnamed, ssl_ca_certs=cert)
    with pytest.raises(ConfigurationError, match="file can't be used"):
        await connect(url, ssl_ca_certs=tmp_path / "absent.pem")


async def test_a_cluster_serves_a_prefix_on_any_node(connect, servers):
    cluster = servers["redis-cluster"]
    for prefix in "abc":  # Their slots are on three different nodes.
        store = await connect(cluster.url, prefix=prefix)
        await be_woken(store)
        await use_every_operation(store, await push(store, 3))
    assert all(node.execute("KEYS", "{[abc]}:meta") for node in cluster.nodes)
    with pytest.raises(ConfigurationError, match=r"use redis\+cluster://"):
        await connect(cluster.nodes[0].url)


async def test_a_slot_that_moves_takes_no_half_of_a_push(connect, own_server):
    cluster = own_server("redis-cluster")
    store = await connect(cluster.url, prefix="b")
    jobs = await push(store, 3)
    old, new, _ = cluster.nodes
    slot = old.execute("CLUSTER", "KEYSLOT", "b")
    old_id, new_id = (node.execute("CLUSTER", "MYID") for node in (old, new))
    new.execute("CLUSTER", "SETSLOT", slot, "IMPORTING", old_id)
    old.execute("CLUSTER", "SETSLOT", slot, "MIGRATING", new_id)

    def move(*keys):
        old.execute("MIGRATE", "127.0.0.1", new.port, "", 0, 5000, "KEYS", *keys)

    move("{b}:ready:default")
    late = [Job(new_job_id(), b"{}", PLAN)]
    with pytest.raises(TransientError):
        await store.push(late, repeated=False)
    move(*old.execute("CLUSTER", "GETKEYSINSLOT", slot, 100))
    for node in (new, old):
        node.execute("CLUSTER", "SETSLOT", slot, "NODE", new_id)
    await persist(lambda repeated: store.push(late, repeated=repeated), 20, "the cluster")
    assert ids(await claim(store)) == ids(jobs + late)


async def test_a_replaced_primary_is_left_before_it_knows(connect, own_server):
    group = own_server("redis-sentinel")
    old, new = group.primary, group.replica
    store = await connect(f"redis+sentinel://127.0.0.1:{free_port()},{group.url.split('//')[1]}/2")
    await push(store)
    old.execute("ACL", "SETUSER", "default", "-replicaof", "-slaveof")  # It never learns.
    await asyncio.to_thread(wait_until, group._begin_failover, "a failover to begin")
    await asyncio.to_thread(wait_until, lambda: group.primary is new, "the promotion")

    promoted = await connect(new.url, db=2)
    async with asyncio.timeout(30):
        while not await promoted.get(ids(await push(store))):
            await asyncio.sleep(0.05)
    assert old.info("replication")["role"] == "master"
    with pytest.raises(ConfigurationError, match="no such service"):
        await connect(f"{group.url}-other")
