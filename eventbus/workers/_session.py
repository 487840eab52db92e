"""One job, as its home hears it. Each session has its own thread, so a slow listener holds up no other job."""

import time
from collections.abc import Callable
from typing import Any

import eventbus as bus
from eventbus import EndSpanEvent, Event, RunStopped, StartSpanEvent, report_dropped
from eventbus._core.binding import longest_lived
from eventbus._core.delivery import deliver_to_blocks
from eventbus._core.errors import note_reported
from eventbus._core.registration import ask_guards
from eventbus._core.scope import scope_var
from eventbus._core.signals import report_failure
from eventbus._records.masking.values import MAY_BE_MASKED
from eventbus._support.bounded import Bounded
from eventbus.workers import _roster as roster
from eventbus.workers import _wire as wire
from eventbus.workers._invitation import Invitation
from eventbus.workers._roster import WORKER
from eventbus.workers._seats import SeatKeeper
from eventbus.workers._unfinished import WorkerLostError, end_of
from eventbus.workers._wire import Batch, Item, News, Refused, Stop

_PROGRESS_SECONDS = 0.5
_ITEMS_BETWEEN_ANSWERS = 1000
_BYTES_BETWEEN_ANSWERS = 1 << 20


class Session:
    def __init__(self, invitation: Invitation, send: Callable[[News], None], job_name: str | None) -> None:
        self.invitation = invitation
        self.is_over = False
        #: Whether a batch is being delivered, which may take as long as the slowest listener does.
        self.is_hearing = False
        self.send = send
        self._job = roster.begin(job_name, invitation.blocks)
        self._has_gaps = False
        self._heard = self._answered = self._unanswered_bytes = 0
        self._answered_at = time.monotonic()
        self._has_stopped = False
        # The job's open spans by id, oldest first: each one's start, and when that was heard.
        self._open: Bounded[tuple[Event, int]] = Bounded()
        #: The model spans that have had their first chunk.
        self._streaming: Bounded[None] = Bounded(limit=1000)
        self._ended_for_it: set[str] = set()
        self._seat_keeper = SeatKeeper()

    def hear(self, batch: Batch) -> None:
        self.is_hearing = True
        try:
            self._hear_batch(batch)
        finally:
            self.is_hearing = False

    def come_back(self) -> None:
        """The job had fallen silent, and speaks again."""
        if not self._has_gaps:
            self._job.withdraw_loss()

    def note_gap(self, count: int, reason: str) -> None:
        """Some of the job's events will never be heard, whatever it does from now on."""
        self._has_gaps = True
        self._job.lose(reason)
        report_dropped(WORKER, count, reason)

    def _hear_batch(self, batch: Batch) -> None:
        first = batch.first
        scope_var.set(self.invitation)
        if first > self._heard:
            self.note_gap(first - self._heard, "events were lost on their way from a worker")
            self._heard = first
        news: News | None = None
        for item in batch.items[self._heard - first :]:  # a batch may be sent twice
            if self.invitation.has_lapsed:
                break
            answer = self._hear(item)
            self._heard += 1
            if answer is not None:
                news = (news or News()) | answer
            if time.monotonic() - self._answered_at > _PROGRESS_SECONDS:
                self._answer(news or {})
                news = None
        self._unanswered_bytes += batch.size
        if self.invitation.has_lapsed:
            self.is_over = True
            news = (news or News()) | self.lapse()
        is_far = self._heard - self._answered >= _ITEMS_BETWEEN_ANSWERS
        if news is not None or is_far or self._unanswered_bytes >= _BYTES_BETWEEN_ANSWERS:
            self._answer(news or {})

    def lapse(self) -> News:
        return News(lapsed=True) | self.invitation.stop()

    def push_news(self) -> None:
        """Tell the job, from another thread, if a guard has tripped or the blocks have ended."""
        if not self._has_stopped and (news := self.lapse() if self.invitation.has_lapsed else self.invitation.stop()):
            self._has_stopped = True
            self.send(news | News(heard=self._heard) if "lapsed" in news else news)

    def end_open_spans(self, *, is_lost: bool) -> None:
        """Give each span that the job has left open an end, innermost first."""
        scope_var.set(self.invitation)
        error = WorkerLostError("the worker died, or can no longer be reached") if is_lost else None
        if error and not self.invitation.has_lapsed:
            self._job.lose(reason := "a worker was lost in the middle of a job")
            report_dropped(WORKER, max(len(self._open), 1), reason)
            innermost = next(reversed(self._open.values()))[0].span if self._open else self._job.span
            self._deliver(bus.ExceptionRaisedEvent(exception=error, span=innermost))
        self._job.release()
        while self._open:
            span_id, (start, heard_at) = self._open.popitem()
            self._ended_for_it.add(str(span_id))
            self._deliver(end_of(start, "error" if is_lost else "cancelled", error, time.monotonic_ns() - heard_at))

    def _answer(self, news: News) -> None:
        self._answered, self._unanswered_bytes, self._answered_at = self._heard, 0, time.monotonic()
        self.send(news | News(heard=self._heard))

    def _hear(self, fields: Any) -> News | None:
        """Hear one item. Returns the news that the job must get at once, or None if the item needs no answer."""
        try:
            item = Item(*fields[:3])
            kind, data = item.kind, item.data
            event = wire.unpack_event(data, item.flags) if kind in (wire.EVENT, wire.START, wire.READMIT) else None
        except Exception:  # the job's later items are still heard
            self.note_gap(1, "a worker sent an event that is malformed")
            return {}
        if event is not None and self.invitation.masking is not bus.UNMASKED:
            event.__dict__[MAY_BE_MASKED] = True
        if event is not None and kind != wire.READMIT:
            self._job.has_flushed, self._job.span = False, self._job.span or event.span
            stop = self._deliver(event) if self._track(event) else None
            if kind == wire.START:
                return self._verdict(stop)
            if stop is None or self._has_stopped or getattr(stop, "temporary", False):
                return None
            # A limit that refuses a start lets the streams in flight finish. Any other refusal stops them.
            stops_chunks = not hasattr(stop, "limit") or not isinstance(event, StartSpanEvent)
            self._has_stopped = stops_chunks
            return News(stop=Stop(wire.pack_refusal(stop, self.invitation.masking), stops_chunks))
        if kind in (wire.READMIT, wire.CHECK):
            try:
                ask_guards("_readmit", event) if event else ask_guards("raise_if_stopped")
            except RunStopped as refusal:
                return self._verdict(refusal)
        elif kind == wire.HELLO:
            return self.invitation.welcome()
        elif kind == wire.SYNC:
            self._job.has_flushed = self._job.has_flushed or not data
        elif kind == wire.EXPECT:
            roster.expect(str(data)[:256], longest_lived(self.invitation.blocks), self._job.span)
        elif kind == wire.FORGET:
            roster.forget(str(data)[:256])
        elif kind == wire.RAISED:
            note_reported(str(data)[:256])
        elif kind == wire.BYE:
            self.end_open_spans(is_lost=False)
            self.is_over = True
            return {} if data else None
        return {}

    def _verdict(self, stop: RunStopped | None) -> News:
        return News(refused=Refused(self._heard, wire.pack_refusal(stop, self.invitation.masking))) if stop else {}

    def _track(self, event: Any) -> bool:
        """Note which spans are open. Returns False for a second end: home ended the span when the job seemed dead."""
        if not (isinstance(event, StartSpanEvent | EndSpanEvent) and event.owns_span and event.span):
            return True
        span_id = event.span.span_id
        self._seat_keeper.note(event)
        if isinstance(event, StartSpanEvent):
            self._open.add(span_id, (event, time.monotonic_ns()))
        elif self._open.pop(span_id, None) is None and span_id in self._ended_for_it:
            if (call := bus.paid_call(event)) and call.token_usage:
                late = bus.model_span(
                    call.operation, call.model, already_spent=True, replaces=span_id, parent=event.span
                )
                late.set_result(**{name: getattr(call, name) for name in call._fields[2:]})
                late.start().end()
            return False
        return True

    def _is_later_chunk(self, event: Event) -> bool:
        if type(event) is not bus.ConversationMessageStreamChunkEvent or event.span is None:
            return False
        span_id = event.span.span_id
        if span_id in self._streaming:
            return True
        if (opened := self._open.get(span_id)) and isinstance(opened[0], bus.LlmGenerationRequestEvent):
            self._streaming.add(span_id, None)
        return False

    def _deliver(self, event: Event) -> RunStopped | None:
        try:
            deliver_to_blocks(event, is_later_chunk=self._is_later_chunk(event))
        except RunStopped as stop:
            return stop
        except BaseException as error:  # a listener's error cannot be raised in the worker
            report_failure(WORKER, event, error)
        return None
