"""Values on a command line, taken as people type them."""

import math
from typing import Any

import click

from aqueue.model.durations import LONGEST


class Number(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """From 0 up, and finite. With `or_none`, the word "none" too."""

    def __init__(self, name: str, *, or_none: bool = False) -> None:
        self.name = f"{name}|none" if or_none else name
        self._or_none = or_none

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if self._or_none and str(value).strip().lower() == "none":
            return None
        try:
            number = float(value)
        except ValueError:
            number = math.nan
        if not number >= 0:
            self.fail(f"{value!r:.60} is not a number of 0 or more.", param, ctx)
        if number > LONGEST:
            self.fail(f"{value!r:.60} is too large.", param, ctx)
        return number


class Name(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Text without the spaces around it."""

    name = "name"

    def __init__(self, *, lower: bool = False) -> None:
        self._lower = lower

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        text = str(value).strip()
        return text.lower() if self._lower else text


SECONDS = Number("seconds")
NAME = Name()
#: Typed in upper case by those who know it from its variable, AQUEUE_LEDGER_URL.
CONNECTION = Name(lower=True)
