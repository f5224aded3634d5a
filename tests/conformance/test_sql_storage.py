"""What the SQL backends rely on, and no call shows until a crash or a large table."""

import pytest

from aqueue import BackendError
from aqueue.backends.sql import postgres
from aqueue.db import create_link
from aqueue.support.urls import parse_url
from tests.harness import run_sql


@pytest.mark.backends("sqlite")
async def test_sqlite_syncs_each_commit(url):
    link, full = create_link(parse_url(url)), 2
    try:
        for write in (link.transact, link.write_once):
            assert await write(lambda session: session.fetch("PRAGMA synchronous")) == [(full,)]
    finally:
        await link.close()


@pytest.mark.backends("sqlite")
async def test_a_chunk_with_several_plans_is_stored_whole_or_not_at_all(app, url):
    job = app.job(lambda: None, name="job")
    await app.stats()
    await run_sql(
        url,
        "CREATE TRIGGER refuse BEFORE INSERT ON aqueue_jobs WHEN new.queue = 'mail' "
        "BEGIN SELECT RAISE(ABORT, 'refused'); END",
    )
    with pytest.raises(BackendError, match="refused"):
        await app.push_many([job.prepare(), job.using(queue="mail").prepare()])
    assert (await app.stats()).pending == 0


@pytest.mark.backends("postgres")
async def test_promoting_reads_no_whole_table_under_a_poolers_default_settings(app, url):
    job = app.job(lambda: None, name="job").using(delay=600)
    await app.push_many(job.prepare() for _ in range(3000))

    async def explain(session):
        await session.execute("ANALYZE aqueue_jobs; RESET ALL")
        return await session.fetch(f"EXPLAIN {postgres._PROMOTE}")

    link = create_link(parse_url(url))
    try:
        plan = "\n".join(row[0] for row in await link.run(explain))
    finally:
        await link.close()
    assert "aqueue_jobs_pkey" in plan and "Seq Scan" not in plan
