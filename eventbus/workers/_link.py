"""A job's numbered messages to one home, and that home's answers. Nothing here fails or hangs the job."""

import contextlib
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from eventbus import RunStopped, report_dropped
from eventbus._support.fork import new_lock
from eventbus.workers import _wire as wire
from eventbus.workers._home import start_thread
from eventbus.workers._session import WORKER
from eventbus.workers._ticket import Destination
from eventbus.workers._transport import Line, Transport
from eventbus.workers._wire import Item, News, Refused, Stop

# The longest that one wait may take, however steadily home gets on.
_DEADLINE_SECONDS = 30.0
_TICK_SECONDS = 0.01
_HEARTBEAT_SECONDS = 2.0
_BATCH_ITEMS, _BATCH_BYTES = 200, 1 << 20
# How far a job may get ahead of its home. This bounds what is in a socket or in Redis.
_AHEAD_ITEMS, _AHEAD_BYTES = 5000, 8 << 20

_LAPSED = "the blocks that invited the job have ended, or its ticket is not theirs"


class Link:
    def __init__(self, transport: Transport, destination: Destination) -> None:
        self.transport = transport
        self.destination = destination
        self.wants: dict[str, str] = {"Event": "Event"}
        self.asks: dict[str, str] = {}
        #: The refusal that home has pushed, if a guard has tripped.
        self.stop: Stop | None = None
        #: Why nothing more gets home.
        self.broken: str | None = None
        self._pid = os.getpid()
        self._job = secrets.token_hex(12)
        self._head = wire.encode({"ticket": destination.secret, "job": self._job})[:-1]
        self._line: Line | None = None
        self._lock = new_lock()
        self._is_busy = self._has_ended = False
        self._closed = threading.Event()
        # Any thread adds to this with no lock: an item, and whether it is an event.
        self._queued: deque[tuple[str, bool]] = deque()
        self._sent = self._heard = 0
        # For each item that home has not confirmed: its size, and whether it is an event.
        self._unconfirmed: deque[tuple[int, bool]] = deque()
        self._bytes_ahead = self._lost = 0
        self._refused: Refused | None = None
        self._sent_at = self._polled_at = time.monotonic()

    def open(self) -> None:
        def greet() -> None:
            self._line = self.transport._connect(self.destination, self._job)
            if greeting := self._line.greeting():
                self._take_in(greeting)
            else:
                self._ask(wire.HELLO, None)

        self._safely(greet)
        if self.broken:
            report_dropped(WORKER, 1, f"a whole job goes unheard: {self.broken}")
            return
        with contextlib.suppress(RuntimeError):  # with no thread, events go at the next start or end
            start_thread(self._pump)

    def send(self, item: str, *, at_once: bool) -> None:
        self._queued.append((item, True))
        if at_once or self.broken or len(self._queued) >= _BATCH_ITEMS or len(item) > _BATCH_BYTES:
            self._safely(self._flush)

    def ask(self, kind: str, data: object = None, item: str | None = None) -> RunStopped | None:
        """Send an item, and wait until home has heard it and all before it. Returns its refusal, if any."""
        if kind == wire.START and item and (self.broken or self._is_reentered()):
            self.send(item, at_once=True)
            return None
        refusal = self._safely(lambda: self._ask(kind, data, item))
        return wire.unpack_refusal(refusal) if refusal else None

    def catch_up(self) -> None:
        if self._queued or self._unconfirmed:
            self.ask(wire.SYNC)

    def close(self) -> None:
        def part() -> None:
            if self._queued or self._unconfirmed:
                self._ask(wire.BYE, True)
            else:  # there is nothing to wait for
                self._queued.append((Item(wire.BYE, False).to_text(), False))
                self._flush()

        if os.getpid() != self._pid:  # a forked child leaves the job's block too, but the job goes on
            return
        self._closed.set()
        self._safely(part)
        with self._lock:
            self._break("the job has ended")
            self._has_ended = True  # no later report is due, so each further loss makes its own
        self._report_losses()

    def _is_reentered(self) -> bool:
        with self._lock:
            return self._is_busy

    def _safely(self, talk: Callable[[], Any]) -> Any:
        """One thread talks at a time. A finalizer that interrupts it leaves its event in the queue."""
        with self._lock:
            if self._is_busy:
                return None
            was_broken, self._is_busy = self.broken, True
            try:
                result = None if was_broken else talk()
            except (OSError, ValueError) as error:
                result = None
                self._break(f"its home cannot be reached ({type(error).__name__})")
            finally:
                self._is_busy = False
            while self.broken and self._queued:
                self._lost += self._queued.popleft()[1]
        if self.broken and (not was_broken or self._has_ended or self._lost >= _AHEAD_ITEMS):
            self._report_losses()
        return result

    def _break(self, reason: str) -> None:
        self.broken = self.broken or reason
        self._closed.set()
        self._lost += sum(is_event for _, is_event in self._unconfirmed)
        self._unconfirmed.clear()
        if self._line:
            self._line.close()

    def _report_losses(self) -> None:
        with self._lock:
            lost, self._lost = self._lost, 0
        if lost:
            report_dropped(WORKER, lost, f"a job goes on unheard: {self.broken}")

    def _pump(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            assert self._line
            if self._queued or time.monotonic() - self._polled_at >= self._line.poll_seconds:
                self._safely(self._flush)

    def _ask(self, kind: str, data: object, item: str | None = None) -> Any:
        question = item or Item(kind, data).to_text(), kind == wire.START
        outgoing = self._batches(question)
        number, self._refused = self._sent - 1, None
        self._wait(lambda: self._heard > number, outgoing)
        return self._refused.refusal if self._refused and self._refused.item_number == number else None

    def _flush(self) -> None:
        outgoing = self._batches()
        if not outgoing and time.monotonic() - self._sent_at > _HEARTBEAT_SECONDS:
            outgoing = [self._batch([])]
        self._exchange(outgoing, 0)
        self._wait(lambda: len(self._unconfirmed) < _AHEAD_ITEMS and self._bytes_ahead < _AHEAD_BYTES, [])

    def _batches(self, last: tuple[str, bool] | None = None) -> list[bytes]:
        taken = [self._queued.popleft() for _ in range(len(self._queued))] + ([last] if last else [])
        batches, items, size = [], list[str](), 0
        for item, is_event in taken:
            if items and size + len(item) > _BATCH_BYTES:
                batches.append(self._batch(items))
                items, size = [], 0
            items.append(item)
            size += len(item)
            self._unconfirmed.append((len(item), is_event))
            self._bytes_ahead += len(item)
        return [*batches, self._batch(items)] if items else batches

    def _batch(self, items: list[str]) -> bytes:
        first, self._sent, self._sent_at = self._sent, self._sent + len(items), time.monotonic()
        return f'{self._head},"first":{first},"items":[{",".join(items)}]}}'.encode()

    def _wait(self, is_done: Callable[[], bool], outgoing: list[bytes]) -> None:
        began = progressed_at = time.monotonic()
        while not (is_done() or self.broken):
            heard, now = self._heard, time.monotonic()
            if now - progressed_at > wire.PATIENCE_SECONDS or now - began > _DEADLINE_SECONDS:
                raise TimeoutError
            if not outgoing and now - self._sent_at > _HEARTBEAT_SECONDS:
                outgoing = [self._batch([])]
            self._exchange(outgoing, 0.5)
            outgoing = []
            if self._heard > heard:
                progressed_at = time.monotonic()

    def _exchange(self, outgoing: list[bytes], wait_seconds: float) -> None:
        assert self._line
        self._polled_at = time.monotonic()
        for message in self._line.exchange(outgoing, wait_seconds):
            self._take_in(wire.decode_news(message))

    def _take_in(self, news: News) -> None:
        while self._heard < news.get("heard", 0) and self._unconfirmed:
            self._heard += 1
            self._bytes_ahead -= self._unconfirmed.popleft()[0]
        self.wants, self.asks = news.get("wants", self.wants), news.get("asks", self.asks)
        self._refused = news.get("refused", self._refused)
        if not (self.stop and self.stop.stops_chunks):
            self.stop = news.get("stop", self.stop)
        if news.get("lapsed"):
            self._break(_LAPSED)
