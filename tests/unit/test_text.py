import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aqueue.model.sensitive import Secrets
from aqueue.model.text import describe, printable, storable

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
any_text = st.text(st.characters(exclude_categories=()) | st.sampled_from("\0\ud800\x1b\u202e"))


def test_an_ordinary_error_keeps_its_name_and_message():
    assert describe(ValueError("no such café\nsorry")) == ("ValueError", "no such café\nsorry")


def test_nul_and_lone_surrogates_become_escapes():
    assert describe(ValueError("a\0b\ud800"))[1] == r"a\x00b\ud800"


def test_a_long_name_and_message_are_cut_at_a_character():
    error = type("é" * 500, (Exception,), {})("x" + "\U0001f600" * 250_000)
    assert describe(error) == ("é" * 100, "x" + "\U0001f600" * 511)


@pytest.mark.parametrize("failure", [RuntimeError, SystemExit, KeyboardInterrupt])
def test_a_message_that_raises_is_replaced(failure):
    class Broken(Exception):
        def __str__(self):
            raise failure

    assert describe(Broken()) == ("Broken", "<unprintable Broken>")
    assert describe(ExceptionGroup("g", [Broken()]))[1].endswith("<unprintable Broken>")


def test_a_secret_is_masked_before_the_cut():
    message = describe(ValueError("x" * 2042 + "hunter2!"), Secrets(["hunter2!"]))[1]
    assert message == "x" * 2042 + "[redac"


def test_a_group_names_its_members():
    group = ExceptionGroup("two", [ExceptionGroup("one", [OSError("hunter2")]), TimeoutError()])
    assert describe(group, Secrets(["hunter2"])) == (
        "ExceptionGroup",
        "two (2 sub-exceptions): OSError: [redacted]; TimeoutError",
    )


def test_a_huge_group_names_its_first_members():
    group = ValueError()
    for _ in range(100):
        group = ExceptionGroup("twice", [group, group])
    assert describe(group)[1].endswith("ValueError; ...")


@seeded
@given(any_text, st.integers(0, 40))
def test_any_text_becomes_storable(text, limit):
    cut = storable(text, limit)
    assert len(cut.encode()) <= limit
    assert "\0" not in cut
    assert storable(text, 10_000).startswith(cut)


def test_printable_escapes_what_steers_a_terminal():
    assert printable("a\n\x1b[2J\x9b\u202e\ud800\t") == r"a\n\x1b[2J\x9b\u202e\ud800\t"


def test_printable_leaves_ordinary_text_alone():
    text = "café\xa0漢字 C:\\dir \U0001f469\u200d\U0001f4bb"
    assert printable(text) == text


@seeded
@given(any_text)
def test_any_text_becomes_one_harmless_line(text):
    shown = printable(text)
    assert not {unicodedata.category(character) for character in shown} & {"Cc", "Cs", "Zl", "Zp"}
    assert "\u202e" not in shown
