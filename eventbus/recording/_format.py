"""One event as one line, and back."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from eventbus import Event, MaskingPolicy, from_tracing_info

FORMAT_VERSION = 1

# How every line that we write begins, which finds a record that follows a torn one on the same line.
_OPENING = '{"format_version":'
_PREFIX = f"{_OPENING}{FORMAT_VERSION},"
_MAX_OPENINGS = 32
# A byte order mark is mid-file where files were joined, NULs follow a power cut, and DOS tools end files with ^Z.
_PADDING = " \t\r\n\ufeff\0\x1a"

# ASCII survives whatever re-encodes the file. Tracing dicts have no cycles.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder().raw_decode


class RecordingError(ValueError):
    """A file cannot be read as a recording. The message names the file and the cause."""


class NoEventsError(RecordingError):
    """A file holds no events, which need not stop the reading of other files."""


def encode_line(event: Event, masking: MaskingPolicy) -> bytes:
    return f"{_PREFIX}{_encode(event.to_tracing_info(masking=masking))[1:]}\n".encode()


def decode_line(line: str) -> Iterator[Event | str]:
    """The events on a line, and the reason for each part of it that is none. No reason quotes the line."""
    line = line.strip(_PADDING)
    position = 0
    while position < len(line):
        try:
            value, position = _decode(line, position)
        except (ValueError, RecursionError):
            yield from _salvage(line[position:])
            return
        event = _as_event(value)
        if isinstance(event, str) and position < len(line):
            yield from _salvage(line[position:])
            return
        yield event
        while position < len(line) and line[position] in _PADDING:
            position += 1


def _salvage(text: str) -> Iterator[Event | str]:
    for start in islice(_openings_from_the_end(text), _MAX_OPENINGS):
        try:
            value, end = _decode(text, start)
        except (ValueError, RecursionError):
            continue
        if end == len(text):
            yield "it is torn or foreign up to its last record, which is kept"
            yield _as_event(value)
            return
    yield "it is torn, or is not valid JSON" if text.startswith("{") else "it is not JSON"


def _openings_from_the_end(text: str) -> Iterator[int]:
    start = len(text)
    while (start := text.rfind(_OPENING, 0, start)) >= 0:
        yield start


def _as_event(value: Any) -> Event | str:
    if not isinstance(value, dict):
        return "it is not a JSON object"
    version = value.get("format_version", FORMAT_VERSION)
    if type(version) not in (int, float) or not version >= 1:
        return "its format_version is not a version number"
    if version > FORMAT_VERSION:
        raise RecordingError(
            f"format version {version} is newer than version {FORMAT_VERSION}, which this eventbus reads;"
            " upgrade eventbus"
        )
    # Tools that hold numbers as doubles, such as older jq, write 1.7e+18.
    if type(timestamp := value.get("timestamp")) is float and timestamp.is_integer():
        value["timestamp"] = int(timestamp)
    try:
        return from_tracing_info(value)
    except (ValueError, TypeError, RecursionError) as error:
        return str(error)
