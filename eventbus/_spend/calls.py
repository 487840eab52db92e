"""The one reading of paid calls' events. Totals, limits and exporters only apply what it says."""

import enum
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

import eventbus
from eventbus import EndSpanEvent, PaidCall, paid_call
from eventbus._records.masking.exceptions import is_rejection
from eventbus._support.bounded import Bounded

_Note = TypeVar("_Note")
#: What a listener must hear to know all spend.
SPEND_EVENTS = (
    eventbus.LlmGenerationRequestEvent,
    eventbus.LlmGenerationResponseEvent,
    eventbus.ModelCallStartEvent,
    eventbus.ModelCallEndEvent,
    eventbus.ChargeEvent,
)


class CallState(enum.Enum):
    OPEN = enum.auto()
    #: A guard stopped the call, so it was never made.
    REFUSED = enum.auto()
    #: The call ended with its whole usage.
    SETTLED = enum.auto()
    #: The call ended without its whole usage, which leaves a gap in the totals.
    UNBILLED = enum.auto()
    #: The span ended without usage, and leaves no gap, because another span reports that usage.
    COVERED = enum.auto()
    #: The call was unbilled until late spend gave its usage. Whatever its own end added is taken back.
    CORRECTED = enum.auto()


class CallEntry(Generic[_Note]):
    """What is known of one paid call. It holds no content."""

    state = CallState.OPEN
    #: Whatever the reader's owner keeps about the call.
    note: _Note | None = None
    #: The call's request has a span of its own, so this span does not count as a call.
    is_withdrawn = False
    #: Another span reports the usage: that of the request, or one for late spend.
    is_covered = False
    #: The spend was learned of afterwards, so no guard can refuse it.
    is_afterwards = False
    #: For late spend, the id of the span that ended without it.
    completes: str | None = None
    #: Set when the call opens: the span around it, which this call has withdrawn.
    withdraws: "CallEntry[_Note] | None" = None
    #: Set when late spend ends: the unbilled call that it has corrected.
    corrects: "CallEntry[_Note] | None" = None
    #: Set when an abandoned attempt ends: the call that tried again.
    retried_as: "CallEntry[_Note] | None" = None
    #: Set when the call ends unbilled: the provider turned it down or never got it, so it is known to be free.
    was_rejected = False
    #: Set when the call ends unbilled: it goes on after its span, as a background response does.
    is_pending = False

    def __init__(self, call_id: str, bill: PaidCall) -> None:
        #: The span's id, or the event's for a call that was recorded by hand.
        self.id = call_id
        self.bill = bill

    @property
    def tokens(self) -> int:
        """The tokens that are known."""
        usage = self.bill.token_usage
        return (usage.input_tokens or 0) + (usage.output_tokens or 0) if usage else 0


class CallReader(Generic[_Note]):
    """Hears the starts and ends of paid calls, in order. Its owner does the locking.

    Readers that are given one `unbilled` table and one `group` can correct each other's calls.
    """

    def __init__(self, unbilled: Bounded[CallEntry[_Note]] | None = None, group: Hashable = None) -> None:
        self._open: Bounded[CallEntry[_Note]] = Bounded()
        self._unbilled = unbilled
        self._group = group

    def find(self, span_id: str | None) -> CallEntry[_Note] | None:
        """The open call of this span."""
        return self._open.get(span_id)

    def open(self, start: Any) -> CallEntry[_Note]:
        """Hear a start. One that was recorded by hand is not remembered, as nothing ties it to an end."""
        call = self._new_entry(start)
        if not start._refusable:
            call.is_afterwards, call.completes = True, start.replaces
        elif start.replaces and (outer := self._open.get(start.replaces)) and not outer.is_withdrawn:
            outer.is_withdrawn = outer.is_covered = True
            call.withdraws = outer
        if start.owns_span and start.span:
            self._open.add(call.id, call)
        return call

    def close(self, end: EndSpanEvent) -> CallEntry[_Note]:
        """Hear an end, and return its call in its final state."""
        heard = self._new_entry(end)
        call = self._open.pop(heard.id, heard)
        call.bill, call.withdraws = heard.bill, None
        usage = call.bill.token_usage
        if end.refused:
            call.state = CallState.REFUSED
        elif call.is_covered and not call.tokens:
            call.state = CallState.COVERED
        elif usage and usage.total_tokens is not None:
            call.state = CallState.SETTLED
        else:
            self._leave_gap(call, end)
        if call.completes and not end.refused:
            call.corrects = self._correct(call.completes)
        return call

    def _new_entry(self, event: Any) -> CallEntry[_Note]:
        bill = paid_call(event)
        assert bill is not None
        return CallEntry(event.span.span_id if event.owns_span and event.span else event.event_id, bill)

    def _leave_gap(self, call: CallEntry[_Note], end: Any) -> None:
        call.state = CallState.UNBILLED
        call.was_rejected = end.outcome == "error" and not call.tokens and is_rejection(end.exception)
        call.is_pending = getattr(getattr(end, "completion", None), "finish_reason", None) in ("queued", "in_progress")
        if call.bill.operation == "abandoned_attempt" and end.span:
            call.retried_as = self._open.get(end.span.parent_span_id)
        elif end.owns_span and not call.was_rejected and (call.is_pending or end.outcome != "ok"):
            if self._unbilled is None:  # most readers never need one
                self._unbilled = Bounded(limit=1000)
            self._unbilled.add((self._group, call.id), call)

    def _correct(self, span_id: str) -> CallEntry[_Note] | None:
        if still_open := self._open.get(span_id):
            still_open.is_covered = True
        elif self._unbilled and (earlier := self._unbilled.pop((self._group, span_id), None)):
            earlier.state, earlier.is_covered = CallState.CORRECTED, True
            return earlier
        return None
