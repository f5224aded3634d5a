"""What the server says of itself."""

from aqueue.backends.redis.link import Link
from aqueue.backends.redis.stored import FORMAT
from aqueue.model.errors import ConfigurationError, SchemaError


async def read_info(link: Link) -> dict[str, str]:
    """INFO, since hosted servers often forbid CONFIG."""
    text = (await link.call(("INFO",))).decode(errors="replace")
    return dict(line.split(":", 1) for line in text.splitlines() if ":" in line)


async def check_server(link: Link, info: dict[str, str]) -> None:
    url = link.settings.url
    version = info.get("redis_version", "0")
    if int(version.partition(".")[0]) < 7:
        raise ConfigurationError(f"{url} is Redis {version}; aqueue needs Redis 7 or newer")
    mode = info.get("redis_mode") or info.get("server_mode")
    if mode in ("cluster", "sentinel") and mode != url.variant:
        raise ConfigurationError(f"{url} runs in {mode} mode; use {url.scheme}+{mode}://")
    if denied := await link.run("denied_commands"):
        raise ConfigurationError(
            f"{url}: the user may not run {b', '.join(denied).decode()} on {link.prefix}*"
        )


async def adopt_format(link: Link) -> bool:
    """Refuse keys of another format. True if there were none, and this one is now noted."""
    stored = await link.run("adopt_format", FORMAT)
    if stored and stored != b"%d" % FORMAT:
        raise SchemaError(
            f"{link.settings.url} holds jobs in format {stored.decode(errors='replace')!r:.20} "
            f"under {link.prefix}, newer than this aqueue's {FORMAT}; upgrade aqueue"
        )
    return not stored


def risks(info: dict[str, str]) -> list[str]:
    found = []
    policy = info.get("maxmemory_policy", "")
    if policy.startswith("allkeys"):  # No key here has a TTL, so volatile-* evicts none.
        found.append(
            f"Redis has maxmemory-policy {policy}, so it drops jobs when it is full; "
            "set it to noeviction"
        )
    if info.get("aof_enabled") == "0":
        found.append(
            "Redis has no append-only file, so without that persistence a crash loses every job "
            "since its last snapshot, if it takes any; set appendonly yes"
        )
    return found
