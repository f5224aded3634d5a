"""A web service with an embedded worker. A report's row and its job commit together.

    pip install fastapi uvicorn "sqlalchemy[asyncio]" aiosqlite
    uvicorn examples.fastapi_service:api
    curl -X POST 'localhost:8000/reports?title=Sales&pages=50'
    curl localhost:8000/reports/1

DATABASE_URL may also be postgresql+asyncpg://... or mysql+aiomysql://...
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, HTTPException
from sqlalchemy import String
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from aqueue import JobQueue, Worker, current_job

DATABASE_URL = os.environ.get("DATABASE_URL", "sqlite+aiosqlite:///service.db")

engine = create_async_engine(DATABASE_URL)
sessions = async_sessionmaker(engine, expire_on_commit=False)
app = JobQueue(DATABASE_URL)


class Base(DeclarativeBase):
    pass


class Report(Base):
    __tablename__ = "reports"

    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str] = mapped_column(String(200))
    pages: Mapped[int]
    job_id: Mapped[str | None] = mapped_column(String(32))


@app.job
async def render(report_id: int) -> str:
    async with sessions() as session:
        report = await session.get_one(Report, report_id)  # It was committed with this job.
    for page in range(1, report.pages + 1):
        await asyncio.sleep(0.1)
        current_job().progress(page, report.pages)
    return f"{report.title}: {report.pages} pages"


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    async with app, Worker(app):
        yield
    await engine.dispose()


api = FastAPI(lifespan=lifespan)


@api.post("/reports", status_code=202)
async def order_report(title: str, pages: int) -> dict[str, int]:
    async with sessions.begin() as session:
        report = Report(title=title, pages=pages)
        session.add(report)
        await session.flush()  # Gives the report its id.
        report.job_id = (await render.using(tx=session).push(report.id)).id
        if pages > 100:  # A late refusal takes the job back along with the row.
            raise HTTPException(422, "a report has at most 100 pages")
    return {"id": report.id}


@api.get("/reports/{report_id}")
async def show_report(report_id: int) -> dict[str, Any]:
    async with sessions() as session:
        report = await session.get(Report, report_id)
    job = await app.get(report.job_id) if report and report.job_id else None
    if job is None:
        raise HTTPException(404, "no such report")
    result = await render.ref(job.id).result() if job.status == "completed" else None
    return {"status": job.status, "progress": job.progress, "result": result}
