"""Any number of recordings as one stream of events, the same each time that it is read."""

import glob
import io
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import IO, Self, TypeAlias, cast

from eventbus import Event
from eventbus.recording._lines import NoEventsError
from eventbus.recording._reading import Source, chunks_of, logger, name_of, parse_events
from eventbus.recording._rotated import behind_link, identity_of, in_sets, members_of, split_name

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
