"""Make any text safe to store, and safe to show."""

import re

from aqueue.model.sensitive import NO_SECRETS, Secrets, mask, text_of

MAX_CLASS_NAME = 200
MAX_MESSAGE = 2048

_MAX_MEMBERS = 20
# C0, DEL and C1; line separators; marks that reorder text; surrogates.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def describe(error: BaseException, secrets: Secrets = NO_SECRETS) -> tuple[str, str]:
    """An exception's class name and message, as every backend can store them."""
    message = text_of(error)
    if isinstance(error, BaseExceptionGroup):
        message = f"{message}: {text_of(error, _name_members)}"
    # Mask first: a secret that was cut in two would no longer be found.
    message = storable(mask(message, secrets), MAX_MESSAGE)
    return storable(type(error).__name__, MAX_CLASS_NAME), message


def _name_members(group: object) -> str:
    named: list[str] = []
    waiting = [group]
    while waiting and len(named) < _MAX_MEMBERS:
        member = waiting.pop()
        if isinstance(member, BaseExceptionGroup):
            waiting += reversed(member.exceptions)
        else:
            name, message = type(member).__name__, text_of(member)
            named.append(f"{name}: {message}" if message else name)
    return "; ".join([*named, "..."] if waiting else named)


def storable(text: str, limit: int) -> str:
    """Escape NUL and lone surrogates, and cut at a character to `limit` bytes of UTF-8."""
    if len(text) <= limit and text.isascii() and "\0" not in text:
        return text
    encoded = text[:limit].replace("\0", r"\x00").encode(errors="backslashreplace")
    return encoded[:limit].decode(errors="ignore")


def printable(text: str) -> str:
    """Turn whatever could forge a log line or steer a terminal into visible escapes."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
