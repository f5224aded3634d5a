import traceback
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aqueue import ConfigurationError
from aqueue.support.urls import parse_url

SCHEMES = ["postgres", "mysql+aiomysql", "redis+sentinel", "amqps", "sqs", "sqlite", "x"]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("postgresql+asyncpg://u@h/db", "postgres"),
        (" POSTGRES://h/db\n", "postgres"),
        ('"mariadb+pymysql://h/db"', "mysql"),
        ("sqlite+aiosqlite:///jobs.db", "sqlite"),
        ("valkey://h", "redis"),
        ("amqps://h/%2f", "rabbitmq"),
        ("sqs://?region=eu-west-1", "sqs"),
        ("inline://", "inline"),
    ],
)
def test_urls_are_taken_as_people_have_them(text, kind):
    assert parse_url(text).kind == kind


def test_the_parts():
    url = parse_url("redis+sentinel://us%40er:p@ss%2F@a:1,[::1]:2,c/main?pool_size=3")
    assert (url.variant, url.username, url.password) == ("sentinel", "us@er", "p@ss/")
    assert url.hosts == (("a", 1), ("::1", 2), ("c", None))
    assert (url.path, url.count("pool_size", 5)) == ("main", 3)


def test_a_sqlite_path_is_fixed_when_it_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_url("sqlite:///my jobs#1.db").path == str(tmp_path / "my jobs#1.db")
    assert parse_url("sqlite:////var/jobs.db").path == "/var/jobs.db"


@pytest.mark.parametrize("value", ["0", "-1", "many", "nan", "1e999", "1.5"])
def test_a_bad_option_is_named(value):
    with pytest.raises(ConfigurationError, match="pool_size"):
        parse_url(f"postgres://h/db?pool_size={value}").count("pool_size", 5)


@given(
    st.text() | st.builds("{}://{}".format, st.sampled_from(SCHEMES), st.text("a1:@/?#[]%=&,~\0é"))
)
def test_any_text_gives_a_url_or_a_clear_error(text):
    try:
        assert repr(parse_url(text)).isprintable()
    except ConfigurationError as error:
        assert str(error).startswith("the URL")
        assert str(error).isprintable()


@given(st.sampled_from(SCHEMES), st.text("1:@/?#[]%=&, ", max_size=4), st.booleans())
def test_no_part_of_a_password_is_shown_even_if_it_is_not_encoded(scheme, middle, encoded):
    password = "ZZZ".lower() + middle + "QQQ".lower()
    try:
        url = parse_url(f"{scheme}://me:{quote(password, safe='') if encoded else password}@h:1/db")
    except ConfigurationError as error:
        assert not encoded or scheme in ("x", "sqlite")
        shown = "".join(traceback.format_exception(error))
    else:
        assert not encoded or url.password == password
        shown = repr(url)
    assert password[:3] not in shown
    assert password[-3:] not in shown
