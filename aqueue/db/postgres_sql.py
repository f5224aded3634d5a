"""The shared statements in PostgreSQL's dialect, for any of its drivers."""

import re
from functools import lru_cache

from aqueue.db.link import PARAMETER

# A subquery, so that it is worked out once and not for each row.
_NOW = "(SELECT date_part('epoch', statement_timestamp()))"


@lru_cache(maxsize=512)
def numbered(sql: str) -> tuple[str, tuple[str, ...]]:
    """The statement with `$1` and so on, and the names of those parameters."""
    names: dict[str, int] = {}

    def replace(match: re.Match[str]) -> str:
        is_list, name = match.groups()
        if name == "now":
            return _NOW
        placeholder = f"${names.setdefault(name, len(names) + 1)}"
        return f"= ANY({placeholder})" if is_list else placeholder

    return PARAMETER.sub(replace, sql), tuple(names)
