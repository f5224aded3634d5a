"""The app that the commands are pointed at. Each test has a copy of it, as `shop/jobs.py`."""

import asyncio
import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from aqueue import JobQueue, Retry, Sensitive

app = JobQueue(
    lease=float(os.environ.get("TEST_LEASE", "60")),
    create_tables="TEST_NO_TABLES" not in os.environ,
)
ONCE = Retry(max_attempts=1)


@dataclass
class Card:
    holder: str
    number: Sensitive[str]


@app.job
async def fine(number: int = 0) -> None:
    pass


@app.job(retry=ONCE)
async def broken(text: str = "it broke") -> None:
    raise ValueError(text)


@app.job(queue="mail", retry=ONCE)
async def send(to: str) -> None:
    raise ConnectionError(f"no route to {to}")


@app.job
async def charge(cards: list[Card], token: Sensitive[str]) -> None:
    try:
        raise KeyError(cards)
    except KeyError as error:
        raise RuntimeError(f"{token!r} can't charge {cards[0].number}") from error


@app.job
async def flaky() -> None:
    raise ValueError("again")


@app.job
async def chat(text: str) -> None:
    logging.getLogger("shop").info("heard %s", text)
    logging.getLogger("driver").debug("sent a password")


@app.job
async def crash() -> None:
    os._exit(9)


@app.job
async def linger(how: str) -> None:
    Path("started").touch()
    while how == "until told" and not Path("finish").exists():
        await asyncio.sleep(0.01)
    if how == "to_thread":
        await asyncio.to_thread(time.sleep, 600)
    if how == "own executor":
        await asyncio.wrap_future(ThreadPoolExecutor().submit(time.sleep, 600))
    while how == "swallowing":
        try:  # noqa: SIM105
            await asyncio.sleep(600)
        except BaseException:
            pass


@app.job
def linger_in_thread(how: str) -> None:
    Path("started").touch()
    time.sleep(600)


@app.job
async def name_loop() -> None:
    print("loop is", type(asyncio.get_running_loop()).__module__)
