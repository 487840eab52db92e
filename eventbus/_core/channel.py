"""A bounded queue from any thread to one reader, which slows producers but never deadlocks them."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from eventbus._core import signals
from eventbus._core.local import current_delivery
from eventbus._support.fork import new_lock

MAX_BUFFERED = 100_000
# A loop that takes longer than this to run a callback counts as blocked.
_PROBE_SECONDS = 0.25
# A reader that has taken nothing for this long may be waiting for the producer, on a lock say.
_PATIENCE_SECONDS = 5.0

_Item = TypeVar("_Item")


class Wakeup:
    """A one-shot signal from any thread to a coroutine."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self.future: asyncio.Future[None] = self._loop.create_future()

    def __call__(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is waiting
            if threading.get_ident() == self._thread:
                self._resolve()
            else:
                self._loop.call_soon_threadsafe(self._resolve)

    def _resolve(self) -> None:
        if not self.future.done():
            self.future.set_result(None)

    async def wait(self, timeout: float) -> None:
        timer = self._loop.call_later(timeout, self._resolve)
        try:
            await self.future
        finally:
            timer.cancel()


class Channel(Generic[_Item]):
    def __init__(self, owner: object, capacity: int) -> None:
        self.items: deque[_Item] = deque()
        self.is_closed = False
        self.dropped = 0
        self._owner = owner
        self._capacity = capacity
        self._loop: asyncio.AbstractEventLoop | None = None
        self._reader_thread: int | None = None
        self._lock = new_lock()
        self._wake_reader: Callable[[], None] | None = None
        self._waiting_producers: deque[Callable[[], None]] = deque()
        self._stuck_since: float | None = None
        self._probe_sent: float | None = None

    def attach_reader(self, loop: asyncio.AbstractEventLoop | None, thread: int) -> None:
        """`loop` is None for a reader that blocks its thread."""
        self._loop, self._reader_thread = loop, thread

    def put(self, item: _Item) -> bool:
        """Add an item without waiting. Returns False if it was dropped, which is reported."""
        with self._lock:
            accepted = not self.is_closed and len(self.items) < max(MAX_BUFFERED, self._capacity)
            if accepted:
                self.items.append(item)
                wake, self._wake_reader = self._wake_reader, None
        if not accepted:
            self.report_dropped(1, "it came after the block had ended" if self.is_closed else "its queue was full")
        elif wake:
            wake()
        return accepted

    def report_dropped(self, count: int, reason: str) -> None:
        with self._lock:
            self.dropped += count
        signals.report_dropped(self._owner, count, reason)

    def slow_producer(self) -> None:
        """If the queue is full, make the producer wait in whichever way it safely can."""
        if len(self.items) < self._capacity:
            return
        receipts = current_delivery().receipts
        if receipts is not None:
            receipts.append(self.wait_for_room)
        elif threading.get_ident() != self._reader_thread:
            while self._should_wait():
                room = threading.Event()
                if self._notify_on_room(room.set):
                    room.wait(_PROBE_SECONDS / 2)
                    self._stop_waiting(room.set)

    async def wait_for_room(self) -> None:
        while self._should_wait():
            room = Wakeup()
            if self._notify_on_room(room):
                try:
                    await room.wait(_PROBE_SECONDS / 2)
                finally:
                    self._stop_waiting(room)

    def _notify_on_room(self, wake: Callable[[], None]) -> bool:
        self._waiting_producers.append(wake)
        if len(self.items) >= self._capacity and not self.is_closed:
            return True
        self._stop_waiting(wake)
        return False

    def _stop_waiting(self, wake: Callable[[], None]) -> None:
        with contextlib.suppress(ValueError, IndexError, RuntimeError):  # the reader got there first
            self._waiting_producers.remove(wake)

    def _should_wait(self) -> bool:
        return len(self.items) >= self._capacity and not self.is_closed and self.reader_is_responsive()

    def reader_is_responsive(self) -> bool:
        now = time.monotonic()
        stuck_since = self._stuck_since = self._stuck_since or now
        if now - stuck_since > _PATIENCE_SECONDS:
            return False
        if self._loop is None or threading.get_ident() == self._reader_thread:
            return True
        # The reader's loop may be blocked on this very thread. If it is free, it answers a probe.
        probe_sent = self._probe_sent
        if probe_sent is not None:
            return now - probe_sent < _PROBE_SECONDS
        self._probe_sent = now
        try:
            self._loop.call_soon_threadsafe(setattr, self, "_probe_sent", None)
        except RuntimeError:
            return False
        return True

    def take(self) -> _Item:
        """Remove the oldest item. Raises IndexError if there is none."""
        item = self.items.popleft()
        self._stuck_since = self._probe_sent = None
        # Waking at half empty, not at each item, saves a thread switch for each event.
        if self._waiting_producers and len(self.items) <= self._capacity // 2:
            self._wake_producers()
        return item

    def notify_on_item(self, wake: Callable[[], None]) -> bool:
        """Have `wake` called at the next item or at closing. False if that has already happened."""
        with self._lock:
            if self.items or self.is_closed:
                return False
            self._wake_reader = wake
            return True

    def close(self, last: _Item | None = None) -> None:
        """Accept no more, after `last`, which no limit refuses. What is queued stays for the reader."""
        with self._lock:
            if last is not None:
                self.items.append(last)
            self.is_closed = True
            wake, self._wake_reader = self._wake_reader, None
        if wake:
            wake()
        self._wake_producers()

    def _wake_producers(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._waiting_producers.popleft()()
