"""One paid request counts once, however many layers see it.

Each model span keeps a seat. The first request made inside the span takes that seat, and then reports through it
rather than as a span of its own. The layer that opened the span is the seat's owner.
"""

import enum
from typing import NamedTuple

from eventbus._core.errors import RunStopped
from eventbus._core.scope import Scope
from eventbus._core.span import Span, seat_var
from eventbus._support.fork import new_lock
from eventbus.events import LlmCompletion, TokenUsage

_BILL = ("token_usage", "model_id", "service_tier", "reported_cost")
_OFTEN_LEFT_OUT = ("finish_reason", "response_id", "reasoning", "hosted_tool_calls", "alternative_finish_reasons")
_lock = new_lock()


class State(enum.Enum):
    #: No request has the seat.
    VACANT = enum.auto()
    #: No request has the seat, and the last one failed in a way that the provider may have billed.
    ABANDONED = enum.auto()
    #: A request has the seat, and has a span of its own, which replaces the owner's.
    REPLACED = enum.auto()
    #: A request reports through the seat, and has yet to end.
    JOINED = enum.auto()
    #: That request has ended, and its report waits for the owner's end.
    ANSWERED = enum.auto()
    #: The owner's span ended before the request did, so the request reports its usage as late spend.
    OWED = enum.auto()
    ENDED = enum.auto()


class Move(enum.Enum):
    JOIN = enum.auto()
    REPLACE = enum.auto()
    #: The three ways in which a joined request ends.
    ANSWER = enum.auto()
    REJECT = enum.auto()
    ABANDON = enum.auto()
    #: The owner's span ends without the usage of a request that is still open.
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


class Report(NamedTuple):
    """How a call went, as one layer saw it."""

    reply: LlmCompletion
    provider: str | None = None
    #: The result of a call that generates no text.
    output: object = None
    error: BaseException | None = None
    was_refused: bool = False


class Batch:
    """The seats of spans that one call started together, before it sent any of their requests."""

    def __init__(self) -> None:
        #: The last message of each seat's prompt, by which a request finds its own seat.
        self.hints: dict[Seat, str | None] = {}
        #: A guard refused one of the spans, so none of the requests will be sent.
        self.was_refused = False

    def seats_for(self, hint: str | None) -> "list[Seat]":
        return sorted(hints := self.hints.copy(), key=lambda seat: hints[seat] != hint)


class Seat:
    """A request's place in a model span. Contexts keep it after the span ends, so by then it holds no content."""

    state = State.VACANT
    #: Whether a request that is made in the span's context is the span's. A stream's consumer may make others.
    is_expecting = False
    #: Whether the owner records the chunks, so that a request which joins must not.
    owner_records_chunks = False
    #: Whether the owner is an adapter, whose counts are only its library's reading of the wire.
    is_adapters = False
    #: Whether a request with a span of its own has reported usage inside this span.
    has_inner_usage = False
    batch: Batch | None = None
    #: The span that was current outside the owner's.
    outside: Span | None = None
    #: How much text has been recorded as chunks, by whichever layer had it first.
    streamed = 0
    #: The chunks of the layer that had the first one.
    chunks: list[str] | None = None
    _report: Report | None = None

    def __init__(self, operation: str, span: Span, scope: Scope, around: "Seat | None", host: "Seat | None") -> None:
        """`around` is the seat of the enclosing model span, and `host` the one that this seat's owner has joined."""
        self.operation = operation
        self.span = span
        self.scope = scope
        self.around = around
        #: The seat of the outermost layer, which alone records the span's start and end.
        self.root: Seat | None = host and (host.root or host)
        self.owner_records_chunks = bool(host and host.owner_records_chunks)
        self._open_requests: set[int] = set()

    def move(self, move: Move) -> State | None:
        """Make a move if the table allows it, and return the state that it left."""
        with _lock:
            if (before := self.state, move) not in _MOVES:
                return None
            self.state = _MOVES[before, move]
            return before

    @property
    def together(self) -> "list[Seat]":
        return list(self.batch.hints) if self.batch else [self]

    def expect(self, outside: Span | None, *, own_chunks: bool = False) -> None:
        """Make this the seat that requests in this context take."""
        if self.state not in (State.OWED, State.ENDED):
            self.owner_records_chunks = self.owner_records_chunks or own_chunks
            if not self.is_expecting:
                self.is_expecting, self.outside = True, outside
            seat_var.set(self)

    def stop_expecting(self) -> None:
        self.is_expecting = False

    def add_to_batch_of(self, first: "Seat", first_hint: str | None, hint: str | None) -> None:
        self.batch = first.batch = first.batch or Batch()
        self.batch.hints.update({first: first_hint, self: hint})

    def refuse_batch(self) -> None:
        self.batch = self.batch or Batch()
        self.batch.hints.setdefault(self, None)
        self.batch.was_refused = True

    def take(self, hint: str | None = None, joining_from: Scope | None = None) -> "tuple[Seat, Move, State] | None":
        """Give a request this seat or one of its batch, and return it with the move and the state before.

        The request joins if it comes from a scope with no further blocks, which must hear and guard it themselves.
        """
        for seat in self.batch.seats_for(hint) if self.batch else [self]:
            may_join = joining_from is not None and seat._has_blocks_of(joining_from)
            move = Move.JOIN if may_join else Move.REPLACE
            if seat.is_expecting and (before := seat.move(move)):
                return seat, move, before
        return None

    def _has_blocks_of(self, scope: Scope) -> bool:
        if scope is self.scope:
            return True
        ours = {block.origin for block in self.scope.blocks}
        return all(block.origin in ours for block in scope.live_blocks())

    @property
    def saw_request(self) -> bool:
        return self.state is not State.VACANT or self.has_inner_usage or self._report is not None

    def chunk_count(self, own: list[str]) -> int | None:
        """Call this as the span ends. A stream that outlives the span goes on with later chunks."""
        first, self.chunks = self.chunks, None if self.chunks is None else []
        return max(len(first), len(own)) if first else None

    def request_began(self, key: int) -> None:
        self._open_requests.add(key)

    def request_ended(self, key: int, *, has_usage: bool) -> None:
        self._open_requests.discard(key)
        seat: Seat | None = self
        while seat and has_usage:
            for member in seat.together:
                member.has_inner_usage = member.has_inner_usage or member.operation == self.operation
            seat = seat.around

    def hear(self, report: Report, move: Move) -> bool:
        """Take the report of the request that joined. Returns whether its usage is owed as late spend."""
        with _lock:
            if (before := self.move(move)) is State.JOINED:
                self._report = report
            return before is State.OWED

    def close(self, own: Report, *, has_outcome: bool) -> Report:
        """Return what the span reports: its owner's reply, with the bill of the layer nearest the wire."""
        is_cut_short = own.error is not None
        with _lock:
            was = (not (is_cut_short and own.reply.token_usage) and self.move(Move.OWE)) or self.move(Move.END)
            inner, self._report, self.is_expecting = self._report, None, False
        if self.batch:
            self.batch.hints[self] = None
        if was is State.JOINED:
            inner = None  # the report is an earlier attempt's, and the last attempt is still open
        if self.state is State.OWED:
            reply = self._without_usage(own.reply, own.reply.finish_reason if is_cut_short else "in_progress")
        elif inner and was is not State.VACANT:
            reply = self._billed(own.reply, inner.reply)
        elif self.has_inner_usage or (self._open_requests and was is not State.JOINED):
            reply = own.reply._with(token_usage=TokenUsage(0, 0), reported_cost=None)
        else:
            reply = own.reply
        error = own.error
        # The inner layer knows best how the call went, though the owner's library may have hidden a failure.
        if inner and not (error or has_outcome or self.batch or (self.has_inner_usage and was is State.VACANT)):
            error = inner.error
        was_refused = bool((inner and inner.was_refused) or (self.batch and self.batch.was_refused))
        was_refused = was_refused and isinstance(error, RunStopped | GeneratorExit) and not self.has_inner_usage
        output = inner.output if inner and own.output is None else own.output
        return Report(reply, (inner and inner.provider) or own.provider, output, error, own.was_refused or was_refused)

    def _without_usage(self, own: LlmCompletion, finish_reason: str | None) -> LlmCompletion:
        if self.around:
            self.around.request_ended(0, has_usage=True)
        return own._with(token_usage=None, reported_cost=None, finish_reason=finish_reason)

    def _billed(self, own: LlmCompletion, wire: LlmCompletion) -> LlmCompletion:
        said = own if own.message.content or own.message.tool_requests else wire
        changes = {name: getattr(own, name) or getattr(wire, name) for name in _OFTEN_LEFT_OUT}
        changes |= {name: getattr(own if getattr(wire, name) is None else wire, name) for name in _BILL}
        if not _is_whole(wire.token_usage):
            # A library fills in or guesses what the provider left out. Only the application's own count may stand.
            if self.has_inner_usage or self.is_adapters:
                changes.update(token_usage=wire.token_usage, reported_cost=wire.reported_cost)
            elif _is_whole(own.token_usage):
                changes.update(token_usage=own.token_usage)
        return said._with(**changes)


def _is_whole(usage: TokenUsage | None) -> bool:
    return usage is not None and usage.total_tokens is not None


def seat_here(operation: str | None = None) -> Seat | None:
    """The seat of the innermost model span, of this operation, which is still expecting requests."""
    seat: Seat | None = seat_var.get()
    while seat:
        if operation in (None, seat.operation) and any(each.is_expecting for each in seat.together):
            break
        seat = seat.around
    return seat
