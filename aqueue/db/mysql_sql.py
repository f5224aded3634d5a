"""The shared statements in MySQL's dialect, for any of its drivers.

Values are written into the statement, as the drivers would do it more slowly. All but the plainest
text is written in hexadecimal, which means the same under every SQL mode and character set.
"""

import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from aqueue.db.link import INSERT, PARAMETER
from aqueue.model.errors import BackendError, TransientError, UnavailableError
from aqueue.support.batcher import chunks

# Not unix_timestamp(now(6)), which is wrong in the hour that the session's time zone repeats.
NOW = "(timestampdiff(MICROSECOND, DATE '1970-01-01', utc_timestamp(6)) / 1e6)"
#: Rows and statements are sent together up to this size. A larger one goes alone.
PACKET_BYTES = 1024 * 1024

# A locking statement locks all that it scans, and the planner prefers to scan a small table.
_BY_KEY = r"(aqueue_(?:jobs|gates|slots)) (?=WHERE (?:id|gate|slot) IN )"
_REWRITES = [
    (r"UPDATE (aqueue_\w+)(?=\s+SET)", r"UPDATE \1 FORCE INDEX (PRIMARY)"),
    (rf"DELETE FROM {_BY_KEY}", r"DELETE \1 FROM \1 "),
    (rf"FROM {_BY_KEY}", r"FROM \1 FORCE INDEX (PRIMARY) "),
    (r"FROM aqueue_jobs(?=\s+WHERE state =)", r"\g<0> FORCE INDEX (aqueue_jobs_line)"),
    (r"FROM aqueue_jobs(?=\s+WHERE deadline )", r"\g<0> FORCE INDEX (aqueue_jobs_deadline)"),
    ("FOR SHARE", "LOCK IN SHARE MODE"),
    # Not INSERT IGNORE, which would also let bad values through.
    (
        r"(?s)(INSERT INTO \w+ \((\w+).*)ON CONFLICT DO NOTHING",
        r"\1ON DUPLICATE KEY UPDATE \2 = \2",
    ),
]
_is_plain = re.compile(r"[A-Za-z0-9_ .,/-]*").fullmatch

# Too many connections, a server going down, lost links, lock timeouts, deadlocks, killed
# statements, a cluster's conflicts, and read-only replies.
_TRANSIENT = {1040, 1203, 1226, 1047, 1053, 1158, 1159, 1160, 1161, 2006, 2013, 4031, 1205, 1213}
_TRANSIENT |= {1317, 1927, 1969, 3024, 1020, 1180, 3101, 1412, 1290, 1792, 1836}
_UNAVAILABLE = {2002, 2003, 1021, 1114}  # Can't connect, or the disk is full.
_QUOTES_VALUES = {1064, 1292, 1300, 1366, 1367, 3854}


class Sql(str):
    """An expression that takes a parameter's place as it is."""


def _text(value: str) -> str:
    if _is_plain(value):
        return f"'{value}'"
    return f"_utf8mb4 x'{value.encode(errors='backslashreplace').hex()}'"


def _double(value: float) -> str:
    text = repr(math.copysign(sys.float_info.max, value) if math.isinf(value) else value)
    return text if "e" in text else f"{text}e0"  # Without an exponent it would be a decimal.


def _list(values: Sequence[Any]) -> str:
    if values and type(values[0]) is str and "".join(values).encode(errors="replace").isalnum():
        return "('" + "','".join(values) + "')"  # Ids, which needn't be looked at one by one.
    return f"({','.join(map(literal, values)) or 'NULL'})"


_LITERALS: dict[type, Callable[[Any], str]] = {
    str: _text,
    bytes: lambda value: f"x'{value.hex()}'",
    int: str,
    bool: str,
    float: _double,
    type(None): lambda _: "NULL",
    list: _list,
    tuple: _list,
    Sql: str,
}


def literal(value: Any) -> str:
    write = _LITERALS.get(type(value))
    if write is None:  # A subclass, such as an enum's member.
        kind = next(kind for kind in _LITERALS if isinstance(value, kind))
        return _LITERALS[kind](str.__str__(value) if kind is str else kind(value))
    return write(value)


@lru_cache(maxsize=512)
def _translate(sql: str) -> str:
    for pattern, replacement in _REWRITES:
        sql = re.sub(pattern, replacement, sql)
    return sql


@lru_cache(maxsize=512)
def _template(sql: str) -> tuple[str, tuple[str, ...]]:
    names: dict[str, int] = {}

    def replace(match: re.Match[str]) -> str:
        if match[2] == "now":
            return NOW
        return f"{match[1] or ''}{{{names.setdefault(match[2], len(names))}}}"

    return PARAMETER.sub(replace, sql.replace("{", "{{").replace("}", "}}")), tuple(names)


def render(sql: str, values: Mapping[str, Any]) -> str:
    template, names = _template(_translate(sql))
    return template.format(*[literal(values[name]) for name in names])


def render_many(sql: str, rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """A statement for each row, except that inserted rows share statements."""
    if (insert := INSERT.fullmatch(_translate(sql))) is None:
        return [render(sql, row) for row in rows]
    head, values, tail = insert.groups()
    return list(join_rows(head, [render(values, row) for row in rows], tail))


def join_rows(head: str, rows: list[str], tail: str) -> Iterator[str]:
    small = sum(map(len, rows)) <= PACKET_BYTES
    for chunk in [rows] if rows and small else chunks(rows, len, PACKET_BYTES):
        yield f"{head}{','.join(chunk)}{tail}"


def explain(server: object, error: Exception) -> BackendError:
    """aqueue's error for one of PyMySQL's, without any value that the server quoted."""
    code, text = error.args if len(error.args) == 2 else (0, error)
    if code in _QUOTES_VALUES:
        text = str(text).partition("'")[0].rstrip(": ")
    if not code or code in _TRANSIENT:  # The driver's own errors are about a broken link.
        kind: type[BackendError] = TransientError
    else:
        kind = UnavailableError if code in _UNAVAILABLE else BackendError
    return kind(f"{server}: {text}" + (f" (error {code})" if code else ""))
