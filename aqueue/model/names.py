"""What a queue, job or connection may be called."""

import re

DEFAULT_QUEUE = "default"

_QUEUE = re.compile(r"[A-Za-z0-9_-]{1,64}")
_CONNECTION = re.compile(r"[a-z][a-z0-9]{0,63}")


def check_queue(name: str) -> str:
    if not isinstance(name, str) or not _QUEUE.fullmatch(name):
        raise ValueError(f"a queue's name is 1 to 64 letters, digits, '-' or '_', not {name!r:.80}")
    return name


def check_connection(name: str) -> str:
    if not isinstance(name, str) or not _CONNECTION.fullmatch(name):
        # A URL given by mistake may hold a password.
        shown = "a URL" if re.search("[:@]", str(name)) else f"{name!r:.80}"
        raise ValueError(
            f"a connection's name is lowercase letters and digits, starting with a letter, "
            f"not {shown}"
        )
    return name


def check_name(name: str, what: str = "job") -> str:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= 200:
        raise ValueError(f"a {what}'s name is 1 to 200 bytes of printable text, not {name!r:.80}")
    return name


def check_count(value: int, name: str, least: int = 1) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
    if not least <= value < 2**31:
        raise ValueError(f"{name} must be from {least} to {2**31 - 1}, not {value}")
    return value
