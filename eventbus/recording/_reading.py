"""The events in a recording's bytes, and saying what could not be read."""

import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any, TypeAlias

from eventbus import Event
from eventbus._core.rebuild import KnownSpans
from eventbus.recording._lines import (
    CHUNK_BYTES,
    MAX_LINE_CHARACTERS,
    Damaged,
    NoEventsError,
    RecordingError,
    UnreadableError,
    decode_line,
    read_lines,
)

Source: TypeAlias = str | os.PathLike[str] | IO[bytes] | IO[str]

logger = logging.getLogger("eventbus.recording")

_MAX_WARNINGS = 20
_MAX_UNTIMED = 1000
_TOO_LONG = [f"it is longer than {MAX_LINE_CHARACTERS:,} characters"]
_INDENTED_OR_ARRAY = re.compile(r"[\s\ufeff]*(\{\s*$|\[\s*($|\{))")


def name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return "standard input" if source == "-" else os.fsdecode(source)
    return str(getattr(source, "name", "the stream"))


def chunks_of(file: Any, limit: int = sys.maxsize) -> Iterator[bytes]:
    # read1 returns what a pipe has now, where read would wait for a whole chunk.
    read = getattr(file, "read1", file.read)
    while chunk := read(min(CHUNK_BYTES, limit)):
        limit -= len(chunk)
        yield chunk.encode(errors="surrogatepass") if isinstance(chunk, str) else chunk


def parse_events(chunks: Iterable[bytes], name: str, *, live: bool = False, quiet: bool = False) -> Iterator[Event]:
    """`live` is for a file that has no end to wait for, so that every warning comes at once."""
    skips = _Skips(name, live)
    spans: KnownSpans = {}
    clock = _Clock()
    number = 0
    try:
        for number, line in enumerate(read_lines(chunks), 1):
            for found in _TOO_LONG if line is None else decode_line(line, spans):
                if isinstance(found, str):
                    if not quiet:
                        skips.add(number, found, line)
                    continue
                if not skips.has_events:
                    skips.has_events = True
                    skips.release()
                if isinstance(found, Damaged):
                    if not quiet:
                        skips.add_damaged(number, found.keys)
                    if "timestamp" in found.keys:
                        yield from clock.place(found.event)
                        continue
                    found = found.event
                clock.time = found.timestamp
                if clock.waiting:
                    yield from clock.release()
                yield found
    except UnreadableError as error:
        if not skips.has_events:
            raise RecordingError(f"{name} cannot be read: {error}") from None
        if not quiet:
            logger.warning("%s: skipped everything after line %d: %s", name, number, error)
    except RecordingError as error:
        raise RecordingError(f"{name}, line {number}: {error}") from None
    yield from clock.release()
    skips.finish()


class _Clock:
    """Gives an event with an impossible time that of the line before it, or at a file's start the line after it."""

    def __init__(self) -> None:
        self.time: int | None = None
        self.waiting: list[Event] = []

    def place(self, event: Event) -> list[Event]:
        self.waiting.append(event)
        return [] if self.time is None and len(self.waiting) < _MAX_UNTIMED else self.release()

    def release(self) -> list[Event]:
        events, self.waiting = self.waiting, []
        for event in events:
            object.__setattr__(event, "timestamp", self.time or 0)
        return events


class _Skips:
    """Holds warnings back until the first event, so that a file of another kind gets one message, not hundreds."""

    def __init__(self, name: str, live: bool) -> None:
        self.has_events = False
        self._live = live
        self._name = name
        self._count = self._damaged = 0
        self._held: list[tuple[int, str]] = []
        self._cause = "it is empty, so either no event reached the recorder or only_on_error or keep let no run through"

    def add(self, number: int, reason: str, line: str | None) -> None:
        self._count += 1
        if self._count == 1:
            self._cause = f"line {number} is not an event ({reason})"
            if _INDENTED_OR_ARRAY.match(line or "."):
                self._cause = "it is indented JSON or an array, not one object a line; `jq -c` converts it"
        if self._count <= _MAX_WARNINGS or self._live:
            self._held.append((number, reason))
        if self.has_events or self._live:
            self.release()

    def add_damaged(self, number: int, keys: list[str]) -> None:
        self._damaged += 1
        if self._damaged <= _MAX_WARNINGS or self._live:
            for key in dict.fromkeys(keys):
                unknown = f"{'the usage' if 'token_usage' in key else 'it'} is read as unknown"
                result = "the time of a line beside it is used" if key == "timestamp" else unknown
                logger.warning("%s, line %d: %s is impossible, so %s", self._name, number, key, result)

    def release(self) -> None:
        for number, reason in self._held:
            logger.warning("%s: skipped line %d: %s", self._name, number, reason)
        self._held.clear()

    def finish(self) -> None:
        if not self.has_events:
            raise NoEventsError(f"{self._name} holds no events: {self._cause}")
        if self._count > _MAX_WARNINGS and not self._live:
            logger.warning("%s: skipped %d more lines", self._name, self._count - _MAX_WARNINGS)
        if self._damaged > _MAX_WARNINGS and not self._live:
            logger.warning("%s: %d more lines have an impossible number", self._name, self._damaged - _MAX_WARNINGS)
