"""Notices that a SQLite store's files were removed or replaced, and makes way for a fresh store.

SQLite keeps a log and its index in two files beside the database. If they outlive it while some process has them
open, SQLite takes them for those of the next database by that name, which then fails on every read.
"""

import contextlib
import os
import sys
from collections.abc import Iterator

from eventbus._spend.stores.base import StoreBusyError

_Identity = tuple[int, int]


class StoreFiles:
    def __init__(self, path: str) -> None:
        self._path = path
        # What the database was when it was last opened, and likewise the log's files, by path.
        self._database: _Identity | None = None
        self._log: dict[str, _Identity] = {}
        self._was_moved = False

    def note_opened(self) -> None:
        self._database = _identity(self._path)
        self._log = {path: identity for path in self._log_paths() if (identity := _identity(path))}

    def are_in_place(self) -> bool:
        return _identity(self._path) == self._database and all(_identity(at) == was for at, was in self._log.items())

    def let_go(self) -> None:
        """Call this before closing the connection, while no other file can have the identity of one of its own."""
        if not self.are_in_place():
            self._was_moved = True
            if _identity(self._path) != self._database:
                with contextlib.suppress(OSError, StoreBusyError), self._folder_locked():
                    for path in [path for path, identity in self._log.items() if _identity(path) == identity]:
                        os.remove(path)
        self._log = {}

    def make_way(self) -> bool:
        """Remove a log that has no database. Returns whether an earlier store has been lost."""
        is_lost = self._was_moved or self._database not in (None, _identity(self._path))
        if self._has_no_database():
            with self._folder_locked():
                # The log is looked for first: one that a rival has just made comes with a database.
                orphans = [path for path in self._log_paths() if os.path.exists(path)]
                for path in orphans if self._has_no_database() else ():
                    is_lost = True
                    with contextlib.suppress(FileNotFoundError):
                        os.remove(path)
        self._database, self._was_moved = None, False
        return is_lost

    def _has_no_database(self) -> bool:
        return not (os.path.exists(self._path) and os.path.getsize(self._path))

    def _log_paths(self) -> list[str]:
        return [os.path.realpath(self._path) + suffix for suffix in ("-wal", "-shm")]

    @contextlib.contextmanager
    def _folder_locked(self) -> Iterator[None]:
        """Keeps one process from removing the log of the fresh store that another has just made."""
        if sys.platform == "win32":  # an open file cannot be removed there
            yield
            return
        import fcntl

        folder = os.open(os.path.dirname(os.path.realpath(self._path)), os.O_RDONLY)
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreBusyError from None
            yield
        finally:
            os.close(folder)


def _identity(path: str) -> _Identity | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino
