"""Users give durations and datetimes; everything inside is seconds, since 1970 for a moment."""

from datetime import UTC, datetime, timedelta
from typing import overload

Duration = float | timedelta

# Keeps every sum of a moment and a duration inside what `datetime` can show.
LONGEST = 1000 * 365 * 86400.0


def to_seconds(duration: Duration, name: str, *, positive: bool = False) -> float:
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        seconds = duration
    else:
        raise TypeError(f"{name} must be seconds or a timedelta, not {type(duration).__name__}")
    if not 0 <= seconds <= LONGEST or (positive and seconds == 0):
        least = "more than 0" if positive else "at least 0"
        raise ValueError(f"{name} must be {least} seconds and under 1,000 years, not {duration}")
    return float(seconds)


def to_timestamp(moment: datetime, name: str) -> float:
    if not isinstance(moment, datetime):
        raise TypeError(f"{name} must be a datetime, not {type(moment).__name__}")
    if moment.utcoffset() is None:
        raise ValueError(
            f"{name}={moment} has no time zone; pass an aware datetime, such as datetime.now(UTC)"
        )
    return min(max(moment.timestamp(), 0.0), LONGEST * 8)


@overload
def to_datetime(timestamp: float) -> datetime: ...
@overload
def to_datetime(timestamp: float | None) -> datetime | None: ...
def to_datetime(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC)
