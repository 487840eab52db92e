"""A moment, as people type it."""

import argparse
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

_EPOCH = datetime.fromtimestamp(0, UTC)
_UNITS = {
    "seconds": "s sec secs second seconds",
    "minutes": "m min mins minute minutes",
    "hours": "h hr hrs hour hours",
    "days": "d day days",
    "weeks": "w wk week weeks",
}
_SPELLINGS = {spelling: unit for unit, spellings in _UNITS.items() for spelling in spellings.split()}
_AMOUNT = r"(\d+(?:\.\d+)?) ?([a-zA-Z]+) ?"
_CLOCK = re.compile(r"(.*?)[ ,T]+(\d\d?:\d\d.*)", re.IGNORECASE)
_DATE_FORMATS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_EXAMPLES = "write a date (2026-03-14), a time (2026-03-14T09:30, in UTC unless it has an offset) or an age (24h)"


def parse_moment(text: str) -> int:
    """Nanoseconds since the epoch. A date stands for its start, and a time without an offset is in UTC."""
    words = " ".join(text.split())
    try:
        moment = _from_age(words) or _from_calendar(words)
        return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
    except (ValueError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a date or a time; {_EXAMPLES}") from None


def _from_age(words: str) -> datetime | None:
    age = re.sub(r"(?i) ago$", "", words)
    if not re.fullmatch(f"(?:{_AMOUNT})+", age):
        return None
    amounts = re.findall(_AMOUNT, age)
    if any(unit.lower() not in _SPELLINGS for _, unit in amounts):
        return None
    if any(unit == "M" for _, unit in amounts):
        raise argparse.ArgumentTypeError(f"{words!r} may be minutes or months; write min, or days as in 30d")
    parts = (timedelta(**{_SPELLINGS[unit.lower()]: float(number)}) for number, unit in amounts)
    return datetime.now(UTC) - sum(parts, timedelta())


def _from_calendar(words: str) -> datetime:
    words = re.sub(r" ?(UTC|GMT|Z)$", "", words.upper())
    if words == "NOW":
        return datetime.now(UTC)
    if not words.isdigit() or len(words) == 8:  # other digits would be misread as a date and a time
        with suppress(ValueError):
            return datetime.fromisoformat(words)
    date, clock = match.groups() if (match := _CLOCK.fullmatch(words)) else (words, "00:00")
    if clock.endswith(("AM", "PM")):
        form = "%I:%M:%S%p" if clock.count(":") == 2 else "%I:%M%p"
        clock = f"{datetime.strptime(clock.replace(' ', ''), form):%H:%M:%S}"
    return datetime.fromisoformat(f"{_date(date)}T{'0' * (clock[1] == ':')}{clock.replace(' ', '')}")


def _date(words: str) -> str:
    if words in ("TODAY", "YESTERDAY"):
        return (datetime.now(UTC) - timedelta(days=words == "YESTERDAY")).date().isoformat()
    readings = set()
    for form in _DATE_FORMATS:
        with suppress(ValueError):
            readings.add(datetime.strptime(re.sub(r"[-/., ]+", " ", words), form).date().isoformat())
    if len(readings) > 1:
        raise argparse.ArgumentTypeError(f"{words!r} is ambiguous; write {' or '.join(sorted(readings))}")
    if not readings:
        raise ValueError(words)
    return readings.pop()
