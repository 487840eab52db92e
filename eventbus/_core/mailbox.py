"""Async listeners. Calling one gives a coroutine; its mailbox awaits those in order on the block's loop."""

import asyncio
import contextlib
import functools
import math
import threading
import time
from collections.abc import Coroutine
from contextvars import ContextVar, copy_context
from typing import Any

from eventbus._core import signals
from eventbus._core.channel import Channel, Wakeup
from eventbus._core.delivery import CASCADE_CUT, MAX_CASCADE_DEPTH, finish_delivery, reaches_producer
from eventbus._core.errors import RunStopped
from eventbus._core.event import Event
from eventbus._core.listener import Subscription, declared, listener_name, members_of
from eventbus._core.local import current_delivery
from eventbus._support.fork import new_lock
from eventbus._support.log import Once, log_failure

_LETTERS_BETWEEN_YIELDS = 64


class _Letter:
    __slots__ = ("coroutine", "depth", "error", "event", "is_cut", "is_done", "is_held", "root", "wake")

    def __init__(self, event: Event, coroutine: Coroutine[Any, Any, object], cause: "_Letter | None") -> None:
        self.event = event
        self.coroutine = coroutine
        self.depth: int = cause.depth + 1 if cause else 0
        self.root: _Letter | None = (cause.root or cause) if cause else None
        self.is_cut = self.is_done = self.is_held = False
        # For an inline listener: how to wake the producer, and what to raise there.
        self.wake: Wakeup | None = None
        self.error: BaseException | None = None

    def finish(self) -> None:
        self.is_done = True
        if self.wake:
            self.wake()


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
        self._mailboxes: dict[Subscription, Mailbox] = {}
        self._lock = new_lock()

    def adopt_context(self) -> None:
        """Listeners run in the block's own context, so what they record goes to the same block."""
        self.context = copy_context()

    def post(self, subscription: Subscription, event: Event, coroutine: Coroutine[Any, Any, object]) -> None:
        if subscription not in self._mailboxes:
            with self._lock:
                if subscription not in self._mailboxes:
                    self._mailboxes[subscription] = Mailbox(self, subscription)
        self._mailboxes[subscription].post(event, coroutine)

    def has_mail(self) -> bool:
        return bool(self._mailboxes)

    async def drain(self) -> None:
        self.is_draining = True
        if asyncio.get_running_loop() is not self.loop:
            return
        deadline = time.monotonic() + self._drain_timeout
        while (busy := [box for box in self._mailboxes.copy().values() if box.is_busy]) and time.monotonic() < deadline:
            busy[0].wake_when_idle = idle = Wakeup()
            await idle.wait(deadline - time.monotonic())
            deadline = max(deadline, *(box.progressed_at + self._drain_timeout for box in busy))
        self.close()
        if workers := [box.worker for box in busy if box.worker]:
            await asyncio.wait(workers, timeout=0.1)  # lets the cancelled listeners unwind

    def close(self) -> None:
        with self._lock:
            if self.is_closed:
                return
            self.is_closed = True
            mailboxes = list(self._mailboxes.values())
        for mailbox in mailboxes:
            mailbox.close()


class Mailbox:
    _has_given_up = False

    def __init__(self, post_office: PostOffice, subscription: Subscription) -> None:
        self.worker: asyncio.Task[None] | None = None
        self.wake_when_idle: Wakeup | None = None
        self._post_office = post_office
        self._listener = subscription.listener
        self._raises = functools.partial(reaches_producer, Subscription(self._listener, subscription.raises))
        self._is_inline = any(getattr(each, "run_inline", False) is True for each in members_of(self._listener))
        # Such a listener has spend to save. It is waited for while it makes progress, and goes on after the block.
        self._outlasts_block = any(declared(each, "_outlasts_block") is True for each in members_of(self._listener))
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
            letter.wake = Wakeup()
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
            same_loop = asyncio.get_running_loop() is self._post_office.loop
            while not letter.is_done and (same_loop or self._channel.reader_is_responsive()):
                letter.wake = Wakeup()
                if not letter.is_done:
                    await letter.wake.wait(0.1)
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
            self.wake_when_idle()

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
                    _warn_if_too_late(self._listener, error)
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


_is_first = Once()


def _warn_if_too_late(listener: object, error: BaseException) -> None:
    if isinstance(error, RunStopped) and _is_first(name := listener_name(listener)):
        log_failure(
            "%s raised %s, which STOPPED NOTHING: an async listener hears a start after the work has begun. Make it a "
            "plain function or a Guard, or use ToolPolicy(confirm=...) to wait for an approval.",
            *(name, type(error).__name__),
            error=None,
        )
