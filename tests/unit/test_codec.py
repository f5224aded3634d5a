import functools
import math
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aqueue.model.codec import (
    MAX_PAYLOAD,
    ArgumentCodec,
    ValueCodec,
    encode_untyped,
    load_args,
    redact_all,
    result_codec,
)
from aqueue.model.errors import PayloadTooLargeError, UndecodableJobError
from aqueue.model.sensitive import Sensitive

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
PARIS = ZoneInfo("Europe/Paris")
SECRET = "hunter2-secret"


class Color(Enum):
    RED = "red"


@dataclass
class Point:
    x: int
    y: float = 0.0


@dataclass
class Point3(Point):
    z: int = 0


@dataclass(eq=False)
class ByIdentity:
    content: Any


@dataclass
class Picky:
    word: str

    def __post_init__(self):
        if self.word != "fine":
            raise ValueError(f"Object missing required field `{self.word.partition('-')[0]}`")


class Renamed(msgspec.Struct, rename="camel"):
    first_name: str


class Pair(NamedTuple):
    left: int
    right: bytes


class Options(TypedDict):
    size: int


class Order(pydantic.BaseModel, strict=True):
    id: UUID = pydantic.Field(default_factory=uuid4)
    day: date = pydantic.Field(validation_alias="Day", serialization_alias="DAY")
    total: float = 0.0


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Markup(str):
    pass


@functools.cache
def codec_of(annotation):
    def handler(first: int, value): ...

    handler.__annotations__["value"] = annotation
    return ArgumentCodec(handler, "job")


def round_trip(annotation, value):
    codec = codec_of(annotation)
    return codec.decode(codec.encode((1, value), {}))["value"]


def endless():
    loop = []
    loop.append(loop)
    return loop


def whole_chain(error):
    """The text of an error and of all it links to, suppressed or not."""
    if error is None:
        return ""
    return repr(error) + whole_chain(error.__cause__) + whole_chain(error.__context__)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, 2**70),
        (Any, 2**70),
        (object, {"a": [1, None, 0.5]}),
        (str, "nul \0 and \U0001f600"),
        (bytes, b"\0\xff"),
        (Decimal, Decimal("1.10")),
        (UUID, uuid4()),
        (Color, Color.RED),
        (date, date(2030, 1, 2)),
        (time, time(1, 2, 3)),
        (timedelta, timedelta(days=-1, microseconds=1)),
        (datetime, datetime(2030, 7, 1, tzinfo=PARIS)),
        (Path, Path("a/b")),
        (set[int], {1, 2}),
        (frozenset[str], frozenset("ab")),
        (tuple[int, tuple[str, ...]], (1, ("a", "b"))),
        (dict[int, Decimal], {1: Decimal(2)}),
        (Literal["a", "b"], "b"),
        (Point | None, Point(1)),
        (Renamed, Renamed("Ada")),
        (Pair, Pair(1, b"x")),
        (Options, {"size": 1}),
        (Order, Order(Day=date(2030, 1, 2))),
        (list[Order | None], [Order(Day=date(2030, 1, 2)), None]),
        (pydantic.RootModel[list[int]], pydantic.RootModel[list[int]]([1])),
        (Sensitive[bytes], b"key"),
    ],
)
def test_a_value_arrives_equal_and_of_its_type(annotation, value):
    received = round_trip(annotation, value)
    assert received == value
    assert type(received) is type(value)


def test_a_subclass_of_str_arrives_as_plain_text():
    assert round_trip(str, Markup("<b>")) == "<b>"


def test_a_class_without_equality_is_compared_by_its_fields():
    assert round_trip(ByIdentity, ByIdentity([1])).content == [1]
    with pytest.raises(ValueError, match="tuple would become list"):
        round_trip(ByIdentity, ByIdentity((1,)))


@pytest.mark.parametrize("fold", [0, 1])
def test_a_time_in_a_repeated_hour_arrives_as_the_same_instant(fold):
    moment = datetime(2030, 10, 27, 2, 30, tzinfo=PARIS, fold=fold)
    [received] = round_trip(list[datetime], [moment])
    assert received.isoformat() == moment.isoformat()
    assert received == moment.astimezone(UTC)


@pytest.mark.parametrize(
    ("annotation", "value", "reason"),
    [
        (float, math.nan, "NaN"),
        (float | None, math.inf, "infinity"),
        (Any, [math.nan], "NaN"),
        (Decimal, Decimal("sNaN"), "NaN"),
        (Order, Order(Day=date(2030, 1, 2), total=math.nan), "NaN"),
        (Any, {1: SECRET}, "int would become str"),
        (Any, [(SECRET,)], "tuple would become list"),
        (Any, Decimal(1), "Decimal would become str"),
        (Sequence[str], (SECRET,), "tuple would become list"),
        (str, SECRET.encode(), "bytes would become str"),
        (Point, Point3(1, 2, 3), "Point3 would become Point"),
        (Options, {"size": 1, "more": SECRET}, "different value"),
        (Login, Login(password=SECRET), "different value"),
        (int, SECRET, "Expected `int`, got `str`"),
        (list[Point], [Point(SECRET)], r"at `\$\[0\].x`"),
        (Color, SECRET, "Invalid enum value"),
        (Literal["a"], SECRET, "Invalid enum value"),
        (Picky, {"word": SECRET}, "failed validation"),
        (Order, {"day": SECRET}, "Order failed validation"),
        (Order, {"total": 1.0}, "missing 'Day'"),
        (str, SECRET + "\ud800", "valid Unicode"),
        (Any, {(1, 2): SECRET}, "tuple has no JSON form"),
        (Any, print, "no JSON form"),
        (Any, msgspec.Raw(b'1,"first":2'), "annotation"),
        (Any, msgspec.UNSET, "no JSON form"),
        pytest.param(int, 10**5000, "digits", id="huge"),
        pytest.param(Any, endless(), "too deeply", id="deep"),
    ],
)
def test_what_would_change_is_refused_by_name_and_never_quoted(annotation, value, reason):
    with pytest.raises((TypeError, ValueError), match=f"'value'.*{reason}") as caught:
        round_trip(annotation, value)
    assert "hunter2" not in whole_chain(caught.value)


def flexible(a: int, b=(1, 2), *, c: str, d: list[int] = [1]): ...  # noqa: B006


def test_arguments_are_stored_by_name_and_defaults_are_left_to_the_function():
    codec = ArgumentCodec(flexible, "job")
    assert codec.parameters == ("a", "b", "c", "d")
    assert codec.defaults == {"b": (1, 2), "d": [1]}
    assert codec.encode((1,), {"c": "x"}) == b'{"a":1,"c":"x"}'
    assert codec.decode(b'{"a":1,"c":"x"}') == {"a": 1, "c": "x"}
    passed = {"d": [1], "c": "x", "b": None, "a": 1}
    assert codec.decode(codec.encode((), passed)) == passed


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((1,), {}, "missing.*'c'"),
        ((1, 2, "x"), {}, "too many positional"),
        ((1,), {"c": "x", "e": 1}, "unexpected.*'e'"),
        ((1,), {"c": "x", "a": 1}, "multiple values.*'a'"),
    ],
)
def test_a_wrong_call_is_a_type_error(args, kwargs, message):
    with pytest.raises(TypeError, match=f"'job'.*{message}"):
        ArgumentCodec(flexible, "job").encode(args, kwargs)


def test_extra_keywords_follow_their_annotation():
    def handler(a: int, **days: date): ...

    codec = ArgumentCodec(handler, "job")
    data = codec.encode((1,), {"start": date(2030, 1, 2)})
    assert codec.decode(data) == {"a": 1, "start": date(2030, 1, 2)}
    with pytest.raises(TypeError, match="'end'"):
        codec.encode((1,), {"end": 3})


def test_methods_partials_and_wrapped_functions_are_read_like_functions():
    class Service:
        def __call__(self, point: "Point"): ...

    def two(prefix, point: "Point"): ...

    wrapped = functools.cache(functools.partial(two, "p"))
    for function in (Service(), Service().__call__, functools.partial(two, "p"), wrapped):
        assert ArgumentCodec(function, "job").decode(b'{"point":{"x":1}}') == {"point": Point(1)}


@pytest.mark.parametrize(
    "annotation", [str | UUID, Point | Picky, Callable[[], int], list[ValueCodec], complex]
)
def test_an_annotation_that_can_never_be_stored_is_refused_at_registration(annotation):
    with pytest.raises(TypeError, match="parameter 'value' of job 'job' can't be stored"):
        codec_of(annotation)


@pytest.mark.parametrize("function", [lambda *rest: None, lambda rest, /: None])
def test_a_parameter_without_a_usable_name_is_refused_at_registration(function):
    with pytest.raises(TypeError, match=r"'rest'.*by name"):
        ArgumentCodec(function, "job")


def test_a_forward_reference_is_resolved_at_first_use(monkeypatch):
    def handler(value: "list[Later]") -> "NeverDefined": ...  # noqa: F821

    codec = ArgumentCodec(handler, "job")
    encode, data = codec.encode, b'{"value":[{"x":1,"y":0.0}]}'
    with pytest.raises(TypeError, match=r"'value'.*Later"):
        encode(([],), {})
    with pytest.raises(UndecodableJobError, match="Later"):
        codec.decode(data)
    assert codec.redact(data) == {"value": "[redacted]"}
    assert codec.sensitive == {"value"}

    monkeypatch.setitem(globals(), "Later", Point)
    assert encode(([Point(1)],), {}) == data
    assert codec.decode(data) == {"value": [Point(1)]}
    assert not codec.sensitive


def test_the_size_limit_is_exact():
    room = MAX_PAYLOAD - len(b'{"first":1,"value":""}')
    assert len(codec_of(str).encode((1, "x" * room), {})) == MAX_PAYLOAD
    for encode in (
        lambda: codec_of(str).encode((1, "x" * (room + 1)), {}),
        lambda: encode_untyped({"first": 1, "value": "x" * (room + 1)}),
        lambda: ValueCodec(str, "the checkpoint").encode("x" * MAX_PAYLOAD),
    ):
        with pytest.raises(PayloadTooLargeError):
            encode()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"first":1}', "'value'.*missing"),
        (b'{"first":1,"value":"red","old":"hunter2"}', "no parameter 'old'"),
        (b'{"first":1,"value":"hunter2"}', "'value'.*Invalid enum value"),
        (b'["hunter2"]', "JSON object"),
        (b'{"value":"hunter2', "JSON object"),
        (b'{"\xffhunter2":1}', "JSON object"),
    ],
)
def test_stored_arguments_that_do_not_fit_are_undecodable(data, message):
    with pytest.raises(UndecodableJobError, match=message) as caught:
        codec_of(Sensitive[Color]).decode(data)
    assert "hunter2" not in whole_chain(caught.value)


def test_a_result_follows_the_return_annotation():
    async def handler() -> "Point": ...

    codec = result_codec(handler)
    assert codec.decode(codec.encode(Point(1))) == Point(1)
    with pytest.raises(TypeError, match="the return value"):
        codec.encode("text")
    with pytest.raises(UndecodableJobError, match="the return value"):
        codec.decode(b"[]")
    assert result_codec(lambda: None).encode({"a": 1}) == b'{"a":1}'


def test_a_value_codec_with_a_bad_annotation_fails_only_when_used():
    codec = ValueCodec(str | UUID, "the checkpoint")
    with pytest.raises(TypeError, match="the checkpoint"):
        codec.encode("a")
    with pytest.raises(UndecodableJobError, match="the checkpoint"):
        codec.decode(b'"a"')


def test_untyped_arguments_are_rebuilt_by_the_receiver():
    value = {1: (Point(1), Order(Day=date(2030, 1, 2)), datetime(2030, 1, 2, tzinfo=PARIS))}
    data = encode_untyped({"first": 1, "value": value})
    assert codec_of(dict[int, tuple[Point, Order, datetime]]).decode(data)["value"] == value


@pytest.mark.parametrize(
    "value",
    [
        math.nan,
        [Point(1, math.inf)],
        {1: SECRET, "1": "b"},
        Login(password=SECRET),
        msgspec.Raw(b"{"),
        SECRET + "\ud800",
        print,
        pytest.param(endless(), id="deep"),
    ],
)
def test_untyped_arguments_that_would_be_damaged_are_refused(value):
    with pytest.raises((TypeError, ValueError), match="'value'") as caught:
        encode_untyped({"value": value})
    assert "hunter2" not in whole_chain(caught.value)


@pytest.mark.parametrize("args", [[1], {1: 2}, None])
def test_untyped_arguments_need_names(args):
    with pytest.raises(TypeError, match="parameter names"):
        encode_untyped(args)


def test_loading_gives_plain_values_or_the_raw_text():
    assert load_args(b'{"a":[1]}') == {"a": [1]}
    assert load_args(b"[\xff") == {"raw": "[\\xff"}
    assert redact_all(b'{"a":[1]}') == {"a": "[redacted]"}
    assert redact_all(b"[1]") == {"raw": "[redacted]"}


def test_pydantic_is_not_imported():
    script = (
        "import sys; from aqueue.model.codec import ArgumentCodec;"
        "ArgumentCodec(lambda a: None, 'job').encode((1,), {});"
        "assert 'pydantic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


keys = st.integers() | st.text(max_size=3) | st.booleans() | st.none()
anything = st.recursive(
    keys | st.floats() | st.binary(max_size=3) | st.decimals() | st.dates() | st.uuids(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner)
        | st.sets(keys, max_size=2)
        | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=5,
)
ANNOTATIONS = [Any, int, str, float | None, bytes, Decimal, list[Any], dict[int, Any], tuple, set]


@seeded
@given(anything)
def test_any_value_arrives_equal_or_is_refused(value):
    for annotation in ANNOTATIONS:
        try:
            received = round_trip(annotation, value)
        except (TypeError, ValueError) as error:
            assert "'value'" in str(error)
        else:
            assert received == value


@seeded
@given(st.data(), st.sampled_from([dict[int, tuple[bytes, date]], set[UUID], Pair, timedelta]))
def test_a_value_of_the_annotated_type_is_never_refused(data, annotation):
    value = data.draw(st.from_type(annotation).filter(lambda value: "True" not in repr(value)))
    assert round_trip(annotation, value) == value


@dataclass
class Tree:
    children: "list[Tree]"
    key: Sensitive[str] = ""


def survives(data):
    for annotation in (Any, Tree, Sensitive[Any], Order):
        codec = codec_of(annotation)
        try:
            assert set(codec.decode(data)) == {"first", "value"}
        except UndecodableJobError as error:
            traceback.format_exception(error)
        assert codec.redact(data).keys() == redact_all(data).keys() == load_args(data).keys()
        codec.secrets(data)


@seeded
@given(st.binary(max_size=20), st.text('[]{}",:\\ud801e9-.', max_size=12))
def test_arbitrary_bytes_never_crash(noise, almost_json):
    survives(noise)
    survives(b'{"first":1,"value":"%s"}' % noise)
    survives(b'{"first":1,"value":%s}' % almost_json.encode())


@pytest.mark.parametrize("depth", [100, 300, 700, 100_000])
def test_deep_nesting_never_crashes_or_leaks(depth):
    survives(b'{"first":1,"value":%s%s}' % (b"[" * depth, b"]" * depth))
    tree = b'{"children":[' * depth + b'{"children":[],"key":"hunter2"}' + b"]}" * depth
    data = b'{"first":1,"value":%s}' % tree
    survives(data)
    assert b"hunter2" not in msgspec.json.encode(codec_of(Tree).redact(data))
