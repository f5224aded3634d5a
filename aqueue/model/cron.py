"""When a schedule ticks, and which tick is owed. Moments are seconds since 1970."""

import hashlib
import math
import time
from datetime import UTC, datetime, tzinfo
from datetime import timezone as FixedOffset

import msgspec

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
#: An abandoned tick is still pushed this long after its reservation ended, even if a later one is
#: due. Past that there was downtime, and only the latest tick counts.
_RESCUE_SECONDS = 60.0


class Cron:
    """Five fields, or six with the seconds first."""

    def __init__(self, expression: str, timezone: str | tzinfo | None = None) -> None:
        from cronsim import CronSim, CronSimError

        if not isinstance(expression, str):
            raise TypeError(f'cron takes text, as in "30 2 * * *", not {type(expression).__name__}')
        self.expression = " ".join(expression.split())
        self._zone = _find_zone(timezone)
        self.timezone = str(self._zone)
        fields = _NICKNAMES.get(self.expression.lower(), self.expression)
        try:
            self._seconds = sorted(CronSim(fields, datetime.now(UTC)).seconds)
        except (CronSimError, ValueError) as error:
            raise ValueError(
                f"cron={expression!r:.80} is not valid: {str(error).lower()}. It takes minute, "
                'hour, day, month and weekday, as in "30 2 * * *", or a name such as "@daily"'
            ) from None
        # The seconds are added here, because with them cronsim ignores clock changes.
        self._minutes = " ".join(fields.split()[-5:])
        #: Tells a changed schedule from the one that a mark was written for.
        self.version = f"{fields.upper()} {self.timezone}"
        if self.next_after(time.time()) == math.inf:
            raise ValueError(f"cron={expression!r:.80} names a day that never comes")

    def next_after(self, moment: float) -> float:
        from cronsim import CronSim

        for minute in CronSim(self._minutes, datetime.fromtimestamp(moment - 60, self._zone)):
            # Compared as timestamps: in a repeated hour, cronsim starts with times that are past.
            start = minute.timestamp()
            for second in self._seconds:
                if start + second > moment:
                    return start + second
        return math.inf

    def latest(self, after: float, until: float) -> float | None:
        """The last tick in that span. Found by halving, because the span may be years long."""
        tick, bound = None, until
        while (following := self.next_after(after)) <= until:
            middle = (following + bound) / 2
            if (further := self.next_after(middle)) <= until:
                tick = after = further
            else:
                tick, after, bound = following, following, middle
        return tick


def _find_zone(timezone: str | tzinfo | None) -> tzinfo:
    if timezone is None:
        return UTC
    from zoneinfo import ZoneInfo, available_timezones

    # Not just any tzinfo: pytz's keeps its offset over a clock change, and would tick twice.
    if isinstance(timezone, ZoneInfo | FixedOffset):
        return timezone
    if not isinstance(timezone, str):
        raise TypeError(
            'timezone takes a name such as "Europe/Paris" or a ZoneInfo, '
            f"not {type(timezone).__module__}.{type(timezone).__name__}"
        )
    if (name := timezone.strip()).upper() == "UTC":
        return UTC
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        known = {each.lower(): each for each in available_timezones()}
    if (typed := name.lower().replace(" ", "_")) in known:
        return ZoneInfo(known[typed])
    hint = 'use a name such as "Europe/Paris"' if known else "install the tzdata package"
    from difflib import get_close_matches

    for near in get_close_matches(typed[:80], known, 1):
        hint = f"did you mean {known[near]}?"
    raise ValueError(f"unknown time zone {timezone!r:.80}; {hint}")


class Reservation(msgspec.Struct, frozen=True):
    """One worker's sole right, for a while, to push a tick."""

    tick: float
    token: int
    until: float


class Mark(msgspec.Struct, frozen=True):
    """What all workers know of one job's schedule."""

    #: Of the schedule that wrote this, and the moment from which its ticks count.
    version: str
    since: float
    #: The latest tick that was pushed or skipped. All versions share it, so during a rolling
    #: deploy a tick that the old and the new schedule have in common is pushed once.
    passed: float = 0.0
    last_run: float | None = None
    reserved: Reservation | None = None


def owed_tick(cron: Cron, mark: Mark, since: float, now: float, token: int) -> float | None:
    """The tick that the worker with `token` should reserve now, if any."""
    latest = cron.latest(max(since, mark.passed), now)
    if (reserved := mark.reserved) is None or now >= reserved.until + _RESCUE_SECONDS:
        return latest
    if reserved.token == token:  # Its own push failed: that is downtime, however long it lasts.
        return max(reserved.tick, latest or 0.0)
    return None if now < reserved.until else reserved.tick


def tick_job_id(name: str, tick: float) -> str:
    """The same in every process, so that a backend can tell a repeated push. Sorts by time."""
    digest = hashlib.blake2b(name.encode(), digest_size=10).hexdigest()
    return f"{round(tick * 1000):012x}{digest}"
