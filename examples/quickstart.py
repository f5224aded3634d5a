"""A tour of aqueue on a SQLite file: run jobs, retry one, give up on one, and bring it back."""

import asyncio
import hashlib
import logging
import tempfile
from pathlib import Path

from aqueue import JobQueue, Retry, Sensitive, Worker, current_job

folder = tempfile.TemporaryDirectory()
app = JobQueue(f"sqlite:///{Path(folder.name) / 'jobs.db'}")

mail_server_is_up = False


@app.job
def derive_key(user: str) -> str:
    """A `def` handler runs in a thread, so these run side by side."""
    return hashlib.pbkdf2_hmac("sha256", user.encode(), b"salt", 200_000).hex()[:16]


@app.job(retry=Retry(max_attempts=3, base_delay=0))
async def fetch_rates() -> float:
    if current_job().attempt == 1:
        raise TimeoutError("the rates service is slow")
    return 1.08


@app.job(queue="mail", retry=Retry(max_attempts=2, base_delay=0))
async def send_reset(user_id: int, token: Sensitive[str]) -> str:
    if not mail_server_is_up:
        raise ConnectionError(f"could not send {token}")
    return f"sent to user {user_id}"


async def main() -> None:
    global mail_server_is_up
    async with app:
        users = ["ada", "grace", "edsger", "barbara"]
        keys = await app.push_many(derive_key.prepare(user) for user in users)
        rates = await fetch_rates.push()
        reset = await send_reset.push(42, token="s3cr3t-t0ken")

        await Worker(app, until_empty=True).run()

        for user, key in zip(users, keys, strict=True):
            print(f"key for {user}: {await key.result()}")
        print(f"rate, on the second attempt: {await rates.result()}")

        (record,) = await app.failed.list()
        print(f"gave up on {record.name} after {record.attempts} attempts")
        print(f"  arguments: {record.redacted_args}")
        print(f"  error: {record.exception}: {record.message}")

        mail_server_is_up = True
        await app.failed.retry(record.id)
        await Worker(app, until_empty=True).run()
        print(f"retried: {await reset.result()}; {await app.failed.count()} records left")


if __name__ == "__main__":
    logging.getLogger("aqueue").setLevel(logging.CRITICAL)  # Try INFO to watch each step.
    logging.basicConfig(format="%(levelname)s %(message)s")
    with folder:
        asyncio.run(main())
