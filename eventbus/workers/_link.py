"""A job's numbered messages to one home, and that home's answers. A failure here never fails the job."""

import contextlib
import os
import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

from eventbus import MASKED, ChargeEvent, EndSpanEvent, Event, EventListener, RunStopped, StartSpanEvent, report_dropped
from eventbus._core.errors import defer
from eventbus._core.event import catalogue_classes
from eventbus._support.encoding import to_json_text
from eventbus._support.fork import new_lock, start_thread
from eventbus._support.waits import running_loop, running_task
from eventbus.workers import _messages as messages
from eventbus.workers._home import Line, Transport
from eventbus.workers._messages import Destination, Item, News, Refusal
from eventbus.workers._roster import WORKER

# The longest that one wait for a home without guards may take, however steadily that home gets on.
_DEADLINE_SECONDS = 30.0
_TICK_SECONDS = 0.01
_HEARTBEAT_SECONDS = 2.0
_BATCH_ITEMS, _BATCH_BYTES = 200, 1 << 20
# How far a job may get ahead of its home. This bounds what is in a socket or in Redis.
_AHEAD_ITEMS, _AHEAD_BYTES = 5000, 8 << 20

# Home's refusal, or None if it admits the item or is gone, or else the verdict that it will give later.
_Verdict: TypeAlias = RunStopped | Future[Any] | None


@dataclass(slots=True)
class _Outgoing:
    text: str
    is_event: bool
    #: Only a question has one.
    on_answer: Callable[[_Verdict], object] | None = None


def running_future() -> Future[Any]:
    """A task that awaits this and is cancelled does not cancel it, so another thread can still complete it."""
    (future := Future[Any]()).set_running_or_notify_cancel()
    return future


class Link:
    def __init__(self, transport: Transport, destination: Destination, name: str | None) -> None:
        self.transport = transport
        self.destination = destination
        self.wants: dict[str, str] = {"Event": "Event"}
        self.first_chunk_only = self.judges_tools = False
        self.asks: dict[str, str] = {}
        #: The refusal that home has pushed, if a guard has tripped.
        self.stop: Refusal | None = None
        #: Why nothing more gets home.
        self.broken: str | None = None
        #: Whether a thread of the link's own sends what is queued. `ask_later` needs it.
        self.has_pump = False
        self.is_opened = self.was_welcomed = False
        self._pid = os.getpid()
        self._job = secrets.token_hex(12)
        self._head = to_json_text({"ticket": destination.secret, "job": self._job, "name": name})[:-1]
        self._line: Line | None = None
        self._lock = new_lock()
        self._is_opening = self._is_busy = self._has_ended = self._has_flushed = False
        self._wake_pump = threading.Event()
        # Any thread may add to this queue without the lock.
        self._queued: deque[_Outgoing] = deque()
        # The items that have been sent, and that home has yet to say it heard.
        self._unconfirmed: deque[_Outgoing] = deque()
        # The answers that async code is waiting for.
        self._awaited: set[Future[_Verdict]] = set()
        # By item number: the starts that home has heard, and that a limit there keeps waiting.
        self._undecided: dict[int, Future[_Verdict]] = {}
        self._sent = self._heard = self._bytes_ahead = self._lost = 0
        self._sent_at = self._polled_at = self._told_to_wait_at = time.monotonic()

    def open(self) -> None:
        """Greet home, unless that has been done. Other threads wait here until it has."""
        with self._lock:
            if not self._is_opening:
                self._is_opening = True
                try:
                    self._greet()
                finally:
                    self.is_opened = True

    def _greet(self) -> None:
        def connect() -> None:
            self._line = self.transport._connect(self.destination, self._job)
            self.take_in(self._line.greeting)

        self._safely(connect)
        self.ask(Item(messages.HELLO).to_text())
        if self.broken:
            report_dropped(WORKER, 1, f"a whole job goes unheard: {self.broken}")
            return
        self.was_welcomed = True
        with contextlib.suppress(RuntimeError):  # with no thread, events go at the next start or end
            start_thread(self._pump)
            self.has_pump = True

    def _queue(self, item: _Outgoing) -> None:
        self._has_flushed = self._has_flushed and not item.is_event
        self._queued.append(item)

    def send(self, item: str, *, at_once: bool, is_event: bool = True) -> None:
        self._queue(_Outgoing(item, is_event))
        if self._awaited and len(self._queued) < _AHEAD_ITEMS:
            return  # the pump holds the lock until home answers, and the event loop must not wait for that
        if at_once or self.broken or len(self._queued) >= _BATCH_ITEMS or len(item) > _BATCH_BYTES:
            self._safely(self._flush)

    def ask(self, item: str, *, is_event: bool = False) -> _Verdict:
        """Send an item, and wait until home has heard it and all before it."""
        answers: list[_Verdict] = []
        self._queue(_Outgoing(item, is_event, answers.append))
        self._safely(lambda: self._wait(lambda: bool(answers)))
        return answers[0] if answers else None

    def ask_later(self, item: str, *, is_event: bool) -> Future[_Verdict]:
        """Like `ask`, but the pump does the waiting."""
        self._awaited.add(answer := running_future())
        answer.add_done_callback(self._awaited.discard)
        self._queue(_Outgoing(item, is_event, answer.set_result))
        self._wake_pump.set()
        if self.broken:
            self._safely(self._flush)
        return answer

    def catch_up(self) -> None:
        """Wait until home has heard everything so far, in the middle of the job."""
        if self._queued or self._unconfirmed:
            self.ask(Item(messages.SYNC, True).to_text())

    def flush(self) -> None:
        """Wait until home has heard everything so far, and knows that the job's result may arrive next."""
        if self.is_opened and not self._has_flushed:
            self._has_flushed = True
            self.ask(Item(messages.SYNC).to_text())

    def close(self) -> None:
        if os.getpid() != self._pid:  # a forked child leaves the job's block too, but the job goes on
            return
        if not self._is_opening:
            self._is_opening = self._has_ended = True
            self.broken = "the job has ended"
            return
        if self._has_flushed and not (self._queued or self._unconfirmed):
            self.send(Item(messages.BYE, False).to_text(), at_once=True, is_event=False)
        else:
            self.ask(Item(messages.BYE, True).to_text())
        with self._lock:
            self._break("the job has ended")
            self._has_ended = True  # from now on, each lost event is reported at once
        self._report_losses()

    def _safely(self, talk: Callable[[], None]) -> None:
        """One thread talks to home at a time. A finalizer that interrupts it leaves its event in the queue."""
        with self._lock:
            if self._is_busy:
                return
            was_broken, self._is_busy = self.broken, True
            try:
                if not was_broken:
                    talk()
            except (OSError, ValueError, TypeError, LookupError) as error:  # an answer may also be malformed
                self._break(f"its home cannot be reached ({type(error).__name__})")
            finally:
                self._is_busy = False
            if self.broken:
                self._abandon(self._queued)
        if self.broken and (not was_broken or self._has_ended or self._lost >= _AHEAD_ITEMS):
            self._report_losses()

    def _break(self, reason: str) -> None:
        self.broken = self.broken or reason
        self._wake_pump.set()
        self._abandon(self._unconfirmed)
        self._abandon(self._queued)
        while self._undecided:
            self._undecided.popitem()[1].set_result(None)
        if self._line:
            self._line.close()

    def _abandon(self, items: deque[_Outgoing]) -> None:
        while items:
            item = items.popleft()
            self._lost += item.is_event
            if item.on_answer:
                item.on_answer(None)

    def _report_losses(self) -> None:
        with self._lock:
            lost, self._lost = self._lost, 0
        if lost:
            report_dropped(WORKER, lost, f"a job goes on unheard: {self.broken}")

    def _pump(self) -> None:
        assert self._line
        while not self.broken:
            if self._wake_pump.wait(_TICK_SECONDS):
                self._wake_pump.clear()
            if self._awaited:
                self._safely(lambda: self._wait(lambda: not self._awaited))
            elif self._queued or time.monotonic() - self._polled_at >= self._line.poll_seconds:
                self._safely(self._flush)

    def _flush(self) -> None:
        self._exchange(self._batches(), 0)
        if self._undecided and time.monotonic() - self._told_to_wait_at > messages.PATIENCE_SECONDS:
            raise TimeoutError
        self._wait(self._has_room)

    def _has_room(self) -> bool:
        return len(self._unconfirmed) < _AHEAD_ITEMS and self._bytes_ahead < _AHEAD_BYTES

    def _batches(self) -> list[bytes]:
        """Take all that is queued. A question ends its batch, since home sends one refusal for a batch at most."""
        batches, items, size, is_after_question = [], list[str](), 0, False
        for _ in range(len(self._queued)):
            item = self._queued.popleft()
            if items and (is_after_question or size + len(item.text) > _BATCH_BYTES):
                batches.append(self._batch(items))
                items, size = [], 0
            items.append(item.text)
            size += len(item.text)
            is_after_question = item.on_answer is not None
            self._unconfirmed.append(item)
            self._bytes_ahead += len(item.text)
        return [*batches, self._batch(items)] if items else batches

    def _batch(self, items: list[str]) -> bytes:
        first, self._sent, self._sent_at = self._sent, self._sent + len(items), time.monotonic()
        return f'{self._head},"first":{first},"items":[{",".join(items)}]}}'.encode()

    def _wait(self, is_done: Callable[[], bool]) -> None:
        """Raises `TimeoutError` if home is taken for gone. A home that tells the job to wait is never that."""
        began = progressed_at = time.monotonic()
        is_first = True
        while not (is_done() or self.broken):
            heard = self._heard
            self._exchange(self._batches() if is_first or self._has_room() else [], 0.5)
            is_first, now = False, time.monotonic()
            began = max(began, self._told_to_wait_at)
            progressed_at = now if self._heard > heard else max(progressed_at, began)
            is_late = now - progressed_at > messages.PATIENCE_SECONDS or (
                now - began > _DEADLINE_SECONDS and not self.asks
            )
            if is_late and not is_done():
                raise TimeoutError

    def _exchange(self, outgoing: list[bytes], wait_seconds: float) -> None:
        assert self._line
        self._polled_at = time.monotonic()
        if not outgoing and self._polled_at - self._sent_at > _HEARTBEAT_SECONDS:
            outgoing = [self._batch([])]
        for message in self._line.exchange(outgoing, wait_seconds):
            self.take_in(messages.decode(message))

    def take_in(self, news: News) -> None:
        self.wants, self.asks = news.get("wants", self.wants), news.get("asks", self.asks)
        self.first_chunk_only = news.get("first_chunk_only", self.first_chunk_only)
        self.judges_tools = news.get("judges_tools", self.judges_tools)
        if not (self.stop and self.stop["stops_chunks"]):
            self.stop = news.get("stop", self.stop)
        if news.get("keep_waiting"):
            self._told_to_wait_at = time.monotonic()
        while self._heard < news.get("heard", 0) and self._unconfirmed:
            item = self._unconfirmed.popleft()
            self._heard += 1
            self._bytes_ahead -= len(item.text)
            if item.on_answer:
                item.on_answer(self._verdict_in(news) if self._heard == news["heard"] else None)
        number, refusal = news.get("decided", (-1, None))
        if waiting := self._undecided.pop(number, None):
            waiting.set_result(messages.unpack_refusal(refusal) if refusal else None)
        if news.get("lapsed"):
            self._break("the blocks that invited the job have ended, or its ticket is not theirs")

    def _verdict_in(self, news: News) -> _Verdict:
        if news.get("is_undecided"):
            return self._undecided.setdefault(news["heard"] - 1, running_future())
        return messages.unpack_refusal(news["refused"]) if "refused" in news else None


# These events do not wait for a batch, so that a worker's death loses no call and no spend.
_URGENT = (StartSpanEvent, EndSpanEvent, ChargeEvent)


class Relay(EventListener):
    def __init__(self, link: Link) -> None:
        self.link = link
        self.event_classes = [catalogue_classes.get(base, Event) for base in link.wants.values()]
        # A pushed stop is raised at a start or a chunk, so the relay hears those even if home does not want them.
        self.event_classes += [cls for cls in catalogue_classes.values() if cls._refusable]
        self.refuses_starts = bool(link.asks)
        self.first_chunk_only = link.first_chunk_only
        self._masking = link.transport._masking
        # By class: whether home wants it, and whether it must be asked.
        self._interest: dict[type[Event], tuple[bool, bool]] = {}

    @property
    def tripped(self) -> bool:
        return self.link.stop is not None

    def raise_if_stopped(self) -> None:
        self.link.open()
        if self.link.asks and isinstance(refusal := self.link.ask(Item(messages.CHECK).to_text()), RunStopped):
            raise refusal
        if (stop := self.link.stop) and stop["stops_chunks"]:
            raise messages.unpack_refusal(stop)

    def _readmit(self, start: Event) -> None:
        if self._interest_in(type(start))[1]:
            self._ask_about(start, messages.READMIT)

    def _may_refuse_tools(self, span: object) -> bool:
        return self.link.judges_tools

    def _judge_tool_call(self, start: Event, is_forced: bool) -> None:
        if self.link.judges_tools:
            self._ask_about(start, messages.JUDGE, is_forced)

    def _ask_about(self, start: Event, kind: str, is_forced: bool | None = None) -> None:
        """Raise home's refusal: now, or when an async producer awaits it."""
        link = self.link

        async def wait() -> None:
            verdict: _Verdict = awaited
            while isinstance(verdict, Future):
                verdict = await sys.modules["asyncio"].wrap_future(verdict)
            if verdict:
                raise verdict

        is_deferred = link.has_pump and running_loop() and defer(self, start, wait)
        task = running_task()
        caller = (id(task) if task else threading.get_ident()) if is_deferred or (link.has_pump and not task) else None
        item = self._item(kind, start, caller if is_forced is None else is_forced)
        if is_deferred:
            awaited = link.ask_later(item, is_event=kind == messages.START)
            return
        verdict = link.ask(item, is_event=kind == messages.START)
        if refusal := verdict.result() if isinstance(verdict, Future) else verdict:
            raise cast(RunStopped, refusal)

    def __call__(self, event: Event) -> None:
        if not (link := self.link).is_opened:
            link.open()
        is_wanted, is_asked = self._interest.get(type(event)) or self._interest_in(type(event))
        if is_wanted and link.broken:
            link.send("", at_once=True)  # a broken link only counts the event as lost
        elif is_asked and event._refusable:
            self._ask_about(event, messages.START)
        elif is_wanted:
            link.send(self._item(messages.EVENT, event), at_once=isinstance(event, _URGENT))
        if (stop := link.stop) and event._refusable and (stop["stops_chunks"] or isinstance(event, StartSpanEvent)):
            raise messages.unpack_refusal(stop)

    def _interest_in(self, event_class: type[Event]) -> tuple[bool, bool]:
        names = {base.__name__ for base in event_class.__mro__}
        is_asked = issubclass(event_class, StartSpanEvent) and not names.isdisjoint(self.link.asks)
        return self._interest.setdefault(event_class, (not names.isdisjoint(self.link.wants), is_asked))

    def _item(self, kind: str, event: Event, detail: object = None) -> str:
        item = Item(kind, *messages.pack_event(event, self._masking), detail).to_text()
        if len(item) <= messages.MAX_EVENT_BYTES:
            return item
        size = f"more than {messages.MAX_EVENT_BYTES >> 20} MiB"
        report_dropped(WORKER, 1, f"an event of {size} went without its content")
        hidden = [key for key, rule in self._masking._by_key.items() if rule == "mask"]
        return Item(kind, *messages.pack_event(event, MASKED.derive(hide=hidden, max_text=1 << 20)), detail).to_text()
