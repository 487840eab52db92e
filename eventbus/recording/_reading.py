"""Any number of recordings as one stream of events, with a warning for each part that cannot be read."""

import glob
import gzip
import io
import json
import logging
import os
import re
import sqlite3
import stat
import sys
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import IO, Any, TypeAlias, cast

from eventbus import Event, record_event
from eventbus._support.fork import identity_of
from eventbus.recording._files import behind_link, in_sets, members_of, split_name
from eventbus.recording._lines import Damaged, Decoder, RecordingError

Source: TypeAlias = str | os.PathLike[str] | IO[bytes] | IO[str]
Sources: TypeAlias = Source | Iterable[Source]

logger = logging.getLogger("eventbus.recording")

CHUNK_BYTES = 1 << 16
_MAX_LINE = 1 << 27
_MAX_WARNINGS = 20
_MAX_UNTIMED = _MAX_RECENT = 1000
_FIND = "SELECT 1 FROM seen WHERE time = ? AND id = ?"
# Enough to hold the first event's id.
_HEAD_BYTES = 256
_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"BZh9": "bzip2", b"\xfd7zX": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_INDENTED_OR_ARRAY = re.compile(r"[\s\ufeff]*(\{\s*$|\[\s*($|\{))")
# The errors after which the rest of a file cannot be read.
_STOPS: dict[type[Exception], str] = {
    EOFError: "its gzip data is cut short",
    gzip.BadGzipFile: "its gzip data is damaged",
    zlib.error: "its gzip data is damaged",
    UnicodeDecodeError: "its text is cut short or not in one encoding; save it as UTF-8",
}


class NoEventsError(RecordingError):
    """A file holds no events, which need not stop the reading of other files."""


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


class _Chunks(io.RawIOBase):
    """Chunks as a file, with its first four bytes as `head`."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks, self._unread = iter(chunks), b""
        while len(self._unread) < 4 and (chunk := next(self._chunks, b"")):
            self._unread += chunk
        self.head = self._unread[:4]

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread or next(self._chunks, b"")
        size = min(len(buffer), len(data))
        buffer[:size], self._unread = data[:size], data[size:]
        return size


def _lines_in(chunks: Iterable[bytes]) -> Iterator[str | None]:
    """Each line, or None for one past the limit. A byte that is not UTF-8 becomes a lone surrogate."""
    file = _Chunks(chunks)
    if file.head.startswith(b"\x1f\x8b"):
        file = _Chunks(chunks_of(gzip.GzipFile(fileobj=io.BufferedReader(file))))
    if archive := _OTHER_ARCHIVES.get(file.head):
        raise RecordingError(f"it is compressed with {archive}; unpack it first")
    # A power cut can leave zeros, which say nothing of the encoding.
    encoding = json.detect_encoding(file.head if any(file.head) else b"")
    text = io.TextIOWrapper(io.BufferedReader(file, CHUNK_BYTES), encoding, "surrogateescape")
    while line := text.readline(_MAX_LINE + 1):
        yield line if (is_whole := len(line) <= _MAX_LINE or line.endswith("\n")) else None
        while not is_whole and line and not line.endswith("\n"):
            line = text.readline(CHUNK_BYTES)


def parse_events(chunks: Iterable[bytes], name: str, *, live: bool = False, quiet: bool = False) -> Iterator[Event]:
    """`live` is for a file that has no end to wait for, so that every warning comes at once."""
    decoder, warnings = Decoder(), _Warnings(name, live, quiet)
    cause = "it is empty, so either no event reached the recorder or only_on_error or keep let no run through"
    # An event with an impossible time gets that of the line before it, or at the file's start of the line after it.
    time, untimed = None, list[Event]()
    number, has_events = 0, False
    try:
        for number, line in enumerate(_lines_in(chunks), 1):
            for found in [f"it is longer than {_MAX_LINE:,} characters"] if line is None else decoder.decode(line):
                if isinstance(found, str):
                    if warnings.add("were skipped", f"{name}: skipped line {number}: {found}") == 1:
                        cause = f"line {number} is not an event ({found})"
                        if _INDENTED_OR_ARRAY.match(line or "."):
                            cause = "it is indented JSON or an array, not one object a line; `jq -c` converts it"
                    continue
                if not has_events:
                    has_events = True
                    warnings.release()
                if isinstance(found, Damaged):
                    found, reasons, is_timeless = found
                    warnings.add("are damaged", *(f"{name}, line {number}: {reason}" for reason in reasons))
                    if is_timeless:
                        untimed.append(found)
                        if time is not None or len(untimed) >= _MAX_UNTIMED:
                            yield from _timed(untimed, time)
                        continue
                time = found.timestamp
                if untimed:
                    yield from _timed(untimed, time)
                yield found
    except tuple(_STOPS) as error:
        if not has_events:
            raise RecordingError(f"{name} cannot be read: {_STOPS[type(error)]}") from None
        warnings.add("are lost", f"{name}: skipped everything after line {number}: {_STOPS[type(error)]}")
    except RecordingError as error:
        raise RecordingError(f"{name}, line {number}: {error}" if number else f"{name}: {error}") from None
    yield from _timed(untimed, time)
    if not has_events:
        raise NoEventsError(f"{name} holds no events: {cause}")
    warnings.finish()


def _timed(events: list[Event], time: int | None) -> Iterator[Event]:
    for event in events:
        object.__setattr__(event, "timestamp", time or 0)
    yield from events
    events.clear()


class _Warnings:
    """They are held back until the first event, so that a file of another kind gets one message, not hundreds."""

    def __init__(self, name: str, live: bool, quiet: bool) -> None:
        self._name = name
        self._limit = 0 if quiet else sys.maxsize if live else _MAX_WARNINGS
        self._is_holding = not live
        self._held: list[str] = []
        self._counts = Counter[str]()

    def add(self, kind: str, *messages: str) -> int:
        """Returns how many lines have had this kind of warning."""
        self._counts[kind] += 1
        if self._counts[kind] <= self._limit:
            self._held += dict.fromkeys(messages)
        if not self._is_holding:
            self.release()
        return self._counts[kind]

    def release(self) -> None:
        for message in self._held:
            logger.warning("%s", message)
        self._held, self._is_holding = [], False

    def finish(self) -> None:
        for kind, count in self._counts.items():
            if count > self._limit > 0:
                logger.warning("%s: %d more lines %s", self._name, count - self._limit, kind)


def _each_once(events: Iterable[Event]) -> Iterator[Event]:
    """All but the latest ids are in a private temporary database, which moves to disk past a few megabytes."""
    recent: dict[tuple[int, int], None] = {}
    stored_until = -1
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as stored:
            stored.execute("CREATE TABLE seen (time, id, PRIMARY KEY (time, id)) WITHOUT ROWID")
            for event in events:
                identity = event.timestamp, hash((event.event_id, type(event)))
                if identity in recent or (identity[0] <= stored_until and stored.execute(_FIND, identity).fetchone()):
                    continue
                recent[identity] = None
                if len(recent) >= _MAX_RECENT:
                    stored.executemany("INSERT INTO seen VALUES (?, ?)", recent)
                    stored_until, recent = max(stored_until, max(recent)[0]), {}
                yield event
    except sqlite3.OperationalError as error:
        raise OSError(f"a temporary file cannot be written ({error}); set TMPDIR to a folder with room") from None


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
            # Only what is there now, or a replay that is recorded to the same file would never end.
            self.size, self.identity = os.fstat(file.fileno()).st_size, identity_of(file.fileno())

    def chunks(self) -> Iterator[bytes]:
        for path in self._names():
            with suppress(FileNotFoundError), open(path, "rb") as file:
                # A new file may be given the number of one that was deleted.
                if identity_of(file.fileno()) == self.identity and file.read(len(self._head)) == self._head:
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


class Inputs(ExitStack):
    """With `twice`, what comes from a pipe is kept in a private temporary file until `with` ends."""

    def __init__(self, sources: Sources, *, twice: bool = False) -> None:
        is_one = isinstance(sources, str | bytes | os.PathLike | io.IOBase) or hasattr(sources, "read")
        given = [cast(Source, sources)] if is_one else list(cast(Iterable[Source], sources))
        if not given:
            raise ValueError("no recording was given")
        super().__init__()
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

    def events(self, watch: Callable[[Iterator[bytes]], Iterable[bytes]] = iter) -> Iterator[Event]:
        """An event that is on several lines, as in a file and its extract, comes once."""
        return _each_once(self.every_line(watch))

    def every_line(self, watch: Callable[[Iterator[bytes]], Iterable[bytes]] = iter) -> Iterator[Event]:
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
                files = {path: _File(path) for path in paths if path != "-" and stat.S_ISREG(os.stat(path).st_mode)}
            except FileNotFoundError:
                if _sets_of(paths) == before and distinct_paths(names) == paths:
                    raise
                continue
            if _sets_of(paths) == before and distinct_paths(names) == paths:
                return [files.get(path) or self._stream(path) for path in paths]

    def _stream(self, source: Source) -> _Stream:
        return _Stream(source, self.enter_context(tempfile.TemporaryFile()) if self._twice else None)


def _sets_of(paths: list[str]) -> list[object]:
    return [members_of(base) for base, members in in_sets(paths).items() if len(members) > 1]


def read_events(path: Sources) -> Iterator[Event]:
    """Stream the events of a recording: a path or a pattern, "-" for standard input, an open file, or a list of those.

    A line that is not an event is skipped with a logged warning. Raises `RecordingError` if the files hold no
    events, or on reaching a line of a newer format version.
    """
    yield from Inputs(path).every_line()


def replay(path: Sources) -> int:
    """Record each event of a recording again, once, for the current listeners, and return how many there were."""
    count = 0
    for event in Inputs(path).events():
        record_event(event)
        count += 1
    return count
