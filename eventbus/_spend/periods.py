"""The periods of a quota, in UTC."""

import functools
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

Period = Literal["hour", "day", "month"] | None
PERIODS = ("hour", "day", "month", None)
# Long enough for the calls that straddle a period's end, and for clocks that differ.
_KEPT_SECONDS = 3600


class Window(NamedTuple):
    name: str
    ends: datetime | None
    #: When a store may forget it, in seconds since the epoch, or 0 for never.
    kept_until: int


def window_at(period: Period, nanoseconds: int) -> Window:
    return _window(period, nanoseconds // (3600 * 10**9))


@functools.lru_cache(maxsize=16)
def _window(period: Period, hour: int) -> Window:
    if period is None:
        return Window("always", None, 0)
    now = datetime.fromtimestamp(hour * 3600, UTC)
    if period == "hour":
        name, ends = f"{now:%Y-%m-%dT%H}", now + timedelta(hours=1)
    elif period == "day":
        name, ends = f"{now:%Y-%m-%d}", now.replace(hour=0) + timedelta(days=1)
    else:
        name, ends = f"{now:%Y-%m}", (now.replace(day=1, hour=0) + timedelta(days=32)).replace(day=1)
    return Window(name, ends, int(ends.timestamp()) + _KEPT_SECONDS)
