"""Home's side of a job: the invitation that its ticket names, and the session in which it is heard."""

import functools
import secrets
import time
import weakref
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any

import eventbus as bus
from eventbus import EndSpanEvent, Event, MaskingPolicy, RunStopped, Span, StartSpanEvent, paid_call, report_dropped
from eventbus._core.binding import Lease, longest_lived
from eventbus._core.delivery import deliver_to_blocks
from eventbus._core.errors import Waits, await_all, collecting, note_reported
from eventbus._core.flat import catalogued_base
from eventbus._core.listener import Subscription, any_declares, wanting_later_chunks
from eventbus._core.registration import ask_guards
from eventbus._core.scope import Block, Scope, scope_var
from eventbus._core.signals import report_failure
from eventbus._records.masking.policy import MAY_BE_MASKED
from eventbus._records.record import fields_of
from eventbus._spans.paid import Seat, seat_here
from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, lazy_import, new_lock, start_thread
from eventbus.workers import _messages as messages
from eventbus.workers import _roster as roster
from eventbus.workers._messages import Batch, Item, News
from eventbus.workers._roster import WORKER

# "in_progress" lets the usage follow, should the worker turn out to be alive.
_UNFINISHED = {"message": "", "finish_reason": "in_progress"}
# By a start's class, subclasses before their bases: the class of its end, and the fields that stand for no result.
_ENDS: dict[type[bus.Event], tuple[type[bus.EndSpanEvent], dict[str, Any]]] = {
    bus.LlmGenerationRequestEvent: (bus.LlmGenerationResponseEvent, {"completion": _UNFINISHED}),
    bus.ModelCallStartEvent: (bus.ModelCallEndEvent, {}),
    bus.ToolExecutionStartEvent: (bus.ToolExecutionResultEvent, {}),
    bus.ToolConfirmationRequestStartEvent: (bus.ToolConfirmationRequestEndEvent, {}),
    bus.StepInvocationStartEvent: (bus.StepInvocationResultEvent, {"step_result": {}}),
    bus.RetrievalStartEvent: (bus.RetrievalResultEvent, {"documents": []}),
    bus.ContextProviderExecutionRequestEvent: (bus.ContextProviderExecutionResultEvent, {"output": ""}),
    bus.AgentExecutionStartedEvent: (bus.AgentExecutionFinishedEvent, {}),
    bus.FlowExecutionStartedEvent: (bus.FlowExecutionFinishedEvent, {}),
    bus.ConversationExecutionStartedEvent: (bus.ConversationExecutionFinishedEvent, {}),
    bus.StartSpanEvent: (bus.EndSpanEvent, {}),
}


class WorkerLostError(ConnectionError):
    """The worker died, or can no longer be reached."""


def end_of(start: Any, outcome: str, error: BaseException | None, duration_ns: int) -> bus.EndSpanEvent:
    end_class, result = next(ending for cls, ending in _ENDS.items() if isinstance(start, cls))
    own = {"outcome": outcome, "exception": error, "duration_ns": duration_ns, "execution_status": outcome, **result}
    if isinstance(start, bus.ToolExecutionStartEvent):
        own["tool_result"] = bus.ToolResult(None, start.tool_request.tool_request_id)
    shared = {field.name: getattr(start, field.name) for field in fields_of(type(start))}
    del shared["event_id"], shared["timestamp"]
    given = shared | own
    return end_class(**{field.name: given[field.name] for field in fields_of(end_class) if field.name in given})


#: Home needs these starts to tell which request a seat is for, whether or not a listener wants them.
PAID_STARTS = {name: name for name in ("LlmGenerationRequestEvent", "ModelCallStartEvent")}
# The seats that tickets have offered to jobs, by span id. Each is dropped with its span.
_offered: "weakref.WeakValueDictionary[str, Seat]" = weakref.WeakValueDictionary()


def offer_seat() -> tuple[str, str] | None:
    """The operation and the id of the model span that a request made here would join."""
    if (seat := seat_here()) is None or seat.batch:
        return None
    _offered[seat.span.span_id] = seat
    return seat.operation, seat.span.span_id


def stand_in(current: Span, operation: str, span_id: str) -> Seat:
    """The job's copy of home's seat. It has no blocks, so the request that takes it names the span in `replaces`."""
    seat = Seat(operation, current._with(span_id=span_id), Scope(()), None, None)
    seat.expect(None)
    return seat


class Invitation(Scope):
    """An invitation lapses once all its blocks have ended. It is a scope because a closing block tells its scopes."""

    def __init__(
        self, blocks: tuple[Block, ...], masking: MaskingPolicy, on_end: Callable[[Any], None], outer_path: str = ""
    ) -> None:
        """`on_end` is called at the lapse. With an `outer_path`, it is also called when the innermost block ends."""
        self.secret = secrets.token_hex(16)
        #: What a ticket holds: this secret, then those of the outer blocks, which may last much longer.
        self.path = f"{self.secret}.{outer_path}" if outer_path else self.secret
        self._is_awaiting_end = bool(outer_path)
        self.masking = masking
        self.has_lapsed = self.is_announced = False
        #: For a pool's jobs: what keeps the blocks alive. A job holds it until home has heard that job out.
        self.held_by: Lease | None = None
        self._on_end = on_end
        super().__init__(blocks)
        self.forget_routes()  # a block may have closed before it knew of this scope

    def forget_routes(self) -> None:
        super().forget_routes()
        #: What a pool's last job was told, and under which span and options. The next one mostly gets the same.
        self.last_orders: tuple[object, str] = None, ""
        if not self.has_lapsed and not any(block.is_open for block in self.live_blocks()):
            self.has_lapsed, self._is_awaiting_end = True, False
            self._on_end(self)
        elif self._is_awaiting_end and not ((innermost := self.blocks[-1].current()) and innermost.is_open):
            self._is_awaiting_end = False
            self._on_end(self)

    def welcome(self) -> News:
        """What the listeners want of a job."""
        wanted = tuple(cls for each in self.subscribers() for cls in each.classes)
        # Home needs a span's start in order to make its end, should the worker die.
        starts = {cls for cls, (end, _) in _ENDS.items() if issubclass(end, wanted) and not issubclass(cls, wanted)}
        asked = {cls for each in self.subscribers() if _refuses_starts(each) for cls in each.classes}
        first_only = not wanting_later_chunks(self.subscribers(bus.ConversationMessageStreamChunkEvent))
        welcome = News(wants=_class_names({*wanted, *starts}), asks=_class_names(asked), first_chunk_only=first_only)
        return welcome | News(judges_tools=bool(self.defining("_judge_tool_call")))

    @property
    def has_guards_to_ask(self) -> bool:
        return any(map(_refuses_starts, self.subscribers()))

    def stop(self) -> News:
        """The refusal of a guard that has tripped, unless jobs learn of it by asking."""
        # A budget lets the calls in flight finish, so its refusal stops no chunk and comes last.
        for each in sorted(self.subscribers(), key=_refuses_starts):
            is_asked = _refuses_starts(each)
            if getattr(each.listener, "tripped", False) is True and (self.has_lapsed or not is_asked):
                refusal = _refusal_of(each.listener)
                return News(stop=messages.pack_refusal(refusal, self.masking, stops_chunks=not is_asked))
        return {}


def _refuses_starts(subscription: Subscription) -> bool:
    return any_declares("refuses_starts", subscription.listener)


def _class_names(classes: Iterable[type[Event]]) -> dict[str, str]:
    """Map each wanted class's name to that of its nearest bundled base, since a job may lack a user's own class."""
    return {cls.__name__: catalogued_base(cls).__name__ for cls in classes}


def _refusal_of(guard: Any) -> RunStopped:
    try:
        getattr(guard, "raise_if_stopped", tuple)()
        guard(StartSpanEvent(name="a worker's job", span=None))  # a tripped guard refuses every start
    except RunStopped as stop:
        return stop
    except Exception:  # a tripped guard that fails still stops the run
        pass
    return RunStopped("a guard has stopped the run")


_KINDS_WITH_AN_EVENT = (messages.EVENT, messages.START, messages.READMIT, messages.JUDGE)
_PROGRESS_SECONDS = 0.5
_ITEMS_BETWEEN_ANSWERS = 1000
_BYTES_BETWEEN_ANSWERS = 1 << 20


class Session:
    def __init__(self, invitation: Invitation, send: Callable[[News], None], job_name: str | None) -> None:
        self.invitation = invitation
        self.lease: Lease | None = None
        self.is_over = False
        #: Whether a batch is being delivered, which may take as long as the slowest listener does.
        self.is_hearing = False
        self.send = send
        self._job = roster.begin(job_name, invitation.live_blocks())
        self._has_gaps = False
        self._heard = self._answered = self._unanswered_bytes = 0
        self._answered_at = time.monotonic()
        self._has_stopped = False
        # The job's open spans by id, oldest first: each one's start, and when that was heard.
        self._open: Bounded[tuple[Event, int]] = Bounded()
        #: The model spans that have had their first chunk.
        self._streaming: Bounded[None] = Bounded(limit=1000)
        # By span id: who has made each open paid call, and the waits of those that a limit has yet to let through.
        self._callers: Bounded[object] = Bounded()
        self.undecided: dict[object, Future[None]] = {}
        self._ended_for_it: set[str] = set()
        self._seat: Seat | None = None

    def come_back(self) -> None:
        """The job had fallen silent, and speaks again."""
        if not self._has_gaps:
            self._job.withdraw_loss()

    def note_gap(self, count: int, reason: str) -> None:
        """Some of the job's events will never be heard, whatever it does from now on."""
        self._has_gaps = True
        self._job.lose(reason)
        report_dropped(WORKER, count, reason)

    def hear(self, batch: Batch) -> None:
        first, self.is_hearing = batch.first, True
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
        if self.is_over:  # before the answer, after which the job's caller may close the blocks and count on their end
            self.release_blocks()
        is_far = self._heard - self._answered >= _ITEMS_BETWEEN_ANSWERS
        if news is not None or is_far or self._unanswered_bytes >= _BYTES_BETWEEN_ANSWERS:
            self._answer(news or {})
        self.is_hearing = False

    def release_blocks(self) -> None:
        lease, self.lease = self.lease, None
        if lease:
            lease.release()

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
            self._forget_call(span_id)
            self._ended_for_it.add(str(span_id))
            self._deliver(end_of(start, "error" if is_lost else "cancelled", error, time.monotonic_ns() - heard_at))

    def _answer(self, news: News) -> None:
        self._answered, self._unanswered_bytes, self._answered_at = self._heard, 0, time.monotonic()
        self.send(news | News(heard=self._heard))

    def _hear(self, fields: Any) -> News | None:
        """Hear one item. Returns the news that the job must get at once, or None if the item needs no answer."""
        try:
            kind, data, flags, detail = Item(*fields)
            event = messages.unpack_event(data, flags) if kind in _KINDS_WITH_AN_EVENT else None
        except Exception:  # the job's later items are still heard
            self.note_gap(1, "a worker sent an event that is malformed")
            return {}
        if event is not None:
            return self._hear_event(kind, event, detail)
        if kind == messages.CHECK:
            return self._verdict(_refusal_by("raise_if_stopped"))
        if kind == messages.HELLO:
            return self.invitation.welcome() | self.invitation.stop()
        if kind == messages.SYNC:
            self._job.has_flushed = self._job.has_flushed or not data
        elif kind == messages.EXPECT:
            roster.expect(str(data)[:256], longest_lived(self.invitation.blocks), self._job.span)
        elif kind == messages.FORGET:
            roster.forget(str(data)[:256])
        elif kind == messages.RAISED:
            note_reported(str(data)[:256])
        elif kind == messages.BYE:
            self.end_open_spans(is_lost=False)
            self.is_over = True
            return {} if data else None
        return {}

    def _hear_event(self, kind: str, event: Event, detail: object) -> News | None:
        if self.invitation.masking is not bus.UNMASKED:
            event.__dict__[MAY_BE_MASKED] = True
        if kind == messages.READMIT:
            return self._ask(functools.partial(_refusal_by, "_readmit"), event, detail)
        if kind == messages.JUDGE:
            event.__dict__["_confirming"] = set()  # the mark of a tool call that is judged in a reply
            return self._verdict(_refusal_by("_judge_tool_call", event, detail is True))
        self._job.has_flushed, self._job.span = False, self._job.span or event.span
        is_new = self._track(event)
        if kind == messages.START:
            return self._ask(self._deliver, event, detail)
        stop = self._deliver(event) if is_new else None
        if stop is None or self._has_stopped or getattr(stop, "temporary", False):
            return None
        # A limit that refuses a start lets the streams in flight finish. Any other refusal stops them.
        self._has_stopped = stops_chunks = not hasattr(stop, "limit") or not isinstance(event, StartSpanEvent)
        return News(stop=messages.pack_refusal(stop, self.invitation.masking, stops_chunks=stops_chunks))

    def _verdict(self, stop: RunStopped | None) -> News:
        return News(refused=messages.pack_refusal(stop, self.invitation.masking)) if stop else {}

    def _ask(self, ask: Callable[[Any], Any], start: Any, caller: object) -> News:
        """A limit may make a paid call wait for the job's other calls, whose ends this thread must go on hearing."""
        if not (paid_call(start) and start.owns_span and start.span):
            return self._verdict(ask(start))
        span_id, number = start.span.span_id, self._heard
        others = [each for key, each in self._callers.items() if key != span_id]
        self._callers.add(span_id, own := (id(self), str(caller)))
        # A caller that cannot wait holds up all of the job's calls, as if they were its own.
        start.__dict__["_callers"] = (own,) if caller else (*others, own)
        waits: Waits = []
        stop = (collecting(waits, ask) if others and caller else ask)(start)
        if stop or not waits:
            return self._verdict(stop)

        def answer(waited: Future[None]) -> None:
            self.undecided.pop(span_id, None)
            error = None if waited.cancelled() else waited.exception()
            refusal = messages.pack_refusal(error, self.invitation.masking) if isinstance(error, RunStopped) else None
            self.send(News(decided=(number, refusal)))

        self.send(News(heard=number + 1, is_undecided=True, keep_waiting=True))
        self.undecided[span_id] = waiting = _run_on_our_loop(await_all(waits))
        waiting.add_done_callback(answer)
        return {}

    def _track(self, event: Any) -> bool:
        """Note which spans are open. Returns False for a second end: home ended the span when the job seemed dead."""
        if not (isinstance(event, StartSpanEvent | EndSpanEvent) and event.owns_span and event.span):
            return True
        span_id = event.span.span_id
        self._tell_seat(event)
        if isinstance(event, StartSpanEvent):
            self._open.add(span_id, (event, time.monotonic_ns()))
            return True
        self._forget_call(span_id)
        if self._open.pop(span_id, None) is None and span_id in self._ended_for_it:
            if (call := bus.paid_call(event)) and call.token_usage:
                late = bus.model_span(
                    call.operation, call.model, already_spent=True, replaces=span_id, parent=event.span
                )
                late.set_result(**{name: getattr(call, name) for name in call._fields[2:]})
                late.start().end()
            return False
        return True

    def _tell_seat(self, event: Any) -> None:
        """Tell the seat that this job was offered when each of its requests begins and ends."""
        if not (self._seat or _offered) or not (call := paid_call(event)):
            return
        key, is_end = hash(event.span.span_id), isinstance(event, EndSpanEvent)
        if event._refusable and (seat := _offered.get(event.replaces)):
            self._seat = seat
            if not seat.take(None):  # a request at home, or another job's, has taken the seat
                object.__setattr__(event, "replaces", None)
        if (seat := self._seat) and seat.operation == call.operation:
            if is_end:
                seat.request_ended(key, has_usage=call.token_usage is not None)
            else:
                seat.open_requests.add(key)

    def _forget_call(self, span_id: object) -> None:
        self._callers.pop(span_id, None)
        if waiting := self.undecided.pop(span_id, None):
            waiting.cancel()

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


def _run_on_our_loop(waits: Coroutine[Any, Any, None]) -> Future[None]:
    with lazy_import():
        import asyncio

    with _lock:
        if not _loops:
            start_thread((loop := asyncio.new_event_loop()).run_forever)
            _loops.append(loop)
    return asyncio.run_coroutine_threadsafe(waits, _loops[0])


_loops: list[Any] = []
_lock = new_lock()
after_fork(_loops.clear)


def _refusal_by(method: str, *args: object) -> RunStopped | None:
    try:
        ask_guards(method, *args)
    except RunStopped as refusal:
        return refusal
    return None
