import io
import json
import logging
import traceback

import pytest

from aqueue.runtime import log
from aqueue.runtime.tracebacks import format_error


class LocalError(Exception):
    pass


def plain(text):
    raise ValueError(text)


def silent(text):
    raise LocalError


def chained(how):
    def fail(text):
        try:
            json.loads(text)
        except ValueError as error:
            if how == "context":
                raise LocalError(text)  # noqa: B904
            raise KeyError(text) from {"cause": error, "none": None, "unraised": OSError(2, "")}[
                how
            ]

    return fail


def noted(text):
    error = ValueError(text)
    error.add_note("a note")
    raise error


def grouped(text):
    raise ExceptionGroup(text, [caught(plain, text), OSError()])


def circular(text):
    first, second = ValueError(text), TypeError(text)
    first.__cause__, second.__cause__ = second, first
    raise first


def at_either_place(text):
    return int(text) if "\n" in text else float(text)


def caught(fail, text):
    try:
        fail(text)
    except Exception as error:
        return error


@pytest.mark.parametrize(
    "fail",
    [
        *(plain, silent, noted, grouped, circular, at_either_place, lambda text: text.missing),
        lambda text: compile(f"{text} ?", "source", "exec"),
        *map(chained, ("context", "cause", "none", "unraised")),
    ],
)
def test_it_reads_as_pythons_own_also_when_the_stack_is_known(fail):
    for text in ("first", "second", "two\nlines"):
        error = caught(fail, text)
        assert format_error(error) == "".join(traceback.format_exception(error))


class Terse(logging.Formatter):
    def formatException(self, exc_info):
        return "left out"


def drop_traceback(record):
    record.exc_info = None
    return True


@pytest.mark.parametrize("custom", [None, "formatter", "filter"])
def test_a_formatter_or_filter_still_decides_on_the_traceback(monkeypatch, custom):
    handler = logging.StreamHandler(stream := io.StringIO())
    monkeypatch.setattr(log.logger, "handlers", [handler])
    monkeypatch.setattr(log.logger, "propagate", False)
    if custom == "formatter":
        handler.setFormatter(Terse())
    elif custom == "filter":
        handler.addFilter(drop_traceback)
    log.event(logging.ERROR, "Failed", error := caught(plain, "details"))
    ending = {None: "".join(traceback.format_exception(error)), "formatter": "left out\n"}
    assert stream.getvalue() == f"Failed\n{ending.get(custom, '')}"


def test_a_record_factory_still_decides_on_the_traceback(monkeypatch):
    def without_traceback(*arguments):
        drop_traceback(record := logging.LogRecord(*arguments))
        return record

    handler = logging.StreamHandler(stream := io.StringIO())
    monkeypatch.setattr(log.logger, "handlers", [handler])
    monkeypatch.setattr(log.logger, "propagate", False)
    monkeypatch.setattr(logging, "_logRecordFactory", without_traceback)
    log.event(logging.ERROR, "Failed", caught(plain, "details"))
    assert stream.getvalue() == "Failed\n"
