"""Removes old accounts from a SQLite store, by a time that a step of the wall clock cannot move forward.

The file keeps the last time that it trusted, beside the machine's uptime at that moment. A wall clock that has run
ahead of the uptime is doubted, until it has stayed ahead for a day, as it does after the machine was off.
"""

import sqlite3
import time

_SLACK_SECONDS = 60
_DOUBT_SECONDS = 86400
# Each new account clears away more old ones than it adds, in a bounded time.
_ACCOUNTS_A_CLEARING = 100
_CLEAR = "DELETE FROM accounts WHERE rowid IN (SELECT rowid FROM accounts WHERE kept_until BETWEEN 1 AND ? LIMIT ?)"


def start_clock(connection: sqlite3.Connection, trusted: int) -> None:
    """Add the clock's table. Releases that do not know it leave it alone, so the format is the same."""
    connection.execute("CREATE TABLE clock (trusted REAL NOT NULL, uptime REAL NOT NULL, doubted_for REAL)")
    connection.execute("INSERT INTO clock VALUES (?, ?, NULL)", (trusted, time.monotonic()))


def clear_old_accounts(connection: sqlite3.Connection, now: int, clearings: int) -> None:
    connection.execute(_CLEAR, (_trusted_time(connection, now), clearings * _ACCOUNTS_A_CLEARING))


def _trusted_time(connection: sqlite3.Connection, now: int) -> float:
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'clock'").fetchone():
        start_clock(connection, 0)  # nothing in an older release's file says that the clock is right
    trusted: float
    trusted, earlier_uptime, doubted_for = connection.execute("SELECT * FROM clock").fetchone()
    uptime = time.monotonic()
    passed = uptime - earlier_uptime if uptime >= earlier_uptime else uptime  # a restart begins the uptime anew
    trusted += passed
    doubted_for = 0 if doubted_for is None else doubted_for + passed
    if now <= trusted + _SLACK_SECONDS or doubted_for >= _DOUBT_SECONDS:
        trusted, doubted_for = now, None
    connection.execute("UPDATE clock SET trusted = ?, uptime = ?, doubted_for = ?", (trusted, uptime, doubted_for))
    return trusted
