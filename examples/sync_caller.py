"""Pushing from code that isn't async, such as a Django view, a Flask route or a script."""

import asyncio
import sqlite3
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from aqueue import JobQueue, Worker

folder = tempfile.TemporaryDirectory()
database = Path(folder.name) / "shop.db"
app = JobQueue(f"sqlite:///{database}")


@app.job
async def welcome(name: str) -> None:
    print(f"Welcome, {name}")


def sign_up(name: str) -> None:
    """The user and the job are committed together, or neither is."""
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("CREATE TABLE IF NOT EXISTS users (name text PRIMARY KEY)")
        welcome.using(tx=connection).push_sync(name)
        connection.execute("INSERT INTO users VALUES (?)", [name])


if __name__ == "__main__":
    welcome.push_sync("Ada")

    with ThreadPoolExecutor() as threads:  # Pushes that overlap share a commit.
        list(threads.map(welcome.push_sync, ["Brian", "Chen"]))

    sign_up("Dara")
    with suppress(sqlite3.IntegrityError):
        sign_up("Dara")  # The name is taken, so this job is rolled back.

    asyncio.run(Worker(app, until_empty=True).run())  # Usually a process of its own.
    folder.cleanup()
