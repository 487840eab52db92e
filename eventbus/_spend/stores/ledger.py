"""This process's dealings with one store: admissions wait for it, and settlements are queued.

An admission takes the queued settlements with it, so it sees this process's own spend. A thread sees to the rest.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from typing import Any

from eventbus import Event, detach, report_dropped
from eventbus._core.errors import is_interruption
from eventbus._core.local import current_delivery
from eventbus._spend.estimates import NOTHING, Tally
from eventbus._spend.stores.base import (
    TIMEOUT_SECONDS,
    Account,
    Ask,
    Change,
    Reached,
    Standing,
    Store,
    StoreBusyError,
    StoreError,
    StoreFormatError,
    Verdict,
)
from eventbus._spend.stores.courier import Request, StoreCourier
from eventbus._support.bounded import Bounded
from eventbus._support.fork import lazy_import, new_lock
from eventbus._support.redis import address_of, check_client, login_of
from eventbus._support.waits import QUICK_SECONDS, is_on_a_loop, loop_allowance

_TICK_SECONDS = 0.01
_IDLE_TICKS = 100
# Spend is lost if it is not written at exit, so a store that is only busy or slow gets longer then.
_EXIT_SECONDS = 5.0


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._courier = StoreCourier(store)
        self._books = self._courier.books
        self._is_checking = False
        # By account and hold: the id of the start that was last heard, and the most that any quota wants held for it.
        self._wanted: Bounded[tuple[str, Tally]] = Bounded()

    def check(self, sender: object) -> None:
        """Raise if this is no quota store. One that is busy, slow or down is checked when it is next used."""
        error = None
        if self._store.is_local:
            error = self._check_here()
        elif not (self._courier.has_answered or self._is_checking):
            self._is_checking = True  # of the quotas that are made at once, only the first waits
            error = self._wait_for(Request(None)).error
            self._is_checking = isinstance(error, TimeoutError)
        if isinstance(error, StoreFormatError):
            raise error
        if error and not isinstance(error, StoreBusyError | TimeoutError):
            self._courier.report(error, sender)

    def _check_here(self) -> Exception | None:
        if self._courier.is_in_use_here or not self._courier.store_lock.acquire(blocking=False):
            return None
        try:
            self._store.check()
        except Exception as error:
            if is_interruption(error):
                raise
            return error
        finally:
            self._courier.store_lock.release()
        return None

    def shared_hold(self, start: Event, account: Account, hold: str, needed: Tally) -> Tally:
        """The quotas of one key share a call's hold, so it is the most that any of them needs for this start."""
        with self._courier.lock:
            event_id, most = self._wanted.get((account, hold), ("", NOTHING))
            most = most.plus(needed.beyond(most)) if event_id == start.event_id else needed
            self._wanted.add((account, hold), (start.event_id, most))
        return most

    def admit(self, ask: Ask, sender: object) -> Verdict:
        return self._verdict(self._wait_for(Request(ask)), ask, sender)

    async def aadmit(self, ask: Ask, sender: object) -> Verdict:
        self._courier.post(request := Request(ask))
        try:
            if not request.is_set and not self._courier.wake():
                self._courier.serve(time.monotonic() + TIMEOUT_SECONDS)
            await request.await_set(TIMEOUT_SECONDS)
        finally:
            self._courier.withdraw(request)
        return self._verdict(request, ask, sender)

    def read(self, account: Account, now: int, sender: object) -> Standing:
        """Write what is queued, then read an account, even from a store that has just failed."""
        request = self._wait_for(Request(Ask(account, now), insists=True))
        if request.answer:
            return request.answer.standing
        error = self._reported(request, sender)
        raise request.error if isinstance(request.error, StoreFormatError) else error

    def last_known(self, account: Account, now: int) -> Standing:
        """The least that an account can stand at, by what this process knows without asking."""
        with self._courier.lock:
            return self._books.judge(Ask(account, now)).standing

    def settle(self, change: Change, cause: Event | None = None) -> Change:
        """Queue a change. Of the quotas of one key that hear its cause, the most counts once, and is returned."""
        whole, new = self._claim(change, cause) if cause else (change, change)
        self._wanted.pop((change.account, change.hold), None)
        self._books.queued.append(new)
        if _may_be_terminated():
            self.flush()
        self._keep_writing()
        return whole

    def take_warnings(self, ask: Ask) -> list[Reached]:
        """The warnings that the store has left to this process to give. Each is returned once."""
        with self._courier.lock:
            return self._books.take_news(ask)

    def ask_if_warning_is_due(self, ask: Ask) -> None:
        """After a settlement, ask the store about the thresholds, if this process can tell that one is reached."""
        if not self._courier.is_in_use_here:
            with self._courier.lock:
                is_due = any(threshold.is_news for threshold in self._books.judge(ask).reached)
            if is_due:
                self._wait_for(Request(ask), QUICK_SECONDS if is_on_a_loop() else TIMEOUT_SECONDS)

    def flush(self) -> None:
        if self._books.has_changes and (error := self._wait_for(Request(None)).error):
            self._courier.report(error, self)

    def flush_at_exit(self) -> None:
        if self._books.has_changes and (error := self._wait_for(Request(None, insists=True), _EXIT_SECONDS).error):
            self._courier.report(error, self)
            with self._courier.lock:
                lost = self._books.count_changes()
                self._books.forget_changes()
            if lost:
                report_dropped(self, lost, "the process ended while its quota store was down")

    def _claim(self, change: Change, cause: Event) -> tuple[Change, Change]:
        """The most that any quota has settled during this delivery of `cause`, and how much of that is new."""
        delivery = current_delivery()
        if delivery.event is None:
            return change, change
        notes = delivery.notes = delivery.notes or {}
        key, whole, new = (self._store.name, change.account, cause.event_id), change, change
        if earlier := notes.get(key):
            spent, estimated = change.spent.beyond(earlier.spent), change.estimated.beyond(earlier.estimated)
            new = Change(change.account, change.hold, spent, estimated, change.unknown.beyond(earlier.unknown))
            whole = earlier.then(new)
        notes[key] = whole
        return whole, new

    def _wait_for(self, request: Request, seconds: float = TIMEOUT_SECONDS) -> Request:
        """Block until the request has an outcome, which after `seconds` is a timeout."""
        courier, began, on_a_loop = self._courier, time.monotonic(), is_on_a_loop()
        if on_a_loop:
            seconds = min(seconds, loop_allowance.left())
        try:
            if not courier.is_in_use_here:
                courier.post(request)
                if self._store.is_local and seconds and not request.is_set:
                    courier.take_turn()  # this saves two switches of thread, and never waits for a lock
                if not request.is_set and not courier.wake():
                    courier.serve(began + seconds)
                if not request.is_set:
                    request.wait(began + seconds - time.monotonic())
        finally:
            courier.withdraw(request)
        if on_a_loop and ((waited := time.monotonic() - began) > QUICK_SECONDS or request.error):
            loop_allowance.use(waited)
        return request

    def _verdict(self, request: Request, ask: Ask, sender: object) -> Verdict:
        if request.answer:
            return Verdict(request.answer, None)
        with self._courier.lock:
            answer = self._books.admit(ask)
        self._keep_writing()
        return Verdict(answer, self._reported(request, sender))

    def _reported(self, request: Request, sender: object) -> StoreError:
        assert request.error is not None
        self._courier.report(request.error, sender)
        error = StoreError(f"the quota store {self._store.name} failed: {type(request.error).__name__}")
        error.__cause__ = request.error
        return error

    def _keep_writing(self) -> None:
        if self._courier.has_work:
            _with_work.add(self)
            _wake_writer()


# A ledger lives while a quota uses it, while it has work, or while it is among the latest. So clients that are made
# for each request, each with a login object of its own, leave no connections behind.
_ledgers: "weakref.WeakValueDictionary[object, Ledger]" = weakref.WeakValueDictionary()
_with_work: set[Ledger] = set()
_latest_servers: Bounded[Ledger] = Bounded(limit=64)
_files: list[Ledger] = []
_writer: list[threading.Thread] = []
_lock = new_lock()
_held_for_fork: list[Ledger] = []


def ledger_for(store: Any) -> Ledger:
    is_path = isinstance(store, str | os.PathLike)
    if not is_path:
        check_client(store, "store is a path or a Redis client")
    elif "://" in os.fsdecode(store) or os.fsdecode(store) in ("", ":memory:"):
        raise ValueError("store is the path of a file, or a client such as redis.Redis.from_url(url)")
    name = os.path.abspath(os.path.expanduser(store)) if is_path else address_of(store)
    key = name if is_path else (name, login_of(store))
    if ledger := _ledgers.get(key):
        return ledger
    with lazy_import():
        from eventbus._spend.stores.redis import RedisStore
        from eventbus._spend.stores.sqlite import SqliteStore

    new = Ledger(SqliteStore(name) if is_path else RedisStore(store))
    with _lock:
        if (ledger := _ledgers.setdefault(key, new)) is new:
            _files.append(new) if is_path else _latest_servers.add(key, new)
    return ledger


def flush_all() -> None:
    """For a process that may end without running its exit handlers."""
    for ledger in _all_ledgers():
        ledger.flush()


def _all_ledgers() -> list[Ledger]:
    with _lock:
        return list(_ledgers.values())


def _may_be_terminated() -> bool:
    """A `multiprocessing.Pool` ends its workers with a signal as soon as it has their results."""
    processes = sys.modules.get("multiprocessing.process")
    return bool(processes and processes.current_process().daemon)


def _wake_writer() -> None:
    with _lock:
        if _writer:
            return
        # The writer is no daemon: a multiprocessing child runs no exit handlers, but it does wait for its threads.
        _writer.append(thread := threading.Thread(target=_write, name="eventbus quotas", daemon=False))
    try:
        detach(thread.start)()
    except RuntimeError:  # the interpreter is shutting down
        _writer.clear()
        flush_all()


def _write() -> None:
    idle_ticks = 0
    while threading.main_thread().is_alive():
        time.sleep(_TICK_SECONDS)
        with _lock:
            for ledger in _with_work.copy():
                # A ledger is taken out first, so that a change which is queued meanwhile puts it back.
                _with_work.discard(ledger)
                if ledger._courier.has_work:
                    _with_work.add(ledger)
            idle_ticks = 0 if _with_work else idle_ticks + 1
            if idle_ticks > _IDLE_TICKS:
                return _writer.clear()
        for ledger in _with_work.copy():
            ledger._courier.nudge()
    _writer.clear()
    if any(not thread.daemon and thread.is_alive() for thread in set(threading.enumerate()) - _ending_threads()):
        return flush_all()  # other threads are still at work, and the exit handler has the last word
    _flush_at_exit()


def _ending_threads() -> set[threading.Thread]:
    return {threading.main_thread(), threading.current_thread()}


@atexit.register
def _flush_at_exit() -> None:
    for ledger in _all_ledgers():
        ledger.flush_at_exit()


def _close_for_fork() -> None:
    """SQLite's locks go wrong in a child that inherits a connection."""
    for ledger in _files.copy():
        ledger._courier.store_lock.acquire()
        _held_for_fork.append(ledger)
        ledger._store.close()


def _resume_in_parent() -> None:
    for ledger in [each for each in _held_for_fork if each._courier.store_lock._is_owned()]:  # type: ignore[attr-defined]
        _held_for_fork.remove(ledger)
        ledger._courier.store_lock.release()


def _resume_in_child() -> None:
    _writer.clear()
    for ledger in _ledgers.values():
        ledger._courier.reset()  # the queued changes are the parent's to write
        ledger._is_checking = False
    _resume_in_parent()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_for_fork, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child)
