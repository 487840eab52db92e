"""Any number of recordings as one stream of events, with a warning for each part that cannot be read."""

import glob
import io
import logging
import os
import re
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import IO, Any, Self, TypeAlias, cast

from eventbus import Event, record_event
from eventbus._core.rebuild import KnownSpans
from eventbus.recording._files import behind_link, identity_of, in_sets, members_of, split_name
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


Sources: TypeAlias = Source | Iterable[Source]
_Watch = Callable[[Iterator[bytes]], Iterable[bytes]]

# Enough to hold the first event's id.
_HEAD_BYTES = 256


def distinct_paths(arguments: Iterable[str]) -> list[str]:
    """Rotated sets come oldest first. Fails on a missing file before any is read. One named twice would count twice."""
    paths: dict[str, str] = {}
    for argument in arguments:
        # Windows shells leave wildcards to the program, and so does Python.
        matches = [] if os.path.exists(argument) else sorted(glob.glob(argument))
        for path in matches or [argument]:
            if path == "-":
                if sys.stdin is None:
                    raise ValueError("standard input is closed")
            elif not matches:
                os.stat(path)
            paths.setdefault(os.path.realpath(path), path)
    return [path for members in in_sets(paths.values()).values() for path in members]


class _File:
    """A file as it was when reading began, whatever a rotation has named it since."""

    def __init__(self, path: str) -> None:
        self.name = path
        with open(path, "rb") as file:
            self._head = file.read(_HEAD_BYTES)
            status = os.fstat(file.fileno())
        # Only what is there now, or a replay that is recorded to the same file would never end.
        self.size, self.identity = status.st_size, identity_of(status)

    def chunks(self) -> Iterator[bytes]:
        for path in self._names():
            with suppress(FileNotFoundError), open(path, "rb") as file:
                # A new file may be given the number of one that was deleted.
                if identity_of(os.fstat(file.fileno())) == self.identity and file.read(len(self._head)) == self._head:
                    file.seek(0)
                    yield from chunks_of(file, self.size)
                    return
        logger.warning("%s was deleted or replaced before it could be read", self.name)

    def _names(self) -> Iterator[str]:
        yield self.name
        for _ in range(3):  # it may move again
            members = members_of(split_name(self.name)[0])
            yield from (path for path, identity in members.items() if identity == self.identity)


class _Stream:
    size = identity = None

    def __init__(self, source: Source, copy: IO[bytes] | None) -> None:
        self.name = name_of(source)
        self._source = source
        self._copy = copy

    def chunks(self) -> Iterator[bytes]:
        if self._copy and self._copy.tell():
            self._copy.seek(0)
            yield from chunks_of(self._copy)
            return
        source = sys.stdin if self._source == "-" else self._source
        with ExitStack() as stack:
            file = stack.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
            for chunk in chunks_of(getattr(file, "buffer", file)):
                if self._copy:
                    self._copy.write(chunk)
                yield chunk


class Inputs:
    """With `twice`, what comes from a pipe is kept in a private temporary file until `with` ends."""

    def __init__(self, sources: Sources, *, twice: bool = False) -> None:
        is_one = isinstance(sources, str | bytes | os.PathLike | io.IOBase) or hasattr(sources, "read")
        given = [cast(Source, sources)] if is_one else list(cast(Iterable[Source], sources))
        if not given:
            raise ValueError("no recording was given")
        self._stack = ExitStack()
        self._twice = twice
        self._was_read = False
        names = [os.fsdecode(source) for source in given if isinstance(source, str | bytes | os.PathLike)]
        self._parts = self._snapshot(names)
        self._parts += [self._stream(source) for source in given if not isinstance(source, str | bytes | os.PathLike)]

    @property
    def size(self) -> int | None:
        sizes = [part.size for part in self._parts if part.size is not None]
        return sum(sizes) if len(sizes) == len(self._parts) else None

    def warn_of_older_files(self) -> None:
        """Totals over the newest file alone would look whole."""
        read = {part.identity for part in self._parts}
        for part in self._parts:
            if part.identity and not split_name(part.name)[1]:
                newest = behind_link(part.name)
                older = [path for path, one in members_of(newest).items() if one not in read and path != newest]
                if older:
                    message = "%s has rotated files that are not read, such as %s; name them all with %s*"
                    logger.warning(message, part.name, older[-1], newest)

    def events(self, watch: _Watch = iter) -> Iterator[Event]:
        """An empty file among others is only a warning: not every worker has something to record."""
        quiet, self._was_read = self._was_read, True
        empty = 0
        for part in self._parts:
            try:
                yield from parse_events(watch(part.chunks()), part.name, quiet=quiet)
            except NoEventsError as error:
                if (empty := empty + 1) == len(self._parts):
                    raise
                if not quiet:
                    logger.warning("%s", error)

    def _snapshot(self, names: list[str]) -> list[_File | _Stream]:
        """Taken again if a set rotated meanwhile, as a file could then be missed or met twice."""
        while True:
            paths = distinct_paths(names)
            before = _sets_of(paths)
            try:
                files = {path: _File(path) for path in paths if path != "-" and _is_file(path)}
            except FileNotFoundError:
                if _sets_of(paths) == before and distinct_paths(names) == paths:
                    raise
                continue
            if _sets_of(paths) == before and distinct_paths(names) == paths:
                return [files.get(path) or self._stream(path) for path in paths]

    def _stream(self, source: Source) -> _Stream:
        return _Stream(source, self._stack.enter_context(tempfile.TemporaryFile()) if self._twice else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


def _is_file(path: str) -> bool:
    return stat.S_ISREG(os.stat(path).st_mode)


def _sets_of(paths: list[str]) -> list[object]:
    return [members_of(base) for base, members in in_sets(paths).items() if len(members) > 1]


def read_events(path: Sources) -> Iterator[Event]:
    """Stream the events of a recording: a path or a pattern, "-" for standard input, an open file, or a list of those.

    A line that is not an event is skipped with a logged warning. Raises `RecordingError` if the files hold no
    events, or on reaching a line of a newer format version.
    """
    yield from Inputs(path).events()


def replay(path: Sources) -> int:
    """Record each event of a recording again, for the current listeners, and return how many there were."""
    count = 0
    for event in read_events(path):
        record_event(event)
        count += 1
    return count
