"""This process's dealings with one store: admissions wait for it, and settlements are queued.

Each exchange takes the queued settlements and all the asks that wait, so an admission sees this process's own spend.
A thread makes the exchanges, so that each caller can give up at its deadline whatever the store or its client does.
"""

import atexit
import contextlib
import dataclasses
import functools
import os
import random
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from eventbus import Event, detach, report_dropped
from eventbus._core.errors import is_interruption
from eventbus._core.signals import report_failure
from eventbus._spend.stores import base
from eventbus._spend.stores.base import TIMEOUT_SECONDS, Account, Ask, Decision, StoreBusyError, StoreFormatError
from eventbus._support.bounded import Bounded
from eventbus._support.fork import lazy_import, new_lock
from eventbus._support.log import warn
from eventbus._support.redis import address_of, check_client, login_of
from eventbus._support.waits import QUICK_SECONDS, Latch, is_on_a_loop, loop_allowance

# How long a settlement waits for others, or for an admission, to share its exchange.
_GATHER_SECONDS = 0.01
# For this long after a failure no call waits for the store, unless a try in the background has succeeded.
_OUTAGE_SECONDS = 5.0
_RETRY_SECONDS = 0.5
# Spend is lost if it is not written at exit, so a store that is only busy or slow gets longer then.
_EXIT_SECONDS = 5.0
# The pause between tries for a busy store is random. Its bound doubles, so that waiters leave the processor to whoever
# has the lock, but only so far, so that newcomers do not always win.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.004, 0.05
_random = random.SystemRandom()


@dataclasses.dataclass(eq=False)
class _Errand(Latch):
    """An ask, or with none only the wish that what is queued be written. It is set once it has an outcome."""

    # Or busy threads that starve the one which asks the store would make a healthy store seem dead.
    step_seconds = 0.025

    ask: Ask | None
    #: Whether to try a store that has just failed.
    insists: bool = False
    answer: Decision | None = None
    error: Exception | None = None
    #: False while its caller is trying the store by itself, which the thread would only get in the way of.
    is_handed_over = False


class Ledger:
    def __init__(self, store: base.Store) -> None:
        self._store, self._books = store, base.Books(store.name)
        # `_lock` guards the books and the errands, and is never held during I/O. `_store_lock` is, and comes first.
        self._lock: Any = new_lock()
        self._store_lock: Any = new_lock()
        self._failure: Exception | None = None
        self._failed_at = self._pause_seconds = 0.0
        self._turns = 0
        # When this outage was last reported, or None outside one.
        self._reported_at: float | None = None
        self._is_checked = False
        self._reset()

    def _reset(self) -> None:
        """Start with no thread and no work. A forked child leaves its parent's changes and calls to the parent."""
        self._books.forget_changes()
        for row in self._books.known.values():
            row.holds.clear()
        self._errands: dict[_Errand, None] = {}
        self._thread: threading.Thread | None = None
        self._exchange_began: float | None = None
        # Whether the exchange under way has outlasted a caller's whole wait, so that no other need wait for it.
        self._is_hung = False
        # Whether the thread must be woken to notice new work.
        self._is_idle = True
        # Released to wake the thread. Unlike an Event, a bare lock is safe to release from a finalizer.
        self._bell = threading.Lock()

    def check(self, sender: object) -> None:
        """Raise if this is no quota store. One that is busy, slow or down is checked when it is next used."""
        if self._is_checked and not isinstance(self._failure, StoreFormatError):
            return
        self._is_checked = True  # of the quotas that are made at once, only the first waits
        error = self._wait_for(_Errand(None)).error
        if self._store.is_local and not self._is_in_use_here():
            with self._store_lock:  # a daemon may make its quota first, and then close every descriptor
                self._store.close()
        if isinstance(error, StoreFormatError):
            raise error
        if error and not isinstance(error, StoreBusyError | TimeoutError):
            self._report(error, sender)

    @contextlib.contextmanager
    def books(self) -> Iterator[base.Books]:
        """What this process knows without asking."""
        with self._lock:
            yield self._books

    def admit(self, ask: Ask, sender: object) -> Decision:
        return self._decision(self._wait_for(_Errand(ask)), ask, sender)

    async def aadmit(self, ask: Ask, sender: object) -> Decision:
        self._post(errand := _Errand(ask))
        try:
            self._have_served(errand, time.monotonic() + TIMEOUT_SECONDS)
            await errand.await_set(TIMEOUT_SECONDS)
        finally:
            self._withdraw(errand)
        return self._decision(errand, ask, sender)

    def read(self, account: Account, now: int, sender: object) -> base.Standing:
        """Write what is queued, then read an account, even from a store that has just failed."""
        errand = self._wait_for(_Errand(Ask(account, now), insists=True))
        if errand.answer:
            return errand.answer.standing
        error = self._reported(errand, sender)
        raise errand.error if isinstance(errand.error, StoreFormatError) else error

    def settle(self, change: base.Change, cause: Event | None = None) -> base.Change:
        whole = self._books.queue(change, cause)
        if _may_end_abruptly() or (self._is_idle and not self._wake()):
            self.flush()
        return whole

    def ask_if_warning_is_due(self, ask: Ask) -> None:
        """After a settlement, ask the store about the thresholds, if this process can tell that one is reached."""
        if not self._is_in_use_here():
            with self._lock:
                is_due = any(threshold.is_news for threshold in self._books.judge(ask).reached)
            if is_due:
                self._wait_for(_Errand(ask), QUICK_SECONDS if is_on_a_loop() else TIMEOUT_SECONDS)

    def flush(self) -> None:
        if self._books.has_changes and (error := self._wait_for(_Errand(None)).error):
            self._report(error, self)
            self._wake()

    def _flush_at_exit(self) -> None:
        if self._books.has_changes and (error := self._wait_for(_Errand(None, insists=True), _EXIT_SECONDS).error):
            self._report(error, self)
            with self._lock:
                lost = self._books.count_changes()
                self._books.forget_changes()
            if lost:
                report_dropped(self, lost, "the process ended while its quota store was down")

    def _decision(self, errand: _Errand, ask: Ask, sender: object) -> Decision:
        if errand.answer:
            return errand.answer
        with self._lock:
            answer, is_known = self._books.admit(ask), ask.account.key in self._books.answered
        if self._is_idle:
            self._wake()
        return answer._replace(error=self._reported(errand, sender), is_known=is_known)

    def _reported(self, errand: _Errand, sender: object) -> base.StoreError:
        assert errand.error is not None
        self._report(errand.error, sender)
        error = base.StoreError(f"the quota store {self._store.name} failed: {type(errand.error).__name__}")
        error.__cause__ = errand.error
        return error

    def _is_in_use_here(self) -> bool:
        """Whether this is a finalizer or a signal handler that has interrupted the ledger's own code."""
        return bool(self._lock._is_owned() or self._store_lock._is_owned())

    def _wait_for(self, errand: _Errand, seconds: float = TIMEOUT_SECONDS) -> _Errand:
        """Block until the errand has an outcome, which after `seconds` is a timeout."""
        began, on_a_loop = time.monotonic(), is_on_a_loop()
        if on_a_loop:
            seconds = min(seconds, loop_allowance.left())
        try:
            if not self._is_in_use_here():
                self._post(errand)
                if self._store.is_local and seconds and not errand.is_set:
                    self._take_turn()  # this saves two switches of thread, and never waits for a lock
                if not errand.is_set:
                    self._have_served(errand, began + seconds)
                    errand.wait(began + seconds - time.monotonic())
        finally:
            if not errand.answer:
                self._withdraw(errand)
        if on_a_loop and ((waited := time.monotonic() - began) > QUICK_SECONDS or errand.error):
            loop_allowance.use(waited)
        return errand

    def _post(self, errand: _Errand) -> None:
        """Queue an errand, or fail it at once during an outage."""
        with self._lock:
            is_down = self._failure and not isinstance(self._failure, StoreFormatError)
            if is_down and not errand.insists and time.monotonic() - self._failed_at < _OUTAGE_SECONDS:
                self._finish(errand, error=self._failure)
            elif self._is_hung and not errand.insists:
                self._finish(errand, error=TimeoutError())
            else:
                self._errands[errand] = None

    def _withdraw(self, errand: _Errand) -> None:
        """End the wait for an errand. One with no outcome by now has timed out."""
        with self._lock:
            if not errand.is_set:
                self._finish(errand, error=TimeoutError())
                began = self._exchange_began
                self._is_hung = began is not None and time.monotonic() - began > 0.9 * TIMEOUT_SECONDS
            if errand.error and errand.ask and len(self._books.stale) < base.BATCH:
                self._books.stale[errand.ask.account] = Ask(errand.ask.account, errand.ask.now)

    def _have_served(self, errand: _Errand, deadline: float) -> None:
        errand.is_handed_over = True
        if not errand.is_set and not self._wake():
            while not errand.is_set and time.monotonic() < deadline:
                self._take_turn(TIMEOUT_SECONDS)

    def _wake(self) -> bool:
        """Set the thread to work. Returns False if the caller must do the work, as when the interpreter is ending."""
        with self._lock:
            if sys.is_finalizing() or self._thread is threading.current_thread():
                return False
            if self._bell.locked():
                self._bell.release()
            if self._thread:
                return True
            thread = self._thread = threading.Thread(target=self._run, name="eventbus quota store", daemon=True)
        try:
            detach(thread.start)()
        except BaseException as error:
            self._thread = None
            if not isinstance(error, RuntimeError):
                raise
        return self._thread is not None

    def _run(self) -> None:
        thread, turns = threading.current_thread(), self._turns
        # An idle thread keeps a dropped store's files open, but saves each admission to a server the start of a thread.
        idle_seconds = 0.05 if self._store.is_local else 1.0
        try:
            while self._thread is thread:
                self._is_idle = True  # before looking for work, so that a change which comes meanwhile rings
                self._is_idle = is_idle = not (self._books.has_changes or self._books.stale) and turns == self._turns
                turns, seconds = self._turns, _RETRY_SECONDS if self._failure else _GATHER_SECONDS
                was_rung = self._bell.acquire(timeout=idle_seconds if is_idle else seconds)
                # If there has been a turn meanwhile, that took the changes along.
                if not is_idle and turns == self._turns and (self._books.has_changes or self._books.stale):
                    self._take_turn(TIMEOUT_SECONDS)
                while any(errand.is_handed_over for errand in self._errands.copy()):
                    self._take_turn(TIMEOUT_SECONDS)
                with self._lock:
                    if is_idle and not was_rung and self._bell.locked():
                        self._thread = None
        finally:
            if self._thread is thread:
                self._thread, self._is_idle = None, True

    def _take_turn(self, wait_seconds: float = 0) -> None:
        """Try one exchange, unless another thread is making one for longer than `wait_seconds`."""
        if wait_seconds and self._pause_seconds:
            time.sleep(_random.uniform(0, self._pause_seconds))
        if not self._store_lock.acquire(timeout=wait_seconds):
            return
        waiting = list(self._errands.copy())
        failure: Exception | None = None
        try:
            self._exchange_began, self._turns = time.monotonic(), self._turns + 1
            try:
                self._pause_seconds, pause = 0, self._pause_seconds
                self._exchange()
            except StoreBusyError as busy:
                failure = busy if busy.is_stuck else None
                # Nobody waits for a stuck store, so a pause would only delay each call.
                self._pause_seconds = 0 if failure else min(pause * 2 or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
                self._read_meanwhile(failure)
        except BaseException as error:
            self._store.close()
            if is_interruption(error) or not isinstance(error, Exception):
                raise
            self._fail(failure := error, waiting)
        finally:
            with self._lock:
                self._exchange_began, self._is_hung = None, False
            was_emptied, self._store.was_emptied = self._store.was_emptied, False
            self._store_lock.release()
            if was_emptied:
                report_dropped(self, 1, f"the quota store {self._store.name} was emptied, so its spend starts afresh")
        # A caller reports a failure in the name of its quota, and a retry in the background is no news.
        if failure and not waiting and self._reported_at is None:
            self._report(failure, self)

    def _exchange(self) -> None:
        self._store.lock()
        with self._lock:
            changes, first_number, is_all = self._books.next_batch()
            # An ask must see all that this process has spent, so it goes with the last of the changes.
            errands = list(self._errands)[: base.BATCH] if is_all else []
            asks = [errand.ask for errand in errands if errand.ask]
            reads = list(self._books.stale.values()) if is_all else []
            new_holds = self._books.note_asked(asks)
        answers = self._store.exchange(changes, first_number, asks + reads)
        with self._lock:
            if self._store.was_emptied:
                self._books.known.clear()
            self._books.note_written()
            self._failure = self._reported_at = None
            for ask, answer in zip(asks + reads, answers, strict=True):
                self._books.note_answer(ask, answer, new_holds)
                self._books.stale.pop(ask.account, None)
            in_order = iter(answers)
            for errand in errands:
                self._finish(errand, next(in_order) if errand.ask else None)

    def _read_meanwhile(self, failure: Exception | None) -> None:
        """A locked store can still be read, which is enough to refuse a call. If it is stuck, nobody waits on."""
        with self._lock:
            errands = list(self._errands)
            asks = [errand.ask for errand in errands if errand.ask]
            reads = list({ask.account: Ask(ask.account, ask.now) for ask in asks}.values())
            self._books.stale.clear()
        try:
            answers = self._store.exchange([], 0, reads) if reads else []
        except StoreBusyError:
            reads, answers = [], []
        with self._lock:
            for ask, answer in zip(reads, answers, strict=True):
                self._books.note_answer(ask, answer, set())
            read = {ask.account: answer for ask, answer in zip(reads, answers, strict=True)}
            for errand in errands:
                if answer_now := errand.ask and self._books.decide_by(read.get(errand.ask.account), errand.ask):
                    self._finish(errand, answer_now)
                elif failure:
                    self._finish(errand, error=failure)

    def _fail(self, error: Exception, waiting: list[_Errand]) -> None:
        with self._lock:
            self._failure, self._failed_at = error, time.monotonic()
            self._books.stale.clear()
            for errand in list(self._errands):
                if errand in waiting or not errand.insists:
                    self._finish(errand, error=error)

    def _finish(self, errand: _Errand, answer: Decision | None = None, *, error: Exception | None = None) -> None:
        self._errands.pop(errand, None)
        if not errand.is_set:
            errand.answer, errand.error = answer, error
            errand.set()

    def _report(self, error: Exception, sender: object) -> None:
        """Log an outage once, and signal it when it begins and every few seconds while callers meet it."""
        now = time.monotonic()
        with self._lock:
            earlier = self._reported_at
            if earlier is not None and now - earlier < _OUTAGE_SECONDS:
                return
            self._reported_at = now
        if earlier is None:
            reason = error if isinstance(error, StoreFormatError) else type(error).__name__
            warn("The quota store %s failed (%s). Spend is kept until it is back.", self._store.name, reason)
        report_failure(sender, Event(name="quota store"), error)


# A ledger lives while a quota uses it, while its thread has work, or while it is among the latest, which serve quotas
# that are made for each request. So dropped quotas leave few files and connections open.
_ledgers: "weakref.WeakValueDictionary[object, Ledger]" = weakref.WeakValueDictionary()
_latest_files: Bounded[Ledger] = Bounded(limit=4)
_latest_servers: Bounded[Ledger] = Bounded(limit=64)
_lock = new_lock()
_closed: list[Ledger] = []
_is_exiting = False


def ledger_for(store: Any) -> Ledger:
    is_path = isinstance(store, str | os.PathLike)
    if not is_path:
        check_client(store, "store is a path or a Redis client")
    elif "://" in (path := os.fsdecode(store)) or path in ("", ":memory:"):
        raise ValueError("store is the path of a file, or a client such as redis.Redis.from_url(url)")
    elif ledger := _ledgers.get(path):  # an absolute path needs no more work
        return ledger
    name = os.path.abspath(os.path.expanduser(path)) if is_path else address_of(store)
    key = name if is_path else (name, login_of(store))
    if ledger := _ledgers.get(key):
        return ledger
    with lazy_import():
        from eventbus._spend.stores.redis import RedisStore
        from eventbus._spend.stores.sqlite import SqliteStore

    new = Ledger(SqliteStore(name) if is_path else RedisStore(store))
    with _lock:
        _watch_the_process()
        ledger = _ledgers.setdefault(key, new)
        (_latest_files if is_path else _latest_servers).add(key, ledger)
    return ledger


def flush_all() -> None:
    """For a process that may end without running its exit handlers."""
    for ledger in _all_ledgers():
        ledger.flush()


def _all_ledgers() -> list[Ledger]:
    with _lock:
        return list(_ledgers.values())


def _may_end_abruptly() -> bool:
    """Whether a settlement must be written at once, since no exit handler will see to it."""
    # A `multiprocessing.Pool` kills its workers, which are daemons, as soon as it has their results.
    processes = sys.modules.get("multiprocessing.process")
    if _is_exiting or (processes and processes.current_process().daemon):
        return True
    # uvicorn finishes its requests after a SIGTERM, and then dies of that signal.
    server = "uvicorn" in sys.modules and getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return getattr(server, "should_exit", False) is True


@functools.cache
def _watch_the_process() -> None:
    atexit.register(_flush_at_exit)
    with contextlib.suppress(RuntimeError):  # the interpreter is already ending
        threading._register_atexit(_flush_if_a_child)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        # SQLite's locks go wrong in a child that inherits a connection.
        os.register_at_fork(before=_close_files, after_in_parent=_resume, after_in_child=_resume_in_child)


def _flush_at_exit() -> None:
    global _is_exiting
    _is_exiting = True
    for ledger in _all_ledgers():
        ledger._flush_at_exit()
    _close_files()  # while a store can still import what it needs to give up a descriptor
    _resume()


def _flush_if_a_child() -> None:
    """A child of `multiprocessing` runs no exit handlers but those of `threading`."""
    if (processes := sys.modules.get("multiprocessing.process")) and processes.parent_process():
        _flush_at_exit()


def _close_files() -> None:
    """Close each SQLite store, and keep it closed until `_resume`."""
    for ledger in _all_ledgers():
        if ledger._store.is_local:
            ledger._store_lock.acquire()
            _closed.append(ledger)
            ledger._store.close()


def _resume() -> None:
    for ledger in [each for each in _closed if each._store_lock._is_owned()]:
        _closed.remove(ledger)
        ledger._store_lock.release()


def _resume_in_child() -> None:
    for ledger in _ledgers.values():
        ledger._reset()
    _resume()
