import json
import sys
import traceback
import typing
from collections import deque
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Generic, NamedTuple, NewType, NotRequired, TypedDict, TypeVar
from urllib.parse import quote, quote_plus
from uuid import UUID

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typing_extensions import TypeAliasType

from aqueue.model.codec import ArgumentCodec
from aqueue.model.sensitive import (
    NO_SECRETS,
    REDACTED,
    Secrets,
    Sensitive,
    mask,
    masked_exception,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
SECRET = "hunter2-secret"
SECRETS = Secrets([SECRET])
T = TypeVar("T")
Token = NewType("Token", Sensitive[str])
Tokens = TypeAliasType("Tokens", list[Sensitive[str]])


@dataclass
class Account:
    user: str
    password: Sensitive[str]


@dataclass
class Box(Generic[T]):
    content: T


@dataclass
class Vault(Box[Sensitive[str]]):
    pass


@dataclass
class Chain:
    key: Sensitive[str]
    rest: "Chain | None" = None


class Card(msgspec.Struct, tag=True, rename="camel"):
    card_number: Sensitive[str]


class Cash(msgspec.Struct, tag=True):
    currency: str


class Row(msgspec.Struct, tag=True, array_like=True):
    user: str
    password: Sensitive[str]


class Pair(NamedTuple):
    user: str
    password: Sensitive[str]


class Headers(TypedDict):
    host: str
    token: NotRequired[Sensitive[str]]


class Model(pydantic.BaseModel):
    user: str = "ada"
    password: Sensitive[str] = pydantic.Field(alias="Password", min_length=1)
    inner: "Model | None" = None


class Loose(pydantic.BaseModel):
    """Its fields have types that only pydantic can read."""

    either: Account | Chain
    line: deque[Sensitive[str]]
    id: str | UUID
    aliased: Tokens | UUID


class Root(pydantic.RootModel[list[Sensitive[str]]]):
    pass


class Plan(Enum):
    GOLD_PLAN = 1


def stored(annotation, value):
    def handler(plain: int, value): ...

    handler.__annotations__["value"] = annotation
    codec = ArgumentCodec(handler, "job")
    return codec, codec.encode((1234, value), {})


def secrets_of(annotation, value):
    codec, data = stored(annotation, value)
    return codec.secrets(data)


@pytest.mark.parametrize(
    ("annotation", "value", "shown"),
    [
        (Sensitive[str], SECRET, REDACTED),
        (Sensitive[str] | None, SECRET, REDACTED),
        (Sensitive[str | None], SECRET, REDACTED),
        (Annotated[Sensitive[str], msgspec.Meta(min_length=1)], SECRET, REDACTED),
        (Sensitive[Any], {SECRET: [1]}, REDACTED),
        (Sensitive[Box[str]], Box(SECRET), REDACTED),
        (Token, SECRET, REDACTED),
        (list[Token], [SECRET], [REDACTED]),
        (set[Sensitive[str]], {SECRET}, [REDACTED]),
        (tuple[int, Sensitive[str]], (1, SECRET), [1, REDACTED]),
        (dict[str, Sensitive[str]], {"a": SECRET}, {"a": REDACTED}),
        (dict[Sensitive[str], int], {SECRET: 1, "b": 2}, {REDACTED: 1, f"{REDACTED} 2": 2}),
        (Account, Account("ada", SECRET), {"user": "ada", "password": REDACTED}),
        (Box[Sensitive[str]], Box(SECRET), {"content": REDACTED}),
        (Vault, Vault(SECRET), {"content": REDACTED}),
        (
            Chain,
            Chain("a", Chain(SECRET)),
            {"key": REDACTED, "rest": {"key": REDACTED, "rest": None}},
        ),
        (
            list[Card | Cash],
            [Card(SECRET), Cash("EUR")],
            [{"type": "Card", "cardNumber": REDACTED}, {"type": "Cash", "currency": "EUR"}],
        ),
        (Row, Row("ada", SECRET), ["Row", "ada", REDACTED]),
        (Pair, Pair("ada", SECRET), ["ada", REDACTED]),
        (Headers, {"host": "h", "token": SECRET}, {"host": "h", "token": REDACTED}),
        (
            Model,
            Model(Password="a", inner=Model(Password=SECRET)),
            {
                "user": "ada",
                "password": REDACTED,
                "inner": {"user": "ada", "password": REDACTED, "inner": None},
            },
        ),
        (
            Loose,
            Loose(either=Account("ada", SECRET), line=deque([SECRET]), id="x", aliased=[SECRET]),
            {"either": REDACTED, "line": REDACTED, "id": "x", "aliased": REDACTED},
        ),
        (Root, Root([SECRET]), [REDACTED]),
    ],
)
def test_a_sensitive_value_is_found_wherever_it_is(annotation, value, shown):
    codec, data = stored(annotation, value)
    assert codec.sensitive == {"value"}
    assert codec.decode(data)["value"] == value
    assert codec.redact(data) == {"plain": 1234, "value": shown}
    assert mask(f"1234 {SECRET}", codec.secrets(data)) == f"1234 {REDACTED}"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="`type` statements need Python 3.12")
def test_a_sensitive_value_is_found_behind_a_type_statement():
    codec, data = stored(typing.TypeAliasType("Keys", list[Sensitive[str]]), [SECRET])
    assert codec.redact(data)["value"] == [REDACTED]


def test_a_sensitive_default_is_masked_though_it_is_not_stored():
    def handler(key: Sensitive[str] = SECRET): ...

    assert mask(SECRET, ArgumentCodec(handler, "job").secrets(b"{}")) == REDACTED


def test_an_absent_optional_secret_shows_as_none():
    codec, data = stored(Sensitive[str] | None, None)
    assert codec.redact(data)["value"] is None
    assert not codec.secrets(data)


def test_a_job_without_sensitive_parameters_has_no_secrets():
    codec, data = stored(Box[dict[str, Any]], Box({"a": [SECRET]}))
    assert not codec.sensitive
    assert codec.redact(data)["value"] == {"content": {"a": [SECRET]}}
    assert codec.secrets(data) is NO_SECRETS


def test_extra_keywords_can_be_sensitive():
    def handler(**tokens: Sensitive[str]): ...

    codec = ArgumentCodec(handler, "job")
    data = codec.encode((), {"github": SECRET})
    assert codec.redact(data) == {"github": REDACTED}
    assert mask(SECRET, codec.secrets(data)) == REDACTED


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ({"old": SECRET}, {"old": REDACTED}),
        ({"plain": SECRET}, {"plain": REDACTED}),
        ({"value": ["ada", SECRET]}, {"value": REDACTED}),
        (
            {"value": {"user": "ada", "password": "", "old": SECRET}},
            {"value": {"user": "ada", "password": REDACTED, "old": REDACTED}},
        ),
    ],
)
def test_what_no_longer_fits_is_treated_as_sensitive(arguments, shown):
    codec, _ = stored(Account, Account("", ""))
    data = json.dumps(arguments).encode()
    assert codec.redact(data) == shown
    assert mask(SECRET, codec.secrets(data)) == REDACTED


@pytest.mark.parametrize(
    ("annotation", "value", "forms"),
    [
        (bytes, b"\xff\x00key", [r"\xff\x00key", "/wBrZXk=", "ff006b6579"]),
        (bytes, b"plain key", ["plain key"]),
        (int, 4111111, ["4111111", "4,111,111"]),
        (float, 1e22, ["1e+22"]),
        (Decimal, Decimal("1234.50"), ["1234.50"]),
        (UUID, UUID(int=2**127 + 5), [str(UUID(int=2**127 + 5)), UUID(int=2**127 + 5).hex]),
        (date, date(1990, 1, 2), ["1990-01-02", "datetime.date(1990, 1, 2)"]),
        (datetime, datetime(1990, 1, 2, tzinfo=UTC), ["1990-01-02 00:00:00+00:00"]),
        (Plan, Plan.GOLD_PLAN, ["GOLD_PLAN"]),
        (str, "padded\n", ["padded"]),
        (dict[str, list[bytes]], {"the-key": [b"the-leaf"]}, ["the-key", "the-leaf"]),
    ],
)
def test_a_value_is_masked_as_the_handler_would_print_it(annotation, value, forms):
    secrets = secrets_of(Sensitive[annotation], value)
    assert [mask(f"<{form}>", secrets) for form in forms] == [f"<{REDACTED}>"] * len(forms)


def test_a_very_short_value_is_masked_only_on_its_own():
    secrets = Secrets(["t", 42, ""])
    masked = mask("timeout at 1420: 't', pin42", secrets)
    assert masked == f"timeout at 1420: '{REDACTED}', pin{REDACTED}"


def test_overlapping_values_leave_nothing_behind():
    assert mask("<abcdefgh>", Secrets(["abcde", "defgh"])) == f"<{REDACTED}>"


def test_an_input_that_pydantic_cut_short_is_masked():
    secret = "Qz7" + "k" * 60 + "Xw9"
    with pytest.raises(pydantic.ValidationError) as caught:
        Model(user="ada", token=secret)
    assert "Xw9" in str(caught.value)
    masked = mask(str(caught.value), Secrets([secret]))
    assert "Xw9" not in masked
    assert "Field required" in masked


def test_a_long_list_is_masked_in_a_long_text():
    items = [f"user-{number:06}" for number in range(100_000)]
    masked = mask(" ".join(items), secrets_of(Sensitive[list[str]], items))
    assert masked == " ".join([REDACTED] * len(items))


SHOWS = [
    str,
    repr,
    ascii,
    json.dumps,
    quote,
    quote_plus,
    lambda text: json.dumps(text, ensure_ascii=False),
    lambda text: repr(text.encode()),
    lambda text: repr(f'"{text}"'),
    lambda text: str(KeyError(f"no {text!r}")),
    lambda text: repr(json.dumps({"key": text})),
]


@seeded
@given(st.lists(st.text(max_size=8) | st.text("'\"\\ /\n", max_size=4), min_size=1, max_size=4))
def test_no_secret_survives(fillers):
    secret = "Z".join(["", *fillers, ""]) + "ZZ"
    codec, data = stored(list[Account], [Account("ada", secret)])
    assert "Z" not in repr(codec.redact(data))
    secrets = codec.secrets(data)
    for show in SHOWS:
        assert "Z" not in mask(f"got{show(secret)}back", secrets)


def test_secrets_do_not_show_themselves():
    assert "hunter" not in repr(SECRETS)
    assert SECRETS
    assert not NO_SECRETS


def raised(error, *, cause=None, context=None, note=None):
    try:
        raise error
    except BaseException:
        error.__cause__, error.__context__ = cause, context
        error.__suppress_context__ = cause is not None
        if note:
            error.add_note(note)
        return error


def printed(error):
    return "".join(traceback.format_exception(error))


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


def test_an_error_that_repeats_no_secret_is_left_alone():
    error = raised(ValueError("plain"), cause=KeyError("other"), note="a note")
    assert masked_exception(error, SECRETS) is error


@pytest.mark.parametrize(
    "error",
    [
        raised(ValueError(f"bad {SECRET}")),
        raised(SystemExit(SECRET)),
        raised(msgspec.DecodeError("plain"), cause=raised(KeyError(SECRET))),
        raised(ValueError("plain"), context=raised(OSError(2, "No file", SECRET))),
        raised(ValueError("plain"), note=f"with {SECRET}"),
        raised(ExceptionGroup(SECRET, [ValueError("plain")])),
        raised(BaseExceptionGroup("a", [BaseExceptionGroup("b", [SystemExit(SECRET)])])),
        raised(ExceptionGroup("a", [raised(ValueError(), cause=KeyError(SECRET))])),
    ],
)
def test_a_stand_in_prints_like_the_error_but_for_the_secret(error):
    before = printed(error)
    assert SECRET in before
    assert printed(masked_exception(error, SECRETS)) == before.replace(SECRET, REDACTED)
    assert printed(error) == before


@pytest.mark.parametrize(
    "error", [Unprintable(SECRET), SyntaxError("bad", ("file", 1, 1, f"key = {SECRET}"))]
)
def test_a_secret_outside_the_message_is_dropped(error):
    stand_in = masked_exception(error, SECRETS)
    assert type(stand_in).__name__ == type(error).__name__
    assert SECRET not in printed(stand_in) + repr(stand_in)


def test_cycles_long_chains_and_deep_groups_are_masked():
    first = chain = group = ValueError(SECRET)
    for _ in range(5000):
        chain = raised(ValueError("link"), cause=chain)
        group = ExceptionGroup("group", [group])
    first.__context__ = chain
    for error in (chain, group):
        stand_in = masked_exception(error, SECRETS)
        assert stand_in is not error
        assert SECRET not in printed(stand_in)
