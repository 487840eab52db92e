"""One paid request counts once, however many layers see it.

Each model span keeps a seat. The first request made inside it takes the seat, and then reports through it
rather than as a span of its own.
"""

from eventbus._core.scope import Scope
from eventbus._core.span import Span, seat_var
from eventbus.events import LlmCompletion, TokenUsage

_BILL = ("token_usage", "model_id", "service_tier", "reported_cost")
_OFTEN_LEFT_OUT = ("finish_reason", "response_id", "reasoning", "hosted_tool_calls", "alternative_finish_reasons")


class Seat:
    """Contexts keep this after its span has ended, so by then it holds no content."""

    #: False once a request made here can no longer be this span's.
    is_expecting = False
    has_ended = False
    #: The span's owner records the chunks, so a request that joins does not.
    is_muted = False
    #: How much text has been recorded as chunks, by whichever layer had it first.
    streamed = 0

    #: What the request that joined said: its reply, its provider and its output, and why it failed.
    reply: LlmCompletion | None = None
    provider: str | None = None
    output: object = None
    failure: BaseException | None = None
    was_refused = False
    #: Whether that request has yet to end, and whether this span ended without its usage, which it then still owes.
    is_joined = is_owed = False
    has_inner_usage = False

    def __init__(self, operation: str, span: Span, scope: Scope, around: "Seat | None", host: "Seat | None") -> None:
        self.operation = operation
        self.span = span
        self.scope = scope
        self.around = around
        #: The seat of the layer that owns the span.
        self.owner: Seat | None = host and (host.owner or host)
        self.is_muted = bool(host and host.is_muted)
        #: The spans that were started together, before any of their requests. Empty for one on its own.
        self.batch: list[Seat] = []
        #: The last message, which tells a batch's requests apart.
        self.hint: str | None = None
        #: The span that was current outside this one.
        self.outside: Span | None = None
        # Popping this lets exactly one thread take the seat.
        self._vacancy = [True]
        self._open_requests: set[int] = set()

    def take(self, hint: str | None) -> "Seat | None":
        for seat in sorted(self.batch, key=lambda each: each.hint != hint) or [self]:
            try:
                if seat.is_expecting and seat._vacancy.pop():
                    return seat
            except IndexError:
                continue
        return None

    @property
    def is_vacant(self) -> bool:
        return bool(self._vacancy)

    def vacate(self) -> None:
        """The request was rejected, and the span's owner may try again."""
        self._vacancy.append(True)

    def has_blocks_of(self, scope: Scope) -> bool:
        """If not, a block was opened in between, which must hear and guard the request."""
        ours = {block.origin for block in self.scope.blocks}
        return scope is self.scope or all(block.origin in ours for block in scope.live_blocks())

    def request_began(self, key: int) -> None:
        self._open_requests.add(key)

    def request_ended(self, key: int, *, has_usage: bool) -> None:
        self._open_requests.discard(key)
        seat: Seat | None = self
        while seat and has_usage:
            for member in seat.batch or [seat]:
                member.has_inner_usage = member.has_inner_usage or member.operation == self.operation
            seat = seat.around

    def settle(self, own: LlmCompletion, *, is_cut_short: bool) -> LlmCompletion:
        """What the span reports: its owner's reply, with the bill of the layer nearest the wire."""
        self.has_ended, self.is_expecting = True, False
        wire, self.reply, self.hint = self.reply, None, None
        if wire:
            said = own if own.message.content or own.message.tool_requests else wire
            changes = {name: getattr(own, name) or getattr(wire, name) for name in _OFTEN_LEFT_OUT}
            changes |= {name: getattr(own if getattr(wire, name) is None else wire, name) for name in _BILL}
            if self.has_inner_usage and not _is_whole(wire.token_usage):
                changes.update(token_usage=wire.token_usage, reported_cost=wire.reported_cost)
            elif _is_whole(own.token_usage) and not _is_whole(wire.token_usage):
                changes.update(token_usage=own.token_usage)
            return said._with(**changes)
        if self.is_joined and not (is_cut_short and own.token_usage):
            self.is_owed = True
            if self.around:
                self.around.request_ended(0, has_usage=True)
            reason = own.finish_reason if is_cut_short else "in_progress"
            return own._with(token_usage=None, reported_cost=None, finish_reason=reason)
        if self.has_inner_usage or (self._open_requests and not self.is_joined):
            return own._with(token_usage=TokenUsage(0, 0), reported_cost=None)
        return own


def _is_whole(usage: TokenUsage | None) -> bool:
    return usage is not None and usage.total_tokens is not None


def seat_here(operation: str | None = None) -> Seat | None:
    """That of the innermost model span, of this operation, which is still expecting requests."""
    seat: Seat | None = seat_var.get()
    while seat:
        if operation in (None, seat.operation) and any(each.is_expecting for each in seat.batch or [seat]):
            break
        seat = seat.around
    return seat
