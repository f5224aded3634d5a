"""The same worker on any backend. Only the environment changes:

AQUEUE_URL=postgresql://localhost/shop python examples/any_backend.py
AQUEUE_URL=redis:// AQUEUE_FAILED_STORE=sqlite:///failed.db python examples/any_backend.py
"""

import asyncio

from aqueue import GiveUp, JobQueue, Worker

app = JobQueue()


@app.job(queue="mail")
async def welcome(address: str) -> None:
    if "@" not in address:
        raise GiveUp("not an address")
    print(f"welcomed {address}")


async def main() -> None:
    await app.migrate()  # Only SQS needs this: its queues aren't made on first use.
    async with app:
        await app.push_many(map(welcome.prepare, ["ada@example.org", "nobody"]))
        await Worker(app, until_empty=True).run()
        for record in await app.failed.list(name="welcome"):
            print(f"recorded {record.redacted_args['address']}: {record.message}")


if __name__ == "__main__":
    asyncio.run(main())
