"""A recording's lines: their format, and splitting bytes into them."""

import codecs
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from eventbus import ChargeEvent, Event, MaskingPolicy, ModelCallEndEvent, is_masked
from eventbus._core.rebuild import KnownSpans, rebuild
from eventbus._records.flatten import Writer
from eventbus._spend.money import Cost, keys_for, recorded_cost
from eventbus._support.encoding import to_json

CHUNK_BYTES = 1 << 16
MAX_LINE_CHARACTERS = 1 << 27

_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"BZh9": "bzip2", b"\xfd7zX": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


class UnreadableError(Exception):
    """The rest of the file cannot be read."""


def read_lines(chunks: Iterable[bytes]) -> Iterator[str | None]:
    """Each line, or None for one past the limit. A byte that is not UTF-8 becomes a lone surrogate."""
    head, chunks = _peek(chunks)
    if head.startswith(_GZIP):
        head, chunks = _peek(_gunzip(chunks))
    if archive := _OTHER_ARCHIVES.get(head):
        raise UnreadableError(f"it is compressed with {archive}; unpack it first")
    encoding = _encoding_of(head)
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if encoding == "utf-8" else "replace")
    decode = io.IncrementalNewlineDecoder(decoder, translate=True).decode
    parts: list[str] = []
    size = 0
    for chunk in chain(chunks, [None]):
        first, *rest = decode(chunk or b"", chunk is None).split("\n")
        size += len(first)
        if size <= MAX_LINE_CHARACTERS:
            parts.append(first)
        if rest or chunk is None:
            yield "".join(parts) if size <= MAX_LINE_CHARACTERS else None
            yield from rest[:-1]
            parts = rest[-1:]
            size = sum(map(len, parts))


def _peek(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    rest, head = iter(chunks), b""
    for chunk in rest:
        if len(head := head + chunk) >= 4:
            break
    return head[:4], chain([head], rest)


def _encoding_of(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    zeros = "".join("x" if byte else "0" for byte in head)
    return {"x0x0": "utf-16-le", "0x0x": "utf-16-be"}.get(zeros, "utf-8")


def _gunzip(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Unlike `gzip.open`, this gives everything that precedes a cut, and needs no seekable file."""
    member = None
    try:
        for data in chunks:
            while data := data if member else data.lstrip(b"\0"):
                member = member or zlib.decompressobj(wbits=31)
                yield member.decompress(data, CHUNK_BYTES)
                data = member.unconsumed_tail
                if member.eof:
                    data, member = member.unused_data, None
        if member:
            yield member.flush()
            if not member.eof:
                raise UnreadableError("its gzip data is cut short")
    except zlib.error:
        raise UnreadableError("its gzip data is damaged") from None


FORMAT_VERSION = 1

# How every line that we write begins, which finds a record that follows a torn one on the same line.
_OPENING = '{"format_version":'
_LINE_PREFIX = f"{_OPENING}{FORMAT_VERSION},".encode()
_MAX_OPENINGS = 32
# A byte order mark is mid-file where files were joined, NULs follow a power cut, and DOS tools end files with ^Z.
_PADDING = " \t\r\n\ufeff\0\x1a"
_UP_TO_LAST_BAD_BYTE = re.compile(".*[\udc80-\udcff]")

# Nanoseconds since 1970 fill 63 bits in the year 2262.
_END_OF_TIME = 1 << 63

_decode = json.JSONDecoder().raw_decode


class RecordingError(ValueError):
    """A file cannot be read as a recording. The message names the file and the cause."""


class NoEventsError(RecordingError):
    """A file holds no events, which need not stop the reading of other files."""


class Damaged(NamedTuple):
    """An event that is read without some numbers, as no real event could have them."""

    event: Event
    #: If "timestamp" is among them, the event's own is 0.
    keys: list[str]


def encode_line(event: Event, masking: MaskingPolicy, cost: Cost | None = None) -> bytes:
    """`cost` is that of the paid call which the event ends. One that was read from a recording is written again."""
    info = event.to_tracing_info(masking=masking)
    if cost := cost or recorded_cost(event):
        writer = Writer(masking)
        info = info | {key: writer.clear(key, value) for key, value in keys_for(cost).items()}
    return _LINE_PREFIX + to_json(info)[1:] + b"\n"


def decode_line(line: str, spans: KnownSpans) -> Iterable[Event | Damaged | str]:
    """The events on a line, and the reason for each part of it that is none. No reason quotes the line."""
    if line.isascii():
        try:
            value, end = _decode(line)
        except (ValueError, RecursionError):
            return _decode_unusual(line)
        if end == len(line):
            return (_as_event(value, spans),)
    return _decode_unusual(line)


def _decode_unusual(line: str) -> Iterator[Event | Damaged | str]:
    line = line.strip(_PADDING)
    if not line.isascii() and (undecodable := _UP_TO_LAST_BAD_BYTE.match(line)):
        yield from _salvage(line[undecodable.end() :], "it is not UTF-8 text")
        return
    position = 0
    while position < len(line):
        try:
            value, position = _decode(line, position)
        except (ValueError, RecursionError):
            yield from _salvage(
                line[position:], "it is torn or invalid JSON" if line[position] == "{" else "it is not JSON"
            )
            return
        event = _as_event(value, {})
        if isinstance(event, str) and position < len(line):
            yield from _salvage(line[position:], "it is not JSON")
            return
        yield event
        while position < len(line) and line[position] in _PADDING:
            position += 1


def _salvage(text: str, reason: str) -> Iterator[Event | Damaged | str]:
    for start in islice(_openings_from_the_end(text), _MAX_OPENINGS):
        try:
            value, end = _decode(text, start)
        except (ValueError, RecursionError):
            continue
        if end == len(text):
            yield "it is torn or foreign up to its last record, which is kept"
            yield _as_event(value, {})
            return
    yield reason


def _openings_from_the_end(text: str) -> Iterator[int]:
    start = len(text)
    while (start := text.rfind(_OPENING, 0, start)) >= 0:
        yield start


def _as_event(value: Any, spans: KnownSpans) -> Event | Damaged | str:
    if not isinstance(value, dict):
        return "it is not a JSON object"
    version = value.get("format_version", FORMAT_VERSION)
    if version is not FORMAT_VERSION and (reason := _check_version(version)):
        return reason
    try:
        if type(time := value.get("timestamp")) is float:  # a tool that holds every number as a double rewrote the line
            value = json.loads(json.dumps(value), parse_float=_whole_if_possible)
            time = value["timestamp"]
        is_timeless = isinstance(time, int | float) and not 0 <= time < _END_OF_TIME
        if is_timeless:
            value["timestamp"] = 0
        impossible: list[str] = []
        event = rebuild(value, spans, impossible)
    except (ValueError, TypeError, RecursionError) as error:
        return str(error)
    if isinstance(event, ChargeEvent) and is_masked(event.cost):
        event = _as_gap(event)
    return Damaged(event, impossible + ["timestamp"] * is_timeless) if impossible or is_timeless else event


def _as_gap(charge: ChargeEvent) -> Event:
    """A charge has no way to be unknown. As a paid call without usage, it shows in every total that lacks it."""
    envelope: dict[str, Any] = {"event_id": charge.event_id, "timestamp": charge.timestamp, "span": charge.span}
    return ModelCallEndEvent(operation="charge", model=charge.name or "charge", **envelope)


def _check_version(version: Any) -> str | None:
    if type(version) not in (int, float) or not version >= 1:
        return "its format_version is not a version number"
    if version > FORMAT_VERSION:
        raise RecordingError(
            f"format version {version} is newer than version {FORMAT_VERSION}, which this eventbus reads;"
            " upgrade eventbus"
        )
    return None


def _whole_if_possible(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number
