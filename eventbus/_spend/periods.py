"""The periods of a quota. Each is a window of time, whose name is that of its accounts in a store."""

import functools
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Literal, NamedTuple

from eventbus._support.fork import lazy_import

Period = Literal["minute", "hour", "day", "week", "month"] | None
# How each period's window is named in UTC. No name has a colon, because a colon ends the name in a Redis key.
_NAMES = {"minute": "%Y-%m-%dT%H%M", "hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}
# An account outlives its period by this much, for the calls that straddle the end, and for clocks that differ.
_KEPT_SECONDS = 3600


class Window(NamedTuple):
    name: str
    #: When the window ends, in UTC.
    ends: datetime | None
    #: When a store may forget the window's accounts, in seconds since the epoch, or 0 for never.
    kept_until: int


def check_period(period: Period) -> None:
    if period not in (*_NAMES, None):
        raise ValueError(f"period must be {', '.join(map(repr, _NAMES))} or None, not {period!r}")


def zone_named(name: str) -> tzinfo:
    if not isinstance(name, str):
        raise TypeError(f"timezone is an IANA name, such as 'America/New_York', not {type(name).__name__}")
    if name == "UTC":  # UTC needs no database of time zones
        return UTC
    with lazy_import():
        from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f"timezone must be an IANA name, such as 'America/New_York', and {name!r} is none that this machine knows;"
            " if the name is right, install tzdata"
        ) from None


def window_at(period: Period, nanoseconds: int, zone: tzinfo = UTC) -> Window:
    return _window(period, nanoseconds // (60 * 10**9), zone)


@functools.lru_cache(maxsize=1024)
def _window(period: Period, minute: int, zone: tzinfo) -> Window:
    if period is None:
        return Window("always", None, 0)
    now = datetime.fromtimestamp(minute * 60, UTC)
    begins, ends = _bounds(period, now, zone)
    # Another zone's window is named by its bounds, so that two names of one zone share their accounts.
    is_as_in_utc = (begins, ends) == _bounds(period, now, UTC)
    name = f"{begins:{_NAMES[period]}}" if is_as_in_utc else f"{begins:%Y-%m-%dT%H%M}/{ends:%Y-%m-%dT%H%M}"
    return Window(name, ends, int(ends.timestamp()) + _KEPT_SECONDS)


def _bounds(period: str, now: datetime, zone: tzinfo) -> tuple[datetime, datetime]:
    local = now.astimezone(zone)
    if period == "minute":
        return now, now + timedelta(minutes=1)
    if period == "hour":
        begins = now - timedelta(minutes=local.minute)
        return begins, begins + timedelta(hours=1)
    if period == "day":
        first = local.date()
        following = first + timedelta(days=1)
    elif period == "week":
        first = local.date() - timedelta(days=local.weekday())
        following = first + timedelta(days=7)
    else:
        first = local.date().replace(day=1)
        following = (first + timedelta(days=32)).replace(day=1)
    return _midnight(first, zone), _midnight(following, zone)


def _midnight(day: date, zone: tzinfo) -> datetime:
    """When a day begins. If a clock change skips midnight, that is at the change; if it repeats it, the first time."""
    return datetime.combine(day, time(), zone).astimezone(UTC)
