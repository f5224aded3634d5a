"""Versioned tables. Each part has its own version, so a failed store needs no job tables.

Step N of a part is the file `migrations/<dialect>/<part>_<N>.sql`.
"""

from collections.abc import Iterable
from typing import Literal

from aqueue.db.link import Link, Session
from aqueue.model.errors import BackendError, SchemaError, UnavailableError

Part = Literal["jobs", "failed_jobs", "marks"]
VERSIONS: dict[Part, int] = {"jobs": 1, "failed_jobs": 1, "marks": 1}

_VERSION_TABLE = """\
CREATE TABLE IF NOT EXISTS aqueue_schema (
    part varchar(32) NOT NULL PRIMARY KEY,
    version integer NOT NULL
)"""


def statements(dialect: str, part: Part, stored: int = 0) -> list[str]:
    """What brings `part` from the `stored` version (0: absent) up to this code's."""
    from importlib import resources  # Slow to import, and rarely needed.

    steps = []
    for version in range(stored + 1, VERSIONS[part] + 1):
        file = resources.files(__package__) / "migrations" / dialect / f"{part}_{version}.sql"
        steps += [step.strip() for step in file.read_text("utf-8").split(";\n") if step.strip()]
        steps.append(
            f"INSERT INTO aqueue_schema (part, version) VALUES ('{part}', 1)"
            if version == 1
            else f"UPDATE aqueue_schema SET version = {version} WHERE part = '{part}'"
        )
    return steps


def script(dialect: str, parts: Iterable[Part] = VERSIONS) -> str:
    """The SQL that makes the tables in an empty database."""
    steps = [_VERSION_TABLE, *(step for part in parts for step in statements(dialect, part))]
    return ";\n\n".join(steps) + ";\n"


async def ensure(link: Link, part: Part, *, create: bool) -> None:
    """Return once the tables fit this code, making them if they are absent and that is allowed."""
    stored = await link.run(lambda session: _stored_version(link, session, part))
    if stored == VERSIONS[part]:
        return
    # A server's tables may be in use by older workers, so a person chooses when they change.
    if not create or (stored and link.dialect != "sqlite"):
        found = f"are at version {stored}, not {VERSIONS[part]}" if stored else "don't exist"
        raise SchemaError(f"{link.url}: the tables for {part} {found}; run `aqueue migrate`")
    try:
        await migrate(link, part)
    except UnavailableError:
        raise
    except BackendError as error:
        raise SchemaError(
            f"{error}; run `aqueue migrate` as a user who may create the tables for {part}"
        ) from None


async def migrate(link: Link, part: Part) -> str:
    """Create or upgrade the tables, and say which it was."""

    async def upgrade(session: Session) -> int:
        stored = await _stored_version(link, session, part)
        if steps := statements(link.dialect, part, stored):
            for step in (_VERSION_TABLE, *steps):
                await session.execute(step)
        return stored

    stored = await link.change_schema(upgrade)
    done = "up to date" if stored == VERSIONS[part] else "upgraded" if stored else "created"
    return f"{link.url}: tables for {part} {done} (version {VERSIONS[part]})"


async def _stored_version(link: Link, session: Session, part: Part) -> int:
    if not await session.fetch(link.find_table, name="aqueue_schema"):
        return 0
    rows = await session.fetch("SELECT version FROM aqueue_schema WHERE part = :part", part=part)
    stored = int(rows[0][0]) if rows else 0
    if stored > VERSIONS[part]:
        raise SchemaError(
            f"{link.url}: the tables for {part} are at version {stored}, newer than the "
            f"{VERSIONS[part]} that this aqueue knows; upgrade aqueue"
        )
    return stored
