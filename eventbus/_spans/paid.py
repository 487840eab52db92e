"""One paid request counts once, however many layers see it: the application, a framework, and the wire.

The outermost model span stands for the call, and has a *seat* for one request. The first request made inside the span
takes that seat: it records no start or end, and gives the span its bill. Later requests are child calls.
"""

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from eventbus._core import signals, sources
from eventbus._core.by_hand import HandRecorded, LoneRequest, bill_if_repeated, recorded_by_hand, set_bill
from eventbus._core.delivery import run_in
from eventbus._core.errors import RunStopped, collecting
from eventbus._core.event import Event
from eventbus._core.registration import ask_guards
from eventbus._core.scope import Block, Scope, scope_var
from eventbus._core.span import Frame, Span, frame_var, live_frame, seat_var
from eventbus._records.masking.exceptions import was_abandoned
from eventbus._spans.block import SpanBlock, SpanOptions, lasting_stop, make_span, outcome_of
from eventbus._support.fork import new_lock
from eventbus.events import LlmCompletion, LlmModel, TokenUsage

BILL = ("token_usage", "model_id", "service_tier", "reported_cost")
# Frameworks often drop these, so the wire's reading fills them in.
_DETAILS = "finish_reason response_id reasoning hosted_tool_calls alternative_finish_reasons cache_miss_reason".split()
_lock = new_lock()


class State(enum.StrEnum):
    #: No request has the seat.
    VACANT = enum.auto()
    #: The same, after a request that failed in a way that the provider may have billed.
    ABANDONED = enum.auto()
    #: A request has the seat, but has a span of its own, since further blocks must hear and guard it.
    REPLACED = enum.auto()
    #: A request has the seat, and has yet to end.
    JOINED = enum.auto()
    #: That request has ended, and its report waits for the span's end.
    ANSWERED = enum.auto()
    #: The span ended before the request did, so the request reports its usage as late spend.
    OWED = enum.auto()
    ENDED = enum.auto()


class Move(enum.StrEnum):
    JOIN = enum.auto()
    REPLACE = enum.auto()
    #: The three ways in which a request that has joined can end.
    ANSWER = enum.auto()
    REJECT = enum.auto()
    ABANDON = enum.auto()
    #: The span ends without the usage of a request that is still open.
    OWE = enum.auto()
    END = enum.auto()


_MOVES: dict[tuple[State, Move], State] = {
    (State.VACANT, Move.JOIN): State.JOINED,
    (State.VACANT, Move.REPLACE): State.REPLACED,
    (State.ABANDONED, Move.JOIN): State.JOINED,
    (State.JOINED, Move.ANSWER): State.ANSWERED,
    (State.JOINED, Move.REJECT): State.VACANT,
    (State.JOINED, Move.ABANDON): State.ABANDONED,
    (State.JOINED, Move.OWE): State.OWED,
    (State.OWED, Move.ANSWER): State.ENDED,
    **{(state, Move.END): State.ENDED for state in State if state is not State.OWED},
}


class CallReport(NamedTuple):
    """How a call went, as one layer saw it."""

    reply: LlmCompletion
    provider: str | None = None
    #: The result of a call that generates no text.
    output: object = None
    error: BaseException | None = None
    was_refused: bool = False
    was_replayed: bool = False


class SeatBatch:
    """The seats of spans that one call started together, before it sent any of their requests."""

    def __init__(self) -> None:
        #: The last message of each span's prompt, by which a request finds its own seat.
        self.last_messages: dict[Seat, str | None] = {}
        #: A guard refused one of the spans, so none of the requests will be sent.
        self.was_refused = False


class Seat:
    """A model span's place for its request. Contexts keep it after the span ends, so by then it holds no content."""

    state = State.VACANT
    #: Whether a request that is made in the span's context belongs to it. One that a stream's reader makes does not.
    is_expecting = False
    #: Whether the span records the chunks itself, so that the request must not.
    owner_records_chunks = False
    #: Whether an adapter opened the span. Its counts are then only a framework's reading of the wire.
    is_adapters = False
    #: Whether a child call has reported usage inside this span.
    has_inner_usage = False
    batch: SeatBatch | None = None
    #: The span that was current outside this seat's.
    outside: Span | None = None
    #: How much text has been recorded as chunks, by whichever layer had it first.
    streamed = 0
    #: The chunks of the layer that had the first one.
    chunks: list[str] | None = None
    #: The call's place in its conversation, while the span is open.
    turn: Any = None
    #: Set if the start was recorded by hand. No event then tells of this seat's span.
    by_hand: HandRecorded | None = None
    report: CallReport | None = None

    def __init__(
        self, operation: str, span: Span, scope: Scope, enclosing: "Seat | None", taken: "Seat | None"
    ) -> None:
        """`enclosing` is the seat of the next model span out. `taken` is set if this span is a request with a seat."""
        self.operation, self.span, self.scope, self.enclosing = operation, span, scope, enclosing
        #: The seat of the layer that records the start and the end, if that is another.
        self.outermost: Seat | None = taken and (taken.outermost or taken)
        self.owner_records_chunks = bool(taken and taken.owner_records_chunks)
        self.open_requests: set[int] = set()

    def move(self, move: Move) -> State | None:
        """Make a move if the table allows it, and return the state that it left."""
        with _lock:
            if (before := self.state, move) not in _MOVES:
                return None
            self.state = _MOVES[before, move]
            return before

    @property
    def together(self) -> "list[Seat]":
        return list(self.batch.last_messages) if self.batch else [self]

    def expect(self, outside: Span | None, *, own_chunks: bool = False) -> None:
        """Make this the seat that requests in this context take."""
        if self.state not in (State.OWED, State.ENDED):
            self.owner_records_chunks = self.owner_records_chunks or own_chunks
            if not self.is_expecting:
                self.is_expecting, self.outside = True, outside
            seat_var.set(self)

    def as_batch(self) -> SeatBatch:
        self.batch = self.batch or SeatBatch()
        self.batch.last_messages.setdefault(self, None)
        return self.batch

    def take(self, last_message: str | None, joining_from: Scope | None = None) -> "tuple[Seat, Move, State] | None":
        """Give a request this seat or one of its batch, and return that with the move and the state before."""
        known = self.batch.last_messages.copy() if self.batch else {self: last_message}
        for seat in sorted(known, key=lambda seat: known[seat] != last_message):
            move = Move.JOIN if joining_from is not None and seat._has_blocks_of(joining_from) else Move.REPLACE
            if seat.is_expecting and (before := seat.move(move)):
                return seat, move, before
        return None

    def _has_blocks_of(self, scope: Scope) -> bool:
        if scope is self.scope:
            return True
        ours = {block.origin for block in self.scope.blocks}
        return all(block.origin in ours for block in scope.live_blocks())

    def chunk_count(self, own: list[str]) -> int | None:
        """Call this as the span ends. A stream that outlives the span goes on with later chunks."""
        first, self.chunks = self.chunks, None if self.chunks is None else []
        return max(len(first), len(own)) if first else None

    def request_ended(self, key: int, *, has_usage: bool) -> None:
        self.open_requests.discard(key)
        seat: Seat | None = self
        while seat and has_usage:
            for member in seat.together:
                member.has_inner_usage = member.has_inner_usage or member.operation == self.operation
            seat = seat.enclosing

    def hear(self, report: CallReport, move: Move) -> bool:
        """Take the report of the request that joined. Returns whether its usage is owed as late spend."""
        with _lock:
            if (before := self.move(move)) is State.JOINED:
                self.report = report
            return before is State.OWED

    def close(self, own: CallReport, *, has_outcome: bool) -> CallReport:
        """Return what the span reports: its own reply, with the bill of the layer nearest the wire."""
        is_cut_short = own.error is not None
        with _lock:
            was = (not (is_cut_short and own.reply.token_usage) and self.move(Move.OWE)) or self.move(Move.END)
            inner, self.report, self.turn, self.is_expecting = self.report, None, None, False
        if self.batch:
            self.batch.last_messages[self] = None
        if was is State.JOINED:
            inner = None  # the report is an earlier attempt's, and the last attempt is still open
        reply = own.reply
        if self.state is State.OWED:
            if self.enclosing:
                self.enclosing.request_ended(0, has_usage=True)
            finish_reason = reply.finish_reason if is_cut_short else "in_progress"
            reply = reply._with(token_usage=None, reported_cost=None, finish_reason=finish_reason)
        elif inner and was is not State.VACANT:
            reply = self.billed(reply, inner.reply)
        elif self.has_inner_usage or (self.open_requests and was is not State.JOINED):
            reply = reply._with(token_usage=TokenUsage(0, 0), reported_cost=None)
        error = own.error
        # The inner layer knows best how the call went, since a framework may hide a failure.
        if inner and not (error or has_outcome or self.batch or (self.has_inner_usage and was is State.VACANT)):
            error = inner.error
        was_refused = bool((inner and inner.was_refused) or (self.batch and self.batch.was_refused))
        was_refused = was_refused and isinstance(error, RunStopped | GeneratorExit) and not self.has_inner_usage
        inner = inner or own
        output = inner.output if own.output is None else own.output
        provider = inner.provider or own.provider
        return CallReport(reply, provider, output, error, own.was_refused or was_refused, inner.was_replayed)

    def billed(self, own: LlmCompletion, wire: LlmCompletion) -> LlmCompletion:
        said = own if own.message.content or own.message.tool_requests else wire
        changes = {name: getattr(own, name) or getattr(wire, name) for name in _DETAILS}
        if wire.provider_reply and (self.is_adapters or said is wire):  # it fits only the wire's own text
            said, changes["reasoning"] = wire, wire.reasoning
        changes |= {name: getattr(own if getattr(wire, name) is None else wire, name) for name in BILL}
        if not is_whole(wire.token_usage):
            # A framework guesses what the provider left out. Only the application's own count may stand.
            if self.has_inner_usage or self.is_adapters:
                changes.update(token_usage=wire.token_usage, reported_cost=wire.reported_cost)
            elif is_whole(own.token_usage):
                changes.update(token_usage=own.token_usage)
        return said._with(**changes)


def is_whole(usage: TokenUsage | None) -> bool:
    return usage is not None and usage.total_tokens is not None


def seat_here(operation: str | None = None) -> Seat | None:
    """The seat of the innermost model span, of this operation, which is still expecting requests."""
    seat: Seat | None = seat_var.get()
    while seat and not (operation in (None, seat.operation) and any(each.is_expecting for each in seat.together)):
        seat = seat.enclosing
    return seat


class PaidBlock(SpanBlock):
    """The block of a paid call. It may be a request that takes a seat, and it has a seat for a request inside it."""

    _is_request = _may_join = False
    #: Whether a recording answers the request, so that it is free.
    _is_replayed = False
    _first_of_batch: "PaidBlock | None" = None
    _seat: Seat | None = None
    #: For a request: the seat of the model span around it, and the seat that it has taken, if any.
    _enclosing: Seat | None = None
    _joined: Seat | None = None
    _replaces: str | None = None
    _lone: LoneRequest | None = None
    _turn: Any = None
    #: How much text this layer has had as chunks.
    _streamed = 0
    #: For the wire: sets the result from what has been read so far, and says whether that is all of the reply.
    _read_so_far: Callable[[], bool] | None = None
    _settled_by: tuple[Block, ...] = ()
    #: A closing block has ended the span without its usage, which the request may yet give.
    _owes_usage = False

    def __init__(self, operation: str, model: LlmModel, options: SpanOptions) -> None:
        super().__init__(model.model_id, options)
        self._operation = operation
        self._model = model

    def as_request(self, *, join: bool = True, batched_with: Self | None = None) -> Self:
        """For an adapter, before the start: this is an observed request, which a model span may already stand for.

        The first request inside a model span joins it: it records no start or end, and gives that span its usage.
        With `join=False` it has a span of its own, and still counts once. `batched_with` is the first of several
        requests that one call starts before it sends any.
        """
        self._is_request, self._may_join, self._first_of_batch = True, join, batched_with
        return self

    def expect_request(self, *, own_chunks: bool = False) -> None:
        """Let a request made in this context join this started span. `with` and `make_current` do this themselves.

        With `own_chunks`, only this block records chunks.
        """
        self.span  # noqa: B018  (raises if the span never started)
        if self._seat:
            self._seat.expect(live_frame().span, own_chunks=own_chunks)

    def expect_no_request(self) -> None:
        """Stop requests from joining this span, such as those that a stream's consumer makes."""
        if self._seat:
            self._seat.is_expecting = False

    @property
    def saw_request(self) -> bool:
        """Whether an observed request was made for this open span. Its layer then knows best how the call went."""
        seat = self._seat
        return seat is not None and (seat.state is not State.VACANT or seat.has_inner_usage or seat.report is not None)

    @property
    def _is_answered(self) -> bool:
        """Whether the span's one request has given its reply, so that an adapter need not read that again."""
        report = self._seat and not self._seat.has_inner_usage and self._seat.report
        return bool(report and report.error is None and is_whole(report.reply.token_usage))

    def make_current(self) -> None:
        """Make a started span the current one in this context, until it ends. `with` does this itself."""
        self.expect_request()
        super().make_current()

    def __enter__(self) -> Self:
        outer = live_frame()
        self._start(outer.span)
        if self._seat:
            self._seat.expect(outer.span)
        frame_var.set(Frame(self._span, self._lifetime, outer))
        return self

    def _start(self, parent: Span | None) -> None:
        first, self._first_of_batch = self._first_of_batch, None
        beside = first._seat if first else None
        enclosing = beside.enclosing if beside else seat_here()
        taken = None
        if self._is_request and self._span is None:
            self._enclosing = around = first._enclosing if first else seat_here(self._operation)
            if around:
                last_message = self._last_message() if around.batch else None
                taken = around.take(last_message, scope_var.get() if self._may_join else None)
                around.open_requests.add(id(self))
                if parent is around.outside:  # a model span is its request's parent even when it is not current
                    parent = around.span
            elif by_hand := recorded_by_hand(is_chat=self._operation == "chat"):
                taken = self._take_seat_of(by_hand)
            else:
                self._lone = LoneRequest()
        self._turn = taken and taken[0].turn
        try:
            if taken and taken[1] is Move.JOIN:
                self._join(taken[0], taken[2])
            else:
                self._replaces = taken[0].span.span_id if taken else self._replaces
                super()._start(parent)
            if stop := lasting_stop(self.span, self._scope):
                self._end(stop, refused=True)
                raise stop
        except RunStopped:
            if beside:
                beside.as_batch().was_refused = True
            raise
        self._seat = seat = Seat(self._operation, self.span, self._scope, enclosing, self._joined)
        seat.is_adapters, seat.turn = self._is_request, self._turn
        if first and beside:
            seat.batch = beside.as_batch()
            seat.batch.last_messages.update({beside: first._last_message(), seat: self._last_message()})
        self._settle_before(self._scope.live_blocks())

    def _take_seat_of(self, call: HandRecorded) -> tuple[Seat, Move, State] | None:
        with _lock:
            if call.seat is None:
                scope = scope_var.get()
                seat = Seat(self._operation, call.span or make_span(self._name, None, {}, scope), scope, None, None)
                seat.is_expecting = seat.owner_records_chunks = True
                seat.by_hand, call.seat, call.on_end = call, seat, functools.partial(self._bill_by_hand, seat)
                for block in scope.live_blocks()[-1:]:
                    block.before_close[seat] = lambda _: call.end()
        before = call.seat.move(Move.JOIN)
        return before and (call.seat, Move.JOIN, before)

    def _bill_by_hand(self, seat: Seat, end: Any) -> None:
        """Give the request's bill to the end that the program records. If it records none, the bill is late spend."""
        for block in seat.scope.blocks:
            block.before_close.pop(seat, None)
        own = getattr(end, "completion", end)
        with _lock:
            was = (not (own and is_whole(own.token_usage)) and seat.move(Move.OWE)) or seat.move(Move.END)
            report, seat.report = seat.report, None
        if was is not State.ANSWERED or not (report and is_whole(report.reply.token_usage)):
            return
        if end is None:
            return self._report_late(report.reply, seat)
        set_bill(end, {name: value for name in BILL if (value := getattr(report.reply, name)) is not None})

    def _join(self, seat: Seat, before: State) -> None:
        self._joined, self._span, self._scope = seat, seat.span, seat.scope
        self._started_at.append(sources.monotonic_ns())
        try:
            if before is State.ABANDONED:
                run_in(self._scope, self._report_abandoned, seat.by_hand.span if seat.by_hand else seat.span)
            if not self._is_replayed:
                self.check_guards()  # the span may have started long ago, as in a batch
            if self._scope.defining("_readmit") and not seat.by_hand:
                readmit = functools.partial(ask_guards, "_readmit")
                ask = readmit if self._waits is None else collecting(self._waits, readmit)
                run_in(self._scope, ask, self._start_event(self.span))
        except BaseException as error:
            self._end(error, refused=isinstance(error, RunStopped))
            raise

    def _settle_before(self, blocks: tuple[Block, ...]) -> None:
        self._settled_by += blocks
        for block in blocks:
            block.before_close[self] = self._settle

    def _settle(self, block: Block) -> None:
        """End the span while a closing block can still hear that. The request itself goes on."""
        if block.origin is not block and block.origin.is_open:  # bound work has returned a stream to its block
            return self._settle_before((block.origin,))
        is_finished = bool(self._read_so_far and self._read_so_far())
        reply = self._own_reply()
        try:
            started_at = self._started_at.pop()
        except IndexError:  # another thread has just ended it
            return None
        self._lifetime.is_open = False
        self._owes_usage = not (self.saw_request or is_whole(reply.token_usage))
        try:
            self._record_end(None if is_finished else GeneratorExit(), started_at, False, reply)
        except Exception as error:  # a listener's, which would keep the block from closing
            signals.report_failure(self, Event(name="the end of a block"), error)

    def _end(self, error: BaseException | None, refused: bool = False) -> None:
        owes_usage, self._owes_usage = self._owes_usage, False
        if owes_usage:  # outer blocks may still be open
            self._note_reply(reply := self._own_reply())
            if is_whole(reply.token_usage):
                self._report_late(reply, self._joined)
        super()._end(error, refused)

    def _record_end(
        self, error: BaseException | None, started_at: int, refused: bool, reply: LlmCompletion | None = None
    ) -> None:
        for block in self._settled_by:
            block.before_close.pop(self, None)
        self._read_so_far, reply = None, reply or self._own_reply()
        if not (self._is_request or self._replaces) and (bill := bill_if_repeated(self._name, reply)):
            reply = reply if self.saw_request else reply._with(**bill)
        report = CallReport(reply, self._model.provider, self._output(), error, refused, self._is_replayed)
        if self._seat:
            report = self._seat.close(report, has_outcome=self._outcome is not None)
        if self._lone:
            self._lone.note_reply(self._name, report.reply)
        if report.provider != self._model.provider:
            self._model = LlmModel(self._model.model_id, report.provider)
        self._report = report._replace(error=None)  # an error's traceback may lead back to this block
        if self._enclosing and not self._owes_usage:
            self._enclosing.request_ended(id(self), has_usage=report.reply.token_usage is not None)
        if not (self._owes_usage or report.was_refused):
            self._note_reply(report.reply)
        if self._joined:
            self._report_to(self._joined, report)
        else:
            super()._record_end(report.error, started_at, report.was_refused)

    def _report_to(self, seat: Seat, report: CallReport) -> None:
        reply, error = report.reply._with(model_id=report.reply.model_id or self._model.model_id), report.error
        has_failed = report.was_refused or (error is not None and not self._streamed and outcome_of(error) == "error")
        if reply.token_usage is not None or not has_failed:
            move = Move.ANSWER
        else:
            move = Move.ABANDON if was_abandoned(error) and not report.was_refused else Move.REJECT
        if seat.hear(report._replace(reply=reply), move) and reply.token_usage:
            self._report_late(reply, seat)

    def _last_message(self) -> str | None:
        return None

    def _output(self) -> Any:
        return None

    def _note_reply(self, reply: LlmCompletion) -> None:
        pass

    def _own_reply(self) -> LlmCompletion:
        raise NotImplementedError

    def _report_abandoned(self, parent: Span | None) -> None:
        """Record the gap that an earlier attempt of this request has left."""

    def _report_late(self, reply: LlmCompletion, seat: Seat | None) -> None:
        """Record the usage of a request that has outlived its own span, or the one whose seat it took."""
