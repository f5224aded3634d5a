"""Mark values as sensitive, and mask them where an exception's text repeats them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date, time
from enum import Enum
from typing import Annotated, TypeAlias, TypeVar
from urllib.parse import quote, quote_plus
from uuid import UUID

import msgspec

REDACTED = "[redacted]"
MARK = "aqueue.sensitive"

_T = TypeVar("_T")
Sensitive: TypeAlias = Annotated[_T, msgspec.Meta(extra={MARK: True})]
"""`Sensitive[str]` is a plain `str` that aqueue never shows."""

# A long value is looked for piece by piece. That bounds the work at each position of a text,
# and finds most of a value that was quoted only in part.
_PIECE = 12
# A value this short counts only on its own: the token "t" is not repeated by "timeout".
_SHORT = 3
# Up to here, one search per piece beats one look-up per position.
_FEW_PIECES = 256

_NEEDS_NO_ESCAPE = re.compile(r"[A-Za-z0-9_.~-]*")
_NEEDS_NO_BACKSLASH = re.compile(r"[ !#-&(-\[\]-~]*")  # Printable ASCII but quotes and backslash.
# pydantic keeps both ends of a long input, which may cut a value anywhere.
_CUT_INPUT = re.compile(r"(?<=input_value=).{1,30}\.\.\..{1,30}(?=, input_type=)")


class Secrets:
    """The forms in which a text might repeat some values. Immutable, and falsy when empty."""

    __slots__ = ("_pieces",)

    def __init__(self, values: Iterable[object] = ()) -> None:
        self._pieces = frozenset(
            piece for value in values for form in _forms(value) for piece in _split(form)
        )

    def __bool__(self) -> bool:
        return bool(self._pieces)

    def __repr__(self) -> str:
        return f"Secrets({REDACTED if self else ''})"

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each piece of a value in `text`, overlapping ones too."""
        pieces = self._pieces
        if len(pieces) <= _FEW_PIECES:
            for piece in pieces:
                start = -1
                while (start := text.find(piece, start + 1)) >= 0:
                    yield start, start + len(piece)
            return
        for size in set(map(len, pieces)):
            for start in range(len(text) - size + 1):
                if text[start : start + size] in pieces:
                    yield start, start + size


def _forms(value: object) -> set[str]:
    """How one value looks when it is formatted, escaped or quoted."""
    if value is None:
        return set()
    if isinstance(value, Enum):
        return {value.name, *_forms(value.value)}
    if isinstance(value, str):
        return _escapes(value) | {value.strip()}
    if isinstance(value, bytes):
        return {repr(value)[2:-1], value.hex(), quote(value), value.decode(errors="replace")}
    if isinstance(value, UUID):
        return {str(value), value.hex}
    if isinstance(value, date | time):
        return _escapes(value.isoformat()) | {str(value), repr(value)}
    if isinstance(value, int | float) and not isinstance(value, bool):
        return {str(value), f"{value:,}"}
    return _escapes(str(value))


def _escapes(text: str) -> set[str]:
    if _NEEDS_NO_ESCAPE.fullmatch(text):
        return {text}
    raw = text.encode(errors="backslashreplace")
    quoted = {text, quote(raw), quote(raw, safe=""), quote_plus(raw)}
    if _NEEDS_NO_BACKSLASH.fullmatch(text):
        return quoted
    forms = {text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}
    # A message is often escaped again: KeyError shows the repr of a text that holds a repr.
    for _ in range(2):
        shown = {show(form)[1:-1] for form in forms for show in (repr, ascii)}
        # Whether repr escapes a quote depends on the text around the value.
        forms |= shown | {repr(form + '"')[1:-2] for form in forms}
    return forms | quoted | {repr(raw)[2:-1], repr(raw + b'"')[2:-2]}


def _split(form: str) -> list[str]:
    if len(form) <= _PIECE:
        return [form] if form else []
    starts = range(0, len(form) - _PIECE, _PIECE)
    return [*(form[start : start + _PIECE] for start in starts), form[-_PIECE:]]


NO_SECRETS = Secrets()


def attach(error: BaseException, secrets: Secrets) -> None:
    """For an error that leaves the job whose values it may repeat, and is shown elsewhere."""
    if secrets:
        vars(error)[MARK] = secrets


def attached(error: BaseException) -> Secrets:
    """Those of `error`, and of the exceptions that it wraps."""
    secrets = Secrets()
    for each in _linked(error):
        secrets._pieces |= vars(each).get(MARK, NO_SECRETS)._pieces
    return secrets


def mask(text: str, secrets: Secrets) -> str:
    """Replace each stretch of `text` that repeats a secret."""
    if not secrets:
        return text
    hidden = bytearray(len(text))
    spans = (match.span() for match in _CUT_INPUT.finditer(text))
    for start, end in spans:
        hidden[start:end] = b"\1" * (end - start)
    for start, end in secrets.find(text):
        if end - start > _SHORT or not (_inside_word(text, start) or _inside_word(text, end)):
            hidden[start:end] = b"\1" * (end - start)
    kept, position = [], 0
    for stretch in re.finditer(b"\1+", hidden):
        kept.append(text[position : stretch.start()])
        position = stretch.end()
    return REDACTED.join([*kept, text[position:]])


def _inside_word(text: str, position: int) -> bool:
    pair = text[position - 1 : position + 1] if 0 < position < len(text) else ""
    return pair.isascii() and (pair.isalpha() or pair.isdigit())


def text_of(value: object, show: Callable[[object], str] = str) -> str:
    """`str(value)` as a plain `str`, whatever its `__str__` raises or returns."""
    try:
        return str.__str__(show(value))
    except BaseException:
        return f"<unprintable {type(value).__name__}>"


def masked_exception(error: BaseException, secrets: Secrets) -> BaseException:
    """`error`, or a stand-in to log if it or an exception linked to it repeats a secret."""
    if not secrets:
        return error
    try:
        linked = _linked(error)
        if all(mask(text, secrets) == text for each in linked for text in _texts(each)):
            return error
        stand_ins: dict[int, BaseException] = {}
        for each in linked:
            stand_in = _stand_in(each, secrets, stand_ins)
            for link in ("__cause__", "__context__"):
                if (other := getattr(each, link)) is not None:
                    setattr(stand_in, link, _stand_in(other, secrets, stand_ins))
            stand_in.__suppress_context__ = each.__suppress_context__
        return stand_ins[id(error)]
    except BaseException:  # An attribute that raises, or groups nested too deeply.
        plain = _namesake(error, Exception)(mask(text_of(error), secrets))
        return plain.with_traceback(error.__traceback__)


def _linked(error: BaseException) -> list[BaseException]:
    found: dict[int, BaseException] = {}
    waiting: list[BaseException | None] = [error]
    while waiting:
        each = waiting.pop()
        if each is not None and id(each) not in found:
            found[id(each)] = each
            waiting += (each.__cause__, each.__context__)
            if isinstance(each, BaseExceptionGroup):
                waiting += each.exceptions
    return list(found.values())


def _notes(error: BaseException) -> list[str]:
    notes = getattr(error, "__notes__", ())
    return [text_of(note) for note in (notes if isinstance(notes, list | tuple) else [notes])]


def _texts(error: BaseException) -> list[str]:
    """Everything that a traceback or an error tracker shows of one exception."""
    texts = [text_of(error), *_notes(error)]
    if not isinstance(error, BaseExceptionGroup):
        texts.append(text_of(error, repr))
    if isinstance(error, SyntaxError):
        texts += (text_of(error.text), text_of(error.filename))
    return texts


def _stand_in(
    error: BaseException, secrets: Secrets, made: dict[int, BaseException]
) -> BaseException:
    if id(error) not in made:
        if isinstance(error, BaseExceptionGroup):
            members = [_stand_in(member, secrets, made) for member in error.exceptions]
            stand_in = _namesake(error, ExceptionGroup)(mask(error.message, secrets), members)
        else:
            stand_in = _namesake(error, Exception)(mask(text_of(error), secrets))
        for note in _notes(error):
            stand_in.add_note(mask(note, secrets))
        made[id(error)] = stand_in.with_traceback(error.__traceback__)
    return made[id(error)]


def _namesake(error: BaseException, base: type[Exception]) -> type[Exception]:
    """A class that prints like the error's own, but runs none of its code."""
    cls = type(error)
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (base,), names)
