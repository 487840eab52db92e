"""A recording's files: the names of a rotated set, and appending whole lines to a file that others may share."""

import errno
import glob
import io
import logging
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from eventbus._support.fork import identity_of, lazy_import
from eventbus.recording._lines import Joiner, Line

_BACKUP = re.compile(r"(.+)\.([1-9]\d{0,5})(?:\.gz)?", re.DOTALL)


def split_name(path: str) -> tuple[str, int]:
    """The set's newest file, and how many rotations older this one is."""
    match = _BACKUP.fullmatch(path)
    return (match[1], int(match[2])) if match else (path, 0)


def behind_link(path: str) -> str:
    """A recording rotates beside the file that its link points to."""
    return os.path.realpath(path) if os.path.islink(path) else path


def in_sets(paths: Iterable[str]) -> dict[str, list[str]]:
    """Each set's paths, oldest first, under its newest file's name."""
    sets: dict[str, list[str]] = {}
    for path in paths:
        sets.setdefault(split_name(os.path.realpath(path))[0], []).append(path)
    return {base: sorted(members, key=lambda path: -split_name(path)[1]) for base, members in sets.items()}


def members_of(base: str) -> dict[str, object]:
    """The files of a set, oldest first, as they were at one moment."""
    members = _list(base := behind_link(base))
    while members != (members := _list(base)):
        pass
    return members


def _list(base: str) -> dict[str, object]:
    backups = [path for path in glob.glob(glob.escape(base) + ".[1-9]*") if split_name(path)[0] == base]
    paths = [*sorted(backups, key=lambda path: -split_name(path)[1]), base]
    return {path: identity for path in paths if (identity := identity_of(path))}


def shift(base: str, backups: int) -> None:
    """Make `base` the first backup. Every step is one rename, and the next shift fills a gap that a kill leaves."""
    free = next((number for number in range(1, backups) if not os.path.lexists(f"{base}.{number}")), backups)
    for number in range(free, 0, -1):
        os.replace(f"{base}.{number - 1}" if number > 1 else base, f"{base}.{number}")


logger = logging.getLogger("eventbus.recording")


def open_private(path: str | os.PathLike[str], mode: str) -> io.FileIO:
    """Open a file for writing, and take away any access that others than its owner have."""
    file = io.FileIO(os.fspath(path), mode, opener=lambda name, flags: os.open(name, flags, 0o600))
    permissions = os.fstat(file.fileno()).st_mode
    if os.name == "posix" and stat.S_ISREG(permissions) and permissions & 0o077:
        try:
            os.fchmod(file.fileno(), permissions & 0o700)
        except OSError as error:
            logger.warning("Others can read %s, and that cannot be changed: %s", file.name, error.strerror)
    return file


_ROTATION_WAIT_SECONDS = 1
_RETRY_SECONDS = 10
_UNKNOWN_SIZE = sys.maxsize
_DESCRIPTOR_PATH = re.compile(r"/(dev|proc/\w+)/fd/")


class Appender:
    """Not for several threads at once. Only a rotation takes a lock, which a killed process gives up."""

    _descriptor = -1

    def __init__(self, path: str | os.PathLike[str], max_bytes: int | None, backups: int) -> None:
        self.is_closed = False
        self._max_bytes = max_bytes
        self._backups = backups
        self._rotate_after = 0.0
        self._open(path)
        # The program may change its folder later.
        self._path = os.fsdecode(path) if os.path.isabs(path) else os.path.join(os.getcwd(), os.fsdecode(path))
        # A pipe that is opened again may block, and a path that names a descriptor may lead to another file by then.
        self._follows_path = stat.S_ISREG(self._status.st_mode) and not _DESCRIPTOR_PATH.match(self._path)
        if max_bytes and not self._follows_path:
            self.close()
            raise ValueError(f"max_bytes needs a regular file, and {os.fsdecode(path)} is not one")

    def append(self, lines: Sequence[Line]) -> tuple[int, str]:
        """One appending write, which other processes' writes cannot split. Returns the lines lost, and why."""
        try:
            size, data = self._prepare(lines)
            is_full = self._max_bytes and size and size + len(data) > self._max_bytes
            if is_full and time.monotonic() >= self._rotate_after:
                self._rotate()
                size, data = self._prepare(lines)
        except OSError as error:
            return len(lines), f"the file is gone or was closed, and opening it again failed: {error.strerror}"
        written = 0
        try:
            while written < len(data):
                written += os.write(self._descriptor, data[written:])
        except OSError as error:
            if error.errno == errno.EBADF:  # the program closed our descriptor, and now reads this file through it
                self._descriptor = -1
                return self.append(lines)
            return min(data.count(b"\n", written), len(lines)), f"the write failed: {error.strerror}"
        finally:
            if written:
                self._is_mid_line = data[written - 1] != 10
        self._least_size = size + written
        return 0, ""

    def close(self) -> None:
        self.is_closed = True
        self._close_file()

    def __del__(self) -> None:
        self._close_file()

    def _open(self, path: str | os.PathLike[str]) -> None:
        # A bare descriptor, as a file object would close its number at last, whoever had that by then.
        with open_private(path, "ab") as file:
            if file.fileno() != self._descriptor:
                self._close_file()
            self._descriptor, self._status = os.dup(file.fileno()), os.fstat(file.fileno())
        self._is_mid_line = self._status.st_size > 0 and _ends_mid_line(path)
        self._least_size = _UNKNOWN_SIZE

    def _own_status(self) -> os.stat_result | None:
        """None if the program has closed our descriptor, as daemons do. Its number may be another file's by now."""
        try:
            status = os.fstat(self._descriptor)
        except OSError:
            return None
        return status if status.st_ino == self._status.st_ino and status.st_dev == self._status.st_dev else None

    def _close_file(self) -> None:
        descriptor, is_ours, self._descriptor = self._descriptor, self._own_status(), -1
        try:
            if is_ours:
                os.write(descriptor, b"")  # fails if the program reads this file through our number
                os.close(descriptor)
        except OSError as error:  # a network file system may report a full disk only now
            if error.errno != errno.EBADF:
                logger.warning("A recording may be incomplete: closing it failed: %s", error.strerror)

    def _prepare(self, lines: Sequence[Line]) -> tuple[int, bytes]:
        """The file's size, and the bytes to add to it."""
        size = self._follow_path().st_size
        # Only lines that are surely in this file can be referred to: it may be new or emptied, or a write has failed.
        if size < self._least_size:
            self._joiner = Joiner(standalone=not stat.S_ISREG(self._status.st_mode))
        self._least_size = _UNKNOWN_SIZE
        data = self._joiner.join(lines, size)
        return size, b"\n" + data if self._is_mid_line else data

    def _follow_path(self) -> os.stat_result:
        """At every write, since one to a deleted file or to another's succeeds, and the event would be lost."""
        own = self._own_status()
        if not self._follows_path:
            if own is None:
                raise OSError(errno.EBADF, "its path does not lead back to it")
            return own
        try:
            if own and (there := os.stat(self._path)).st_ino == own.st_ino and there.st_dev == own.st_dev:
                return own
        except OSError:
            pass
        try:
            self._open(self._path)
        except OSError:
            if own and own.st_nlink and self._own_status():  # the old file will do
                return own
            raise
        return self._status

    def _rotate(self) -> None:
        try:
            with self._alone():
                if os.path.samestat(os.stat(self._path), self._status):  # or another process was first
                    shift(os.path.realpath(self._path), self._backups)
        except FileNotFoundError:
            pass
        except OSError as error:
            if not self._rotate_after:
                logger.warning("%s cannot be rotated, so it grows past max_bytes: %s", self._path, error.strerror)
            self._rotate_after = time.monotonic() + _RETRY_SECONDS

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if sys.platform == "win32":  # where a file that anyone has open cannot be renamed
            self._close_file()
            yield
            return
        with lazy_import():
            import fcntl

        # Opened anew, because forked processes would share the lock of an inherited descriptor.
        with open(self._path, "ab", buffering=0, opener=lambda name, _: os.open(name, os.O_WRONLY)) as file:
            deadline = time.monotonic() + _ROTATION_WAIT_SECONDS
            while True:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:  # its holder may be suspended
                        raise
                    time.sleep(0.001)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)


def _ends_mid_line(path: str | os.PathLike[str]) -> bool:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:  # seeking fails in an empty file
            file.seek(-1, os.SEEK_END)
            if file.read(1) == b"\n":
                return False
            # Another process may be halfway through a write. Changing the file's metadata waits for that to end.
            with suppress(OSError):
                os.utime(path)
            return not file.read(1)
    return False
