"""Tracebacks for the log.

Formatting a stack reads and parses its source, at several times the cost of a job. When jobs fail
in numbers they mostly fail alike, so each stack is formatted once.
"""

import logging
import traceback
from types import CodeType, NoneType, TracebackType

from aqueue.model.sensitive import text_of

_CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
_CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n\n"
#: Python prints more of these than their class and text.
_ELABORATE = (BaseExceptionGroup, SyntaxError, AttributeError, ImportError, NameError)
_MOST_STACKS = 200

# Equal code objects can come from different files, so a place also has its file's name.
_stacks: dict[tuple[tuple[CodeType, str, int], ...], str] = {}


def format_error(error: BaseException) -> str:
    """What `traceback.format_exception` gives, as one text."""
    parts: list[str] = []
    seen: set[int] = set()
    each: BaseException | None = error
    while each is not None:
        if isinstance(each, _ELABORATE) or hasattr(each, "__notes__") or id(each) in seen:
            return "".join(traceback.format_exception(error))
        seen.add(id(each))
        parts.append(_stack(each.__traceback__) + _last_line(each))
        if each.__cause__ is not None:
            each = each.__cause__
            parts.append(_CAUSE)
        elif (each := None if each.__suppress_context__ else each.__context__) is not None:
            parts.append(_CONTEXT)
    return "".join(reversed(parts))


def is_plain(logger: logging.Logger | None) -> bool:
    """Whether no filter or formatter on a record's way could want a say in its traceback."""
    while logger is not None:
        if logger.filters:
            return False
        for handler in logger.handlers:
            if handler.filters or type(handler.formatter) not in (logging.Formatter, NoneType):
                return False
        logger = logger.parent if logger.propagate else None
    return True


def _stack(first: TracebackType | None) -> str:
    if first is None:
        return ""
    places = []
    step: TracebackType | None = first
    while step is not None:
        code = step.tb_frame.f_code
        places.append((code, code.co_filename, step.tb_lasti))
        step = step.tb_next
    if (text := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _MOST_STACKS:
            _stacks.clear()
        text = "".join(["Traceback (most recent call last):\n", *traceback.format_tb(first)])
        _stacks[key] = text
    return text


def _last_line(error: BaseException) -> str:
    kind, text = type(error), text_of(error)
    module = "" if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}."
    return f"{module}{kind.__qualname__}{': ' if text else ''}{text}\n"
