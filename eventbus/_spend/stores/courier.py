"""Takes this process's requests to one store, many in each exchange, on a thread of its own.

Callers only wait for their answers, so each can give up at its deadline whatever the store or its client does.
"""

import random
import sys
import threading
import time

from eventbus import Event, detach, report_dropped
from eventbus._core.errors import is_interruption
from eventbus._core.signals import report_failure
from eventbus._spend.stores.base import TIMEOUT_SECONDS, Account, Answer, Ask, Store, StoreBusyError, StoreFormatError
from eventbus._spend.stores.books import BATCH, Books
from eventbus._support.fork import new_lock
from eventbus._support.log import warn
from eventbus._support.waits import Latch

# For this long after a failure no call waits for the store, unless a try in the background has succeeded.
_OUTAGE_SECONDS = 5.0
_RETRY_SECONDS = 0.5
_IDLE_SECONDS = 1.0
# The pause between tries for a busy store is random. Its bound doubles, so that waiters leave the processor to whoever
# has the lock, but only so far, so that newcomers do not always win.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.004, 0.05
_random = random.SystemRandom()


class Request(Latch):
    """An ask, or with none only the wish that what is queued be written. It is set once it has an outcome."""

    def __init__(self, ask: Ask | None, *, insists: bool = False) -> None:
        super().__init__()
        self.ask = ask
        #: Whether to try a store that has just failed.
        self.insists = insists
        self.answer: Answer | None = None
        self.error: Exception | None = None


class StoreCourier:
    def __init__(self, store: Store) -> None:
        self.store, self.books = store, Books()
        #: `lock` guards the books and the requests, and is never held during I/O. `store_lock` is, and comes first.
        self.lock, self.store_lock = new_lock(), new_lock()
        self.has_answered = False
        self._failure: Exception | None = None
        self._failed_at = self._pause_seconds = 0.0
        # When this outage was last reported, or None outside one.
        self._reported_at: float | None = None
        self.reset()

    def reset(self) -> None:
        """Start with no thread and no work, as a forked child must."""
        self.books.forget_changes()
        self.books.forget_holds()
        self._requests: dict[Request, None] = {}
        # The accounts whose calls were judged without the store, each with the read that will bring it up to date.
        self._stale: dict[Account, Ask] = {}
        self._thread: threading.Thread | None = None
        self._exchange_began: float | None = None
        # Whether the exchange under way has outlasted a caller's whole wait, so that no other need wait for it.
        self._is_hung = False
        # Released to wake the thread. Unlike an Event, a bare lock is safe to release from a finalizer.
        self._bell = threading.Lock()

    @property
    def has_work(self) -> bool:
        return self.books.has_changes or bool(self._stale)

    @property
    def is_in_use_here(self) -> bool:
        """Whether this is a finalizer or a signal handler that has interrupted the courier's own code."""
        return bool(self.lock._is_owned() or self.store_lock._is_owned())  # type: ignore[attr-defined]

    def post(self, request: Request) -> None:
        """Queue a request, or fail it at once during an outage."""
        now = time.monotonic()
        with self.lock:
            is_down = self._failure and not isinstance(self._failure, StoreFormatError)
            if not request.insists and is_down and now - self._failed_at < _OUTAGE_SECONDS:
                self._finish(request, error=self._failure)
            elif not request.insists and self._is_hung:
                self._finish(request, error=TimeoutError())
            else:
                self._requests[request] = None

    def withdraw(self, request: Request) -> None:
        """End the wait for a request. One with no outcome by now has timed out."""
        with self.lock:
            if not request.is_set:
                self._finish(request, error=TimeoutError())
                began = self._exchange_began
                self._is_hung = began is not None and time.monotonic() - began > 0.9 * TIMEOUT_SECONDS
            if request.error and request.ask and len(self._stale) < BATCH:
                self._stale[request.ask.account] = Ask(request.ask.account, request.ask.now)

    def nudge(self) -> None:
        """Have what is queued written in the background."""
        if self.has_work and not (self._failure and time.monotonic() - self._failed_at < _RETRY_SECONDS):
            self.wake()

    def wake(self) -> bool:
        """Set the thread to work. Returns False if the caller must do the work, as when the interpreter is ending."""
        with self.lock:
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
        thread = threading.current_thread()
        try:
            while self._thread is thread:
                if self._bell.acquire(timeout=_IDLE_SECONDS) or self._requests:
                    self.serve(float("inf"))
                    continue
                with self.lock:
                    if not self._requests:
                        self._thread = None
        finally:
            if self._thread is thread:
                self._thread = None

    def serve(self, deadline: float) -> None:
        """Make exchanges until no request is waiting."""
        while self._requests or self.has_work:
            if self._pause_seconds:
                time.sleep(_random.uniform(0, self._pause_seconds))
            self.take_turn(TIMEOUT_SECONDS)
            if not self._requests or time.monotonic() >= deadline:
                return

    def take_turn(self, wait_seconds: float = 0) -> None:
        """Try one exchange, unless another thread is making one."""
        if not self.store_lock.acquire(timeout=wait_seconds):
            return
        waiting = list(self._requests.copy())
        failure: Exception | None = None
        try:
            self._exchange_began = time.monotonic()
            try:
                self._pause_seconds, pause = 0, self._pause_seconds
                self._exchange()
            except StoreBusyError as busy:
                failure = busy if busy.is_stuck else None
                # Nobody waits for a stuck store, so a pause would only delay each call.
                self._pause_seconds = 0 if failure else min(pause * 2 or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
                self._read_meanwhile(failure)
        except BaseException as error:
            self.store.close()
            if is_interruption(error) or not isinstance(error, Exception):
                raise
            self._fail(failure := error, waiting)
        finally:
            with self.lock:
                self._exchange_began, self._is_hung = None, False
            was_emptied, self.store.was_emptied = self.store.was_emptied, False
            self.store_lock.release()
            if was_emptied:
                report_dropped(self, 1, f"the quota store {self.store.name} was emptied, so its spend starts afresh")
        # A caller reports a failure in the name of its quota, and a retry in the background is no news.
        if failure and not waiting and self._reported_at is None:
            self.report(failure, self)

    def _exchange(self) -> None:
        self.store.lock()
        with self.lock:
            changes, first_number, is_all = self.books.next_batch()
            # An ask must see all that this process has spent, so it goes with the last of the changes.
            requests = list(self._requests)[:BATCH] if is_all else []
            asks = [request.ask for request in requests if request.ask]
            reads = list(self._stale.values()) if is_all else []
            new_holds = self.books.note_asked(asks)
        answers = self.store.exchange(changes, first_number, asks + reads)
        with self.lock:
            if self.store.was_emptied:
                self.books.forget_accounts()
            self.books.note_written()
            self.has_answered, self._failure, self._reported_at = True, None, None
            for ask, answer in zip(asks + reads, answers, strict=True):
                self.books.note_answer(ask, answer, new_holds)
                self._stale.pop(ask.account, None)
            in_order = iter(answers)
            for request in requests:
                self._finish(request, next(in_order) if request.ask else None)

    def _read_meanwhile(self, failure: Exception | None) -> None:
        """A locked store can still be read, which is enough to refuse a call. If it is stuck, nobody waits on."""
        with self.lock:
            requests = list(self._requests)
            asks = [request.ask for request in requests if request.ask]
            reads = list({ask.account: Ask(ask.account, ask.now) for ask in asks}.values())
            self._stale.clear()
        try:
            answers = self.store.exchange([], 0, reads) if reads else []
        except StoreBusyError:
            reads, answers = [], []
        with self.lock:
            for ask, answer in zip(reads, answers, strict=True):
                self.books.note_answer(ask, answer, set())
            read = {ask.account: answer for ask, answer in zip(reads, answers, strict=True)}
            for request in requests:
                if answer_now := request.ask and self._answer_from(read.get(request.ask.account), request.ask):
                    self._finish(request, answer_now)
                elif failure:
                    self._finish(request, error=failure)

    def _answer_from(self, read: Answer | None, ask: Ask) -> Answer | None:
        if read is None or ask.limits is None:
            return None if self.books.count_changes() else read
        answer = self.books.judge(ask)
        return None if answer.is_granted else answer

    def _fail(self, error: Exception, waiting: list[Request]) -> None:
        with self.lock:
            self._failure, self._failed_at = error, time.monotonic()
            self._stale.clear()
            for request in list(self._requests):
                if request in waiting or not request.insists:
                    self._finish(request, error=error)

    def _finish(self, request: Request, answer: Answer | None = None, *, error: Exception | None = None) -> None:
        self._requests.pop(request, None)
        if not request.is_set:
            request.answer, request.error = answer, error
            request.set()

    def report(self, error: Exception, sender: object) -> None:
        """Log an outage once, and signal it when it begins and every few seconds while callers meet it."""
        now = time.monotonic()
        with self.lock:
            earlier = self._reported_at
            if earlier is not None and now - earlier < _OUTAGE_SECONDS:
                return
            self._reported_at = now
        if earlier is None:
            reason = error if isinstance(error, StoreFormatError) else type(error).__name__
            warn("The quota store %s failed (%s). Spend is kept until it is back.", self.store.name, reason)
        report_failure(sender, Event(name="quota store"), error)
