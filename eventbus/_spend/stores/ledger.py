"""This process's dealings with one store: admissions wait for it, and settlements are queued.

An admission takes the queued settlements with it, so it sees this process's own spend. A thread writes the rest.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from typing import Any

from eventbus import Event, report_dropped
from eventbus._core.errors import is_interruption
from eventbus._core.local import current_delivery
from eventbus._core.signals import report_failure
from eventbus._spend.estimates import NOTHING, Tally
from eventbus._spend.stores.base import Account, Ask, Change, Standing, Store, StoreFormatError
from eventbus._support.bounded import Bounded
from eventbus._support.fork import lazy_import, new_lock
from eventbus._support.log import warn
from eventbus._support.redis import address_of, check_client, login_of

#: How long a store that has failed is left alone.
RETRY_SECONDS = 5.0
_BATCH = 500
_TICK_SECONDS = 0.01
_IDLE_TICKS = 100


class StoreError(ConnectionError):
    """The store did not answer."""


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = new_lock()
        self._retry_at = 0.0
        self._forget_changes()

    def _forget_changes(self) -> None:
        # Any thread or finalizer may add to this, with no lock.
        self._queued: deque[Change] = deque()
        # Numbered, and perhaps made already by an exchange whose answer was lost.
        self._numbered: list[Change] = []
        self._next_number = 0
        # Those with no hold are summed, so that an outage takes no memory for each call.
        self._summed: dict[Account, Change] = {}
        # By call stack: its latest event, that delivery of it, and what quotas have claimed for it.
        self._claims: Bounded[tuple[weakref.ref[Event], object, dict[object, Tally]]] = Bounded()

    @property
    def has_changes(self) -> bool:
        return bool(self._queued or self._numbered or self._summed)

    def check(self, sender: object) -> None:
        """Raise if this is no quota store. One that is busy or down is checked when it is next used."""
        if time.monotonic() >= self._retry_at and self._lock.acquire(blocking=False):
            try:
                self._store.check()
            except StoreFormatError:
                raise
            except Exception as error:
                self._failed(error, sender)
            finally:
                self._lock.release()

    def settle(self, change: Change, cause: Event | None = None) -> None:
        """Queue a change. If two quotas of one key hear the same event, it counts once."""
        if cause is not None:
            account, hold, spent, estimated = change
            spent = self.claim(cause, (account, "spent"), spent)[1]
            if any(estimated):
                estimated = self.claim(cause, (account, "estimated"), estimated)[1]
            change = Change(account, hold, spent, estimated)
        self._queued.append(change)
        if _may_be_terminated() and not self._lock._is_owned():  # type: ignore[attr-defined]
            self.flush()
        if self.has_changes:
            _wake_writer()

    def claim(self, cause: Event, what: object, amounts: Tally) -> tuple[Tally, Tally]:
        """The most that any quota has claimed for the event being delivered, and how much of that is new."""
        delivery = current_delivery()
        known = self._claims.get(id(delivery))
        if not (known and known[0]() is cause and known[1] is delivery.remaining):
            self._claims.add(id(delivery), (weakref.ref(cause), delivery.remaining, {what: amounts}))
            return amounts, amounts
        earlier = known[2].get(what, NOTHING)
        known[2][what] = most = earlier.plus(new := amounts.beyond(earlier))
        return most, new

    def exchange(self, ask: Ask | None, sender: object, *, insist: bool = False) -> Standing | None:
        """Write what is queued, then ask. Raises `StoreError` at once, unless `insist`, after a recent failure."""
        with self._lock:
            self._collect()
            if not insist and time.monotonic() < self._retry_at:
                raise StoreError(f"the quota store {self._store.name} is not answering")
            try:
                self._numbered += self._summed.values()
                self._summed.clear()
                while len(self._numbered) > _BATCH:
                    self._send(None)
                answer = self._send(ask)
            except Exception as error:
                self._failed(error, sender)
                if isinstance(error, StoreFormatError) and insist:
                    raise
                raise StoreError(f"the quota store {self._store.name} failed: {type(error).__name__}") from error
            self._retry_at = 0.0
            return answer

    def _collect(self) -> None:
        while self._queued:
            change = self._queued.popleft()
            if change.hold:
                self._numbered.append(change)
            elif earlier := self._summed.get(change.account):
                spent, estimated = earlier.spent.plus(change.spent), earlier.estimated.plus(change.estimated)
                self._summed[change.account] = Change(change.account, "", spent, estimated)
            else:
                self._summed[change.account] = change

    def _send(self, ask: Ask | None) -> Standing | None:
        batch, first = self._numbered[:_BATCH], self._next_number
        answer = self._store.exchange(batch, first, ask)
        # The lock lets in another greenlet of this thread, which may have sent some of these too.
        made = max(first + len(batch) - self._next_number, 0)
        del self._numbered[:made]
        self._next_number += made
        return answer

    def _failed(self, error: Exception, sender: object) -> None:
        if is_interruption(error):
            self._store.close()
            raise error
        if not self._retry_at:
            reason = error if isinstance(error, StoreFormatError) else type(error).__name__
            warn("The quota store %s failed (%s). Spend is kept until it is back.", self._store.name, reason)
        self._retry_at = time.monotonic() + RETRY_SECONDS
        self._store.close()
        report_failure(sender, Event(name="quota store"), error)

    def flush(self, *, insist: bool = False) -> None:
        try:
            if self.has_changes:
                self.exchange(None, self, insist=insist)
        except (StoreError, StoreFormatError):
            return  # it has been reported, and the changes are kept

    def flush_at_exit(self) -> None:
        self.flush(insist=True)
        with self._lock:
            self._collect()
            lost = len(self._numbered) + len(self._summed)
            self._numbered, self._summed = [], {}
        if lost:
            report_dropped(self, lost, "the process ended while its quota store was down")


_ledgers: dict[object, Ledger] = {}
_writer: list[threading.Thread] = []
_writer_lock = new_lock()
_held_for_fork: list[Ledger] = []


def ledger_for(store: Any) -> Ledger:
    is_path = isinstance(store, str | os.PathLike)
    if not is_path:
        check_client(store, "store is a path or a Redis client")
    elif "://" in os.fsdecode(store) or os.fsdecode(store) in ("", ":memory:"):
        raise ValueError("store is the path of a file, or a client such as redis.Redis.from_url(url)")
    name = os.path.abspath(os.path.expanduser(store)) if is_path else address_of(store)
    key = name if is_path else (name, login_of(store))
    if key not in _ledgers:
        with lazy_import():
            from eventbus._spend.stores.redis import RedisStore
            from eventbus._spend.stores.sqlite import SqliteStore

        _ledgers.setdefault(key, Ledger(SqliteStore(name) if is_path else RedisStore(store)))
    return _ledgers[key]


def flush_all() -> None:
    """For a process that may end without running its exit handlers."""
    for ledger in list(_ledgers.values()):
        ledger.flush()


def _may_be_terminated() -> bool:
    """A `multiprocessing.Pool` ends its workers with a signal as soon as it has their results."""
    processes = sys.modules.get("multiprocessing.process")
    return bool(processes and processes.current_process().daemon)


def _wake_writer() -> None:
    with _writer_lock:
        if _writer:
            return
        # Not a daemon: a multiprocessing child runs no exit handlers, but it does wait for its threads.
        _writer.append(thread := threading.Thread(target=_write, name="eventbus quotas", daemon=False))
    try:
        thread.start()
    except RuntimeError:  # the interpreter is shutting down
        _writer.clear()
        flush_all()


def _write() -> None:
    idle_ticks = 0
    while threading.main_thread().is_alive():
        time.sleep(_TICK_SECONDS)
        with _writer_lock:
            idle_ticks = 0 if any(ledger.has_changes for ledger in list(_ledgers.values())) else idle_ticks + 1
            if idle_ticks > _IDLE_TICKS:
                return _writer.clear()
        flush_all()
    _writer.clear()
    if any(not thread.daemon and thread.is_alive() for thread in set(threading.enumerate()) - _ending_threads()):
        return flush_all()  # others are still at work, and the exit handler has the last word
    _flush_at_exit()


def _ending_threads() -> set[threading.Thread]:
    return {threading.main_thread(), threading.current_thread()}


@atexit.register
def _flush_at_exit() -> None:
    for ledger in list(_ledgers.values()):
        ledger.flush_at_exit()


def _close_for_fork() -> None:
    """SQLite's locks go wrong in a child that inherits a connection."""
    for ledger in list(_ledgers.values()):
        ledger._lock.acquire()
        _held_for_fork.append(ledger)
        ledger._store.close()


def _resume_in_parent() -> None:
    for ledger in [each for each in _held_for_fork if each._lock._is_owned()]:  # type: ignore[attr-defined]
        _held_for_fork.remove(ledger)
        ledger._lock.release()


def _resume_in_child() -> None:
    _writer.clear()
    for ledger in _ledgers.values():
        ledger._forget_changes()  # they are the parent's to write
    _resume_in_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_for_fork, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child)
