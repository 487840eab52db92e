"""A quota store in one file, for the processes of one machine."""

import json
import os
import sqlite3
import sys
from typing import Any

from eventbus._spend.estimates import Tally
from eventbus._spend.stores.base import (
    FORMAT_VERSION,
    TIMEOUT_SECONDS,
    Account,
    Ask,
    Change,
    Standing,
    StoreFormatError,
    check_version,
)

_APPLICATION_ID = int.from_bytes(b"evbq")
# Free-threaded Python frees another thread's cached statements late, which would keep a closed file open over a fork.
_CACHED_STATEMENTS = 0 if "t" in getattr(sys, "abiflags", "") else 32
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
# Each new account clears away more old ones than it adds, in a bounded time.
_CLEAR = "DELETE FROM accounts WHERE rowid IN (SELECT rowid FROM accounts WHERE kept_until BETWEEN 1 AND ? LIMIT 100)"


class _Row:
    def __init__(self, found: tuple[Any, ...] | None) -> None:
        self.id, *amounts, holds = found or (None, 0, 0, 0, 0, 0, 0, "{}")
        self.spent, self.estimated = Tally(*amounts[:3]), Tally(*amounts[3:])
        #: By name: the cost, the tokens, the calls and when it expires.
        self.holds: dict[str, list[int]] = json.loads(holds)
        self.is_changed = False

    def change(self, change: Change) -> None:
        self.holds.pop(change.hold, None)
        self.spent = self.spent.plus(change.spent)
        self.estimated = self.estimated.plus(change.estimated).beyond(Tally())
        self.is_changed = True

    def answer(self, ask: Ask) -> Standing | None:
        others = [hold for name, hold in self.holds.items() if name != ask.hold]
        taken = self.spent.plus(self.estimated._replace(llm_calls=0))
        if ask.limits is not None and all(
            taken[at] + sum(hold[at] for hold in others) + max(ask.needed[at], 1) <= ask.limits[name]
            for at, name in enumerate(Tally._fields)
            if name in ask.limits
        ):
            if ask.hold:
                self.holds[ask.hold], self.is_changed = [*ask.needed, ask.expires], True
            return None
        return Standing.of(self.spent, self.estimated, others, ask.now)


class SqliteStore:
    def __init__(self, path: str) -> None:
        self.name = path
        self._connection: sqlite3.Connection | None = None
        self._opened: os.stat_result | None = None
        # One for each account that was added. An admission does them, as it knows the time.
        self._clearings_due = 0

    def check(self) -> None:
        if self._opened and not (os.path.exists(self.name) and os.path.samestat(self._opened, os.stat(self.name))):
            self.close()  # the file was removed or replaced
        self._check_version(self._connection or self._connect())

    def exchange(self, changes: list[Change], first_number: int, ask: Ask | None) -> Standing | None:
        connection = self._connection or self._connect()
        rows: dict[Account, _Row] = {}

        def row_of(account: Account) -> _Row:
            if account not in rows:
                rows[account] = _Row(connection.execute(_SELECT, account[:2]).fetchone())
            return rows[account]

        with connection:
            connection.execute("BEGIN IMMEDIATE" if changes or (ask and ask.hold) else "BEGIN")
            self._check_version(connection)
            for change in changes:
                row_of(change.account).change(change)
            answer = row_of(ask.account).answer(ask) if ask else None
            for account, row in rows.items():
                values = (*row.spent, *row.estimated, json.dumps(row.holds))
                if row.is_changed and row.id is not None:
                    connection.execute(_UPDATE, (*values, row.id))
                elif row.is_changed:
                    connection.execute(_INSERT, (*account, *values))
                    self._clearings_due += 1
            if ask and ask.hold and self._clearings_due:
                connection.execute(_CLEAR, (ask.now,))
                self._clearings_due -= 1
        return answer

    def close(self) -> None:
        connection, self._connection, self._opened = self._connection, None, None
        if connection:
            connection.close()

    def _check_version(self, connection: sqlite3.Connection) -> None:
        check_version(connection.execute("PRAGMA user_version").fetchone()[0], self.name)

    def _connect(self) -> sqlite3.Connection:
        if os.path.isdir(self.name) or not os.path.isdir(os.path.dirname(self.name)):
            raise StoreFormatError(f"{self.name} cannot be a quota store: it must be a file in a folder that exists")
        connection = sqlite3.connect(
            self.name,
            timeout=TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=_CACHED_STATEMENTS,
        )
        try:
            if self._is_new(connection):
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    for statement in _SCHEMA if self._is_new(connection) else ():  # another process may have won
                        connection.execute(statement)
            # Readers do not block, and a commit survives the death of the process without waiting for the disk.
            _switch_to_wal(connection)
            connection.execute("PRAGMA synchronous = NORMAL")
        except BaseException:
            connection.close()
            raise
        self._connection, self._opened = connection, os.stat(self.name)
        return connection

    def _is_new(self, connection: sqlite3.Connection) -> bool:
        try:
            application, version, tables = connection.execute(_IDENTIFY).fetchone()
        except sqlite3.OperationalError:  # locked, or out of reach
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


def _switch_to_wal(connection: sqlite3.Connection) -> None:
    try:
        connection.execute("PRAGMA journal_mode = WAL")
    except sqlite3.OperationalError as error:
        # This one does not wait for other processes. One of them is making the same switch, or a later one will.
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
