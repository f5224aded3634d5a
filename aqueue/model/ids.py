"""Job ids and lease tokens. Making them here lets a push be repeated after a lost reply."""

import itertools
import os
import re
import time

_HEX_ID = re.compile(r"[0-9a-f]{32}")

_counter = itertools.count()
_latest = 0


def _reseed() -> None:
    global _counter
    _counter = itertools.count(int.from_bytes(os.urandom(10)) >> 1)


_reseed()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reseed)


def new_job_id() -> str:
    """48 bits of milliseconds, then a counter with a random start. Sorts in push order."""
    global _latest
    moment = time.time_ns() // 1_000_000 << 80
    if moment > _latest:  # Never goes back, even if the clock does.
        _latest = moment
    return (_latest | next(_counter)).to_bytes(16).hex()


def new_record_id() -> str:
    return os.urandom(16).hex()


def new_token() -> int:
    """53 bits, so that it survives JSON and Lua, whose numbers are doubles."""
    return int.from_bytes(os.urandom(7)) >> 3


def normal_id(typed: str) -> str | None:
    """The stored form of an id as someone typed or pasted it, or None if it can't be one."""
    if not isinstance(typed, str):
        raise TypeError(f"an id is a string, not {type(typed).__name__}")
    text = typed.strip().lower().replace("-", "")
    return text if _HEX_ID.fullmatch(text) else None
