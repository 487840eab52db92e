"""A quota store in one file, for the processes of one machine."""

import contextlib
import json
import os
import sqlite3
import sys
import time
from typing import Any

from eventbus._core import sources
from eventbus._spend.estimates import Tally
from eventbus._spend.stores.base import (
    FORMAT_VERSION,
    TIMEOUT_SECONDS,
    Answer,
    Ask,
    Change,
    StoreBusyError,
    StoreFormatError,
    check_version,
)
from eventbus._spend.stores.row import Row
from eventbus._spend.stores.sqlite_clearing import clear_old_accounts, start_clock
from eventbus._spend.stores.sqlite_files import StoreFiles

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
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_IDENTIFY = """SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version"""
_SELECT = f"SELECT rowid, {', '.join(_AMOUNTS)}, holds FROM accounts WHERE key = ? AND period = ?"
_UPDATE = f"UPDATE accounts SET {' = ?, '.join(_AMOUNTS)} = ?, holds = ? WHERE rowid = ?"
_INSERT = "INSERT INTO accounts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
# Format 1 has no columns for unknown spend and warnings. They are kept among the holds, as expired holds of nothing,
# which every release keeps and none counts. The number of unknown calls stands in the place of the expiry.
_UNKNOWN_COST, _UNKNOWN_TOKENS, _WARNED = "unknown:cost", "unknown:tokens", "warned:"


class SqliteStore:
    is_local = True

    def __init__(self, path: str) -> None:
        self.name = path
        self.was_emptied = False
        self._files = StoreFiles(path)
        self._connection: sqlite3.Connection | None = None
        # Each account that is added earns one clearing of old accounts. An admission does it, as it knows the time.
        self._clearings_due = 0
        # While another process has the lock: the file's data version, when that was first and last seen, and how often.
        self._locked_out: tuple[int | None, float, float, int] | None = None

    def check(self) -> None:
        try:
            self._check_version(self._open())
        except sqlite3.OperationalError as error:
            raise self._explained(error) from None

    def lock(self) -> None:
        try:
            self._open().execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            raise self._explained(error) from None
        self._locked_out = None

    def exchange(self, changes: list[Change], first_number: int, asks: list[Ask]) -> list[Answer]:
        try:
            with self._connection or self._open() as connection:
                if not connection.in_transaction:
                    connection.execute("BEGIN")
                self._check_version(connection)
                return self._exchange(connection, changes, asks)
        except sqlite3.OperationalError as error:
            raise self._explained(error) from None

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            self._files.let_go()
            connection.close()

    def _exchange(self, connection: sqlite3.Connection, changes: list[Change], asks: list[Ask]) -> list[Answer]:
        accounts = dict.fromkeys([change.account for change in changes] + [ask.account for ask in asks])
        found = {account: connection.execute(_SELECT, account[:2]).fetchone() for account in accounts}
        rows = {account: _read_row(*values[1:]) if values else Row() for account, values in found.items()}
        for change in changes:
            rows[change.account].apply(change)
        answers = [rows[ask.account].answer(ask) for ask in asks]
        for account, row in rows.items():
            if row.is_changed and found[account]:
                connection.execute(_UPDATE, (*_written_row(row), found[account][0]))
            elif row.is_changed:
                connection.execute(_INSERT, (*account, *_written_row(row)))
                self._clearings_due += 1
        if self._clearings_due and (admissions := [ask for ask in asks if ask.hold]):
            clearings = min(self._clearings_due, len(admissions))
            clear_old_accounts(connection, admissions[0].now, clearings)
            self._clearings_due -= clearings
        return answers

    def _explained(self, error: sqlite3.OperationalError) -> Exception:
        """SQLite's error, or a `StoreBusyError` if it only says that the file is locked."""
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            return error
        version, now = None, time.monotonic()
        with contextlib.suppress(sqlite3.OperationalError):
            version = self._connection.execute("PRAGMA data_version").fetchone()[0] if self._connection else None
        earlier, since, last, tries = self._locked_out or (version, now, now, 0)
        if version != earlier or now - last > TIMEOUT_SECONDS:
            since, tries = now, 0
        self._locked_out = version, since, now, tries + 1
        busy = StoreBusyError()
        busy.is_stuck = now - since >= TIMEOUT_SECONDS and tries >= _TRIES_UNTIL_STUCK
        return busy

    def _check_version(self, connection: sqlite3.Connection) -> None:
        check_version(connection.execute("PRAGMA user_version").fetchone()[0], self.name)

    def _open(self) -> sqlite3.Connection:
        if self._connection and not self._files.are_in_place():
            self.close()
        if self._connection is None:
            if os.path.isdir(self.name) or not os.path.isdir(os.path.dirname(self.name)):
                reason = "it must be a file in a folder that exists"
                raise StoreFormatError(f"{self.name} cannot be a quota store: {reason}")
            self.was_emptied |= self._files.make_way()
            self._connection = self._connect()
            self._files.note_opened()
        return self._connection

    def _connect(self) -> sqlite3.Connection:
        # SQLite's own wait for a lock backs off until newcomers always win, so the courier does the waiting.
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
                        start_clock(connection, sources.wall_ns() // 10**9)
            # Readers do not block, and a commit survives the death of the process without waiting for the disk.
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")
            self._check_version(connection)  # the first read opens the log's files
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
            check_version(version, self.name)
            return False
        # SQLite takes a file of one byte for an empty one.
        if application or version or tables or os.path.getsize(self.name) == 1:
            raise StoreFormatError(f"{self.name} is no quota store: it holds other data")
        return True


def _read_row(*values: Any) -> Row:
    holds = json.loads(values[6])
    unknown = Tally(holds.pop(_UNKNOWN_COST, [0])[-1], holds.pop(_UNKNOWN_TOKENS, [0])[-1])
    warned = {name.removeprefix(_WARNED) for name in holds if name.startswith(_WARNED)}
    for name in warned:
        del holds[_WARNED + name]
    return Row(Tally(*values[:3]), Tally(*values[3:6]), unknown, holds, warned)


def _written_row(row: Row) -> tuple[object, ...]:
    holds = row.holds | {_WARNED + name: (0, 0, 0, 0) for name in row.warned}
    for name, count in ((_UNKNOWN_COST, row.unknown.cost), (_UNKNOWN_TOKENS, row.unknown.tokens)):
        if count:
            holds[name] = 0, 0, 0, count
    return *row.spent, *row.estimated, json.dumps(holds)
