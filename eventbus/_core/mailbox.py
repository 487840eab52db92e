"""A bounded queue that slows producers but never deadlocks them, and on it the mailboxes of async listeners."""

import asyncio
import contextlib
import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Context, ContextVar
from typing import Any, Generic, TypeVar

from eventbus._core import signals
from eventbus._core.delivery import CASCADE_CUT, MAX_CASCADE_DEPTH, finish_delivery, reaches_producer
from eventbus._core.errors import RunStopped
from eventbus._core.event import Event
from eventbus._core.listener import Subscription, any_declares, listener_name
from eventbus._core.local import current_delivery
from eventbus._support.fork import new_lock
from eventbus._support.log import log_failure
from eventbus._support.waits import Latch

MAX_BUFFERED = 100_000
# A loop that takes longer than this to run a callback counts as blocked.
_PROBE_SECONDS = 0.25
# A reader that has taken nothing for this long may be waiting for the producer, on a lock say.
_PATIENCE_SECONDS = 5.0

_Item = TypeVar("_Item")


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
        self._waiting_producers: deque[Latch] = deque()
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
            for room in self._waits_for_room():
                room.wait(_PROBE_SECONDS / 2)

    async def wait_for_room(self) -> None:
        for room in self._waits_for_room():
            await room.await_set(_PROBE_SECONDS / 2)

    def _waits_for_room(self) -> Iterator[Latch]:
        while self._is_full() and self.reader_is_responsive():
            self._waiting_producers.append(room := Latch())
            if self._is_full():
                yield room
            with contextlib.suppress(ValueError, IndexError, RuntimeError):  # the reader got there first
                self._waiting_producers.remove(room)

    def _is_full(self) -> bool:
        return len(self.items) >= self._capacity and not self.is_closed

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
                self._waiting_producers.popleft().set()


_LETTERS_BETWEEN_YIELDS = 64
_TOO_LATE = (
    "%s raised %s, which STOPPED NOTHING: an async listener hears a start after the work has begun. Make it a "
    "plain function or a Guard, or use ToolPolicy(confirm=...) to wait for an approval."
)


class _Letter:
    def __init__(self, event: Event, coroutine: Coroutine[Any, Any, object], cause: "_Letter | None") -> None:
        self.event = event
        self.coroutine = coroutine
        self.depth: int = cause.depth + 1 if cause else 0
        self.root: _Letter | None = (cause.root or cause) if cause else None
        self.is_cut = self.is_done = self.is_held = False
        # For an inline listener: how to wake the producer, and what to raise there.
        self.wake: Latch | None = None
        self.error: BaseException | None = None

    def finish(self) -> None:
        self.is_done = True
        if self.wake:
            self.wake.set()


# The letter whose listener is running here.
_being_heard: ContextVar[_Letter | None] = ContextVar("eventbus.being_heard", default=None)


def _release_after_delivery(letter: _Letter, channel: Channel[_Letter] | None) -> None:
    """Hold a letter from another thread until all have heard its event, or its effects would overtake it."""
    delivery = current_delivery()
    if delivery.held is not None:
        delivery.held.append((letter, channel))
        return
    delivery.held = held = [(letter, channel)]
    try:
        finish_delivery(delivery)
    finally:
        delivery.held = None
        for each, _ in held:
            each.is_held = False
    for _, queue in held:
        if queue:
            queue.slow_producer()


class PostOffice:
    """The mailboxes of one `async with` block."""

    def __init__(self, queue_size: int, drain_timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self.queue_size = queue_size
        self.is_draining = self.is_closed = False
        self._drain_timeout = drain_timeout
        #: The block's own, once it is open. Listeners run in it, so what they record goes to the same block.
        self.context: Context
        self.mailboxes: dict[Subscription, Mailbox] = {}
        self._lock = new_lock()

    def post(self, subscription: Subscription, event: Event, coroutine: Coroutine[Any, Any, object]) -> None:
        if subscription not in self.mailboxes:
            with self._lock:
                if subscription not in self.mailboxes:
                    self.mailboxes[subscription] = Mailbox(self, subscription)
        self.mailboxes[subscription].post(event, coroutine)

    async def drain(self) -> None:
        self.is_draining = True
        if asyncio.get_running_loop() is not self.loop:
            return
        deadline = time.monotonic() + self._drain_timeout
        while (busy := [box for box in self.mailboxes.copy().values() if box.is_busy]) and time.monotonic() < deadline:
            busy[0].wake_when_idle = idle = Latch()
            await idle.await_set(deadline - time.monotonic())
            deadline = max(deadline, *(box.progressed_at + self._drain_timeout for box in busy))
        self.close()
        if workers := [box.worker for box in busy if box.worker]:
            await asyncio.wait(workers, timeout=0.1)  # lets the cancelled listeners unwind

    def close(self) -> None:
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            mailboxes = list(self.mailboxes.values())
        for mailbox in mailboxes:
            mailbox.close()


class Mailbox:
    _has_given_up = False

    def __init__(self, post_office: PostOffice, subscription: Subscription) -> None:
        self.worker: asyncio.Task[None] | None = None
        self.wake_when_idle: Latch | None = None
        self._post_office = post_office
        self._listener = subscription.listener
        self._raises = functools.partial(reaches_producer, Subscription(self._listener, subscription.raises))
        self._is_inline = any_declares("run_inline", self._listener)
        # Such a listener has spend to save. It is waited for while it makes progress, and goes on after the block.
        self._outlasts_block = any_declares("_outlasts_block", self._listener)
        self.progressed_at = -math.inf
        self._hearing: _Letter | None = None
        self._channel = Channel[_Letter](self._listener, post_office.queue_size)
        self._channel.attach_reader(post_office.loop, post_office.thread)
        self._channel.notify_on_item(self._schedule_worker)
        if post_office.is_closed:
            self._channel.close()

    @property
    def is_busy(self) -> bool:
        return bool(self.worker or self._channel.items)

    def post(self, event: Event, coroutine: Coroutine[Any, Any, object]) -> None:
        cause = _being_heard.get()
        if cause and cause.is_done:
            cause = None  # a task that a listener started and did not wait for
        letter = _Letter(event, coroutine, cause)
        letter.is_held = threading.get_ident() != self._post_office.thread
        receipts = current_delivery().receipts if self._is_inline and cause is None else None
        if receipts is not None:
            letter.wake = Latch()
        if not self._accept(letter):
            coroutine.close()
            return
        if receipts is not None:
            receipts.append(functools.partial(self._wait_until_heard, letter))
        # A listener never waits for a queue: it may be its own.
        queue_to_wait_for = self._channel if cause is None and receipts is None else None
        if letter.is_held:
            _release_after_delivery(letter, queue_to_wait_for)
        elif queue_to_wait_for:
            queue_to_wait_for.slow_producer()

    def _accept(self, letter: _Letter) -> bool:
        if letter.root and (letter.root.is_cut or letter.depth > MAX_CASCADE_DEPTH):
            if not letter.root.is_cut:
                letter.root.is_cut = True
                self._channel.report_dropped(1, CASCADE_CUT)
            return False
        if self._post_office.is_draining and not letter.root:
            self._channel.report_dropped(1, "it came after the block had ended")
            return False
        return self._channel.put(letter)

    async def _wait_until_heard(self, letter: _Letter) -> None:
        try:
            heard, same_loop = letter.wake or Latch(), asyncio.get_running_loop() is self._post_office.loop
            while not letter.is_done and (same_loop or self._channel.reader_is_responsive()):
                await heard.await_set(0.1)
        finally:
            letter.wake = None
        if letter.error:
            raise letter.error

    def _schedule_worker(self) -> None:
        if not self._has_given_up:
            with contextlib.suppress(RuntimeError):  # the loop has closed; close() counts the letters
                self._post_office.loop.call_soon_threadsafe(self._start_worker)

    def _start_worker(self) -> None:
        if not self._has_given_up and self._channel.items:
            context = self._post_office.context.copy()
            self.worker = self._post_office.loop.create_task(self._work(), name="eventbus listener", context=context)
            self.worker.add_done_callback(self._after_work)

    def _after_work(self, worker: "asyncio.Task[None]") -> None:
        self.worker = None
        if self._channel.is_closed and worker.cancelled():
            self._give_up()
        if not self._channel.notify_on_item(self._schedule_worker):
            self._start_worker()
        if self.wake_when_idle:
            self.wake_when_idle.set()

    async def _work(self) -> None:
        for _ in range(_LETTERS_BETWEEN_YIELDS):
            try:
                letter = self._hearing = self._channel.take()
            except IndexError:
                return
            _being_heard.set(letter)
            try:
                while letter.is_held:
                    await asyncio.sleep(0.001)
                await letter.coroutine
            except (Exception, asyncio.CancelledError) as error:
                if self._channel.is_closed and isinstance(error, asyncio.CancelledError):
                    return self._give_up()
                if letter.wake and isinstance(error, Exception) and self._raises(error):
                    letter.error = error
                else:
                    if isinstance(error, RunStopped):
                        log_failure(_TOO_LATE, listener_name(self._listener), type(error).__name__, once=True)
                    signals.report_failure(self._listener, letter.event, error)
            finally:
                self._hearing = None
                letter.coroutine.close()
                letter.finish()
                if self._outlasts_block:
                    self.progressed_at = time.monotonic()

    def close(self) -> None:
        self._channel.close()
        if not (self._outlasts_block and self._post_office.loop.is_running()):
            self._give_up()

    def _give_up(self) -> None:
        if self._has_given_up:
            return
        self._has_given_up = True
        missed = 1 if self._hearing else 0
        with contextlib.suppress(IndexError):
            while letter := self._channel.take():
                letter.coroutine.close()
                letter.finish()
                missed += 1
        if self.worker:
            with contextlib.suppress(RuntimeError):
                self._post_office.loop.call_soon_threadsafe(self.worker.cancel)
        if missed:
            self._channel.report_dropped(missed, "it had not heard them when the block ended")
