"""The shared statements in PostgreSQL's dialect, for any of its drivers."""

import re
from collections.abc import Callable

from aqueue.db.link import PARAMETER

_NOW = "date_part('epoch', statement_timestamp())"


def translate(sql: str, placeholder: Callable[[str], str]) -> str:
    def replace(match: re.Match[str]) -> str:
        is_list, name = match.groups()
        if name == "now":
            return _NOW
        return f"= ANY({placeholder(name)})" if is_list else placeholder(name)

    return PARAMETER.sub(replace, sql)
