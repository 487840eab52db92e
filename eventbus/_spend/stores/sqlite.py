"""A quota store in one file, for the processes of one machine."""

import contextlib
import json
import os
import sqlite3
import sys
import time
from collections.abc import Iterator
from typing import Any

from eventbus._core import sources
from eventbus._spend.estimates import NOTHING, Tally
from eventbus._spend.stores import base
from eventbus._spend.stores.base import Account, Ask, Change, Decision, Row, StoreBusyError, StoreFormatError
from eventbus._support.encoding import to_json_text
from eventbus._support.fork import identity_of

_APPLICATION_ID = int.from_bytes(b"evbq")
# Free-threaded Python frees another thread's cached statements late, which would keep a closed file open over a fork.
_CACHED_STATEMENTS = 0 if "t" in getattr(sys, "abiflags", "") else 32
# An overloaded machine makes few tries in a second, and whoever has the lock is then slow too.
_TRIES_UNTIL_STUCK = 25
_AMOUNTS = ("cost", "tokens", "llm_calls", "estimated_cost", "estimated_tokens", "estimated_llm_calls")
_SCHEMA = (
    f"""CREATE TABLE accounts (key BLOB NOT NULL, period TEXT NOT NULL, kept_until INTEGER NOT NULL,
    {" INTEGER NOT NULL, ".join(_AMOUNTS)} INTEGER NOT NULL, holds TEXT NOT NULL, UNIQUE (key, period))""",
    "CREATE INDEX accounts_by_age ON accounts (kept_until)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {base.FORMAT_VERSION}",
)
_IDENTIFY = """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version"""
_SELECT = f"SELECT rowid, {', '.join(_AMOUNTS)}, holds FROM accounts WHERE key = ? AND period = ?"
_UPDATE = f"UPDATE accounts SET {' = ?, '.join(_AMOUNTS)} = ?, holds = ? WHERE rowid = ?"
_INSERT = "INSERT INTO accounts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_CLEAR = "DELETE FROM accounts WHERE rowid IN (SELECT rowid FROM accounts WHERE kept_until BETWEEN 1 AND ? LIMIT ?)"
# Each new account clears away more old ones than it adds, in a bounded time.
_ACCOUNTS_A_CLEARING = 100
_CLOCK_SLACK_SECONDS, _CLOCK_DOUBT_SECONDS = 60, 86400
# Format 1 has no columns for unknown spend and warnings. They are kept among the holds, as expired holds of nothing.
# The number of unknown calls stands in the place of the expiry.
_UNKNOWN_COST, _UNKNOWN_TOKENS, _WARNED = "unknown:cost", "unknown:tokens", "warned:"


class SqliteStore(base.Store):
    is_local = True

    def __init__(self, path: str) -> None:
        self.name = path
        self._files = _Files(path)
        self._connection: sqlite3.Connection | None = None
        # The accounts that this connection has read, with their row ids. They hold until another one writes.
        self._rows: dict[Account, tuple[Row, int]] = {}
        self._data_version: int | None = None
        # Each account that is added earns one clearing of old accounts. An admission does it, as it knows the time.
        self._clearings_due = 0
        # While another process has the lock: the file's data version, when that was first and last seen, and how often.
        self._locked_out: tuple[int | None, float, float, int] | None = None

    def lock(self) -> None:
        try:
            self._open().execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            raise self._explained(error) from None
        self._locked_out = None

    def exchange(self, changes: list[Change], first_number: int, asks: list[Ask]) -> list[Decision]:
        known, self._data_version = self._data_version, None  # until the changes to the rows are committed
        try:
            with self._connection or self._open() as connection:
                if not connection.in_transaction:
                    connection.execute("BEGIN")
                (version,) = connection.execute("PRAGMA data_version").fetchone()
                if version != known or len(self._rows) > base.BATCH:
                    self._rows.clear()
                    self._check_version(connection.execute("PRAGMA user_version").fetchone()[0])
                decisions = self._exchange(connection, changes, asks)
        except sqlite3.OperationalError as error:
            raise self._explained(error) from None
        self._data_version = version
        return decisions

    def close(self) -> None:
        if self._connection and self._files.have_lost_descriptors():
            import ctypes

            # Closing would write into the program's files and close them, so not even Python's exit may do that.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._connection))
        elif connection := self._connection:
            self._connection = self._data_version = None
            self._files.let_go()
            connection.close()

    __del__ = close

    def _exchange(self, connection: sqlite3.Connection, changes: list[Change], asks: list[Ask]) -> list[Decision]:
        rows, accounts = self._rows, {change.account for change in changes} | {ask.account for ask in asks}
        for account in accounts.difference(rows):
            found = connection.execute(_SELECT, account[:2]).fetchone()
            rows[account] = (_read_row(*found[1:]), found[0]) if found else (Row(), 0)
        for change in changes:
            rows[change.account][0].apply(change)
        answers = [rows[ask.account][0].decide(ask) for ask in asks]
        for account in accounts:
            row, row_id = rows[account]
            if row.is_changed and row_id:
                connection.execute(_UPDATE, (*_written_row(row), row_id))
            elif row.is_changed:
                connection.execute(_INSERT, (*account, *_written_row(row)))
                del rows[account]
                self._clearings_due += 1
            row.is_changed = False
        if self._clearings_due and (admissions := [ask for ask in asks if ask.hold]):
            clearings = min(self._clearings_due, len(admissions))
            connection.execute(_CLEAR, (_trusted_time(connection, admissions[0].now), clearings * _ACCOUNTS_A_CLEARING))
            self._clearings_due -= clearings
            rows.clear()
        return answers

    def _explained(self, error: sqlite3.OperationalError) -> Exception:
        """SQLite's error, or a `StoreBusyError` if it only says that the file is locked."""
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            return error
        version, now = None, time.monotonic()
        with contextlib.suppress(sqlite3.OperationalError):
            version = self._connection.execute("PRAGMA data_version").fetchone()[0] if self._connection else None
        earlier, since, last, tries = self._locked_out or (version, now, now, 0)
        if version != earlier or now - last > base.TIMEOUT_SECONDS:
            since, tries = now, 0
        self._locked_out = version, since, now, tries + 1
        busy = StoreBusyError()
        busy.is_stuck = now - since >= base.TIMEOUT_SECONDS and tries >= _TRIES_UNTIL_STUCK
        return busy

    def _open(self) -> sqlite3.Connection:
        if self._connection and not self._files.are_in_place():
            self.close()
            if self._connection:
                raise StoreFormatError(f"the program closed the descriptors of {self.name}, and now uses their numbers")
        if self._connection is None:
            if os.path.isdir(self.name) or not os.path.isdir(os.path.dirname(self.name)):
                reason = "it must be a file in a folder that exists"
                raise StoreFormatError(f"{self.name} cannot be a quota store: {reason}")
            self.was_emptied |= self._files.make_way()
            others = _open_descriptors()
            self._connection = self._connect()
            self._files.note_opened(others)
        return self._connection

    def _connect(self) -> sqlite3.Connection:
        # SQLite's own wait for a lock backs off until newcomers always win, so the ledger does the waiting.
        connection = sqlite3.connect(
            self.name, timeout=0, isolation_level=None, check_same_thread=False, cached_statements=_CACHED_STATEMENTS
        )
        try:
            if self._is_new(connection):
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    if self._is_new(connection):  # another process may have made the tables meanwhile
                        for statement in _SCHEMA:
                            connection.execute(statement)
                        _start_clock(connection, sources.wall_ns() // 10**9)
            # Readers do not block, and a commit survives the death of the process without waiting for the disk.
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute("PRAGMA user_version").fetchone()  # the first read opens the log's files
        except BaseException:
            connection.close()
            raise
        return connection

    def _is_new(self, connection: sqlite3.Connection) -> bool:
        try:
            application, version, tables = connection.execute(_IDENTIFY).fetchone()
        except sqlite3.OperationalError:  # the file is locked, or out of reach
            raise
        except sqlite3.DatabaseError:
            raise StoreFormatError(f"{self.name} is no quota store: it is not a SQLite database") from None
        if application == _APPLICATION_ID:
            self._check_version(version)
            return False
        # SQLite takes a file of one byte for an empty one.
        if application or version or tables or os.path.getsize(self.name) == 1:
            raise StoreFormatError(f"{self.name} is no quota store: it holds other data")
        return True


def _read_row(*values: Any) -> Row:
    row = Row(Tally(*values[:3]), Tally(*values[3:6]), NOTHING, json.loads(values[6]))
    if _WARNED in values[6] or "unknown:" in values[6]:
        row.unknown = Tally(row.holds.pop(_UNKNOWN_COST, [0])[-1], row.holds.pop(_UNKNOWN_TOKENS, [0])[-1])
        row.warned = frozenset(name.removeprefix(_WARNED) for name in row.holds if name.startswith(_WARNED))
        row.holds = {name: hold for name, hold in row.holds.items() if not name.startswith(_WARNED)}
    return row


def _written_row(row: Row) -> tuple[object, ...]:
    holds = row.holds
    if row.warned or row.unknown != NOTHING:
        marks = {_UNKNOWN_COST: row.unknown.cost, _UNKNOWN_TOKENS: row.unknown.tokens}
        marks |= {_WARNED + name: 0 for name in row.warned}
        holds = holds | {name: (0, 0, 0, count) for name, count in marks.items()}
    return *row.spent, *row.estimated, to_json_text(holds) if holds else "{}"


def _start_clock(connection: sqlite3.Connection, trusted: int) -> None:
    connection.execute("CREATE TABLE clock (trusted REAL NOT NULL, uptime REAL NOT NULL, doubted_for REAL)")
    connection.execute("INSERT INTO clock VALUES (?, ?, NULL)", (trusted, time.monotonic()))


def _trusted_time(connection: sqlite3.Connection, now: int) -> float:
    """The time by which old accounts are removed, which a step of the wall clock cannot move forward.

    The file keeps the last time that it trusted, beside the machine's uptime at that moment. A wall clock that has run
    ahead of the uptime is doubted, until it has stayed ahead for a day, as it does after the machine was off.
    """
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'clock'").fetchone():
        _start_clock(connection, 0)  # format 1 does not require the table
    trusted: float
    trusted, earlier_uptime, doubted_for = connection.execute("SELECT * FROM clock").fetchone()
    uptime = time.monotonic()
    passed = uptime - earlier_uptime if uptime >= earlier_uptime else uptime  # a restart begins the uptime anew
    trusted += passed
    doubted_for = 0 if doubted_for is None else doubted_for + passed
    if now <= trusted + _CLOCK_SLACK_SECONDS or doubted_for >= _CLOCK_DOUBT_SECONDS:
        trusted, doubted_for = now, None
    connection.execute("UPDATE clock SET trusted = ?, uptime = ?, doubted_for = ?", (trusted, uptime, doubted_for))
    return trusted


class _Files:
    """Notices that a store's files were removed, replaced or closed behind its back, and makes way for a fresh store.

    SQLite keeps a log and its index in two files beside the database. If they outlive it while some process has them
    open, SQLite takes them for those of the next database by that name, which then fails on every read.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        # What the database was when it was last opened, and likewise the log's files and SQLite's descriptors.
        self._database: object = None
        self._log: dict[str, object] = {}
        self._descriptors: dict[int, object] = {}
        self._was_moved = False

    def note_opened(self, others: set[int]) -> None:
        """`others` are the descriptors that were open before SQLite opened its own."""
        self._database = identity_of(self._path)
        self._log = {path: identity for path in self._log_paths() if (identity := identity_of(path))}
        new = {number: identity_of(number) for number in _open_descriptors() - others}
        self._descriptors = {number: was for number, was in new.items() if was in (self._database, *self._log.values())}

    def are_in_place(self) -> bool:
        try:
            for number, was in self._descriptors.items():
                if not (status := os.fstat(number)).st_nlink or status[1:3] != was:
                    return False
        except OSError:
            return False
        return identity_of(self._path) == self._database

    def have_lost_descriptors(self) -> bool:
        """Whether the program has closed one of SQLite's descriptors, and opened something else under its number."""
        return any(identity_of(number) not in (None, was) for number, was in self._descriptors.items())

    def let_go(self) -> None:
        """Call this before closing the connection, while no other file can have the identity of one of its own."""
        is_replaced = identity_of(self._path) != self._database
        self._was_moved = is_replaced or any(identity_of(path) != was for path, was in self._log.items())
        if is_replaced:
            with contextlib.suppress(OSError, StoreBusyError), self._folder_locked():
                for path in [path for path, was in self._log.items() if identity_of(path) == was]:
                    os.remove(path)

    def make_way(self) -> bool:
        """Remove a log that has no database, and make the file. Returns whether an earlier store has been lost."""
        is_lost = self._was_moved or self._database not in (None, identity_of(self._path))
        if self._has_no_database():
            with self._folder_locked():
                # The log is looked for first: one that a rival has just made comes with a database.
                orphans = [path for path in self._log_paths() if os.path.exists(path)]
                for path in orphans if self._has_no_database() else ():
                    is_lost = True
                    with contextlib.suppress(FileNotFoundError):
                        os.remove(path)
                # Keys name tenants, so the file is private. SQLite gives the log the same permissions.
                with contextlib.suppress(FileExistsError):
                    os.close(os.open(os.path.realpath(self._path), os.O_CREAT | os.O_EXCL, 0o600))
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


def _open_descriptors() -> set[int]:
    """Those that the system lists, less the listing's own."""
    return set(filter(identity_of, map(int, os.listdir("/dev/fd")))) if os.path.isdir("/dev/fd") else set()
