"""The one reading of paid calls' events, and the bills that come of it. Totals, limits and exporters apply it."""

import enum
from collections.abc import Callable, Hashable, Iterable
from decimal import Decimal
from typing import Any, Generic, NamedTuple, TypeVar, cast

import attrs

import eventbus
from eventbus import ChargeEvent, EndSpanEvent, Event, PaidCall, Span, StartSpanEvent, TokenUsage, paid_call
from eventbus._records.masking.exceptions import is_rejection
from eventbus._spend.prices import Cost, Prices, price_list, to_decimal, to_units
from eventbus._support.bounded import Bounded
from eventbus._support.fork import new_lock
from eventbus._text import USAGE_FIELDS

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
    #: A recording gave the answer, so the call was never made.
    REPLAYED = enum.auto()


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
    #: For a limit: what it expects the call to come to, and what it counts in place of a bill that the call lacks.
    estimate: Any = None
    stand_in: Any = None

    def __init__(self, call_id: str, bill: PaidCall) -> None:
        #: The span's id, or the event's for a call that was recorded by hand.
        self.id = call_id
        self.bill = bill

    @property
    def tokens(self) -> int:
        """The tokens that are known."""
        usage = self.bill.token_usage
        return (usage.input_tokens or 0) + (usage.output_tokens or 0) if usage else 0

    @property
    def has_no_bill(self) -> bool:
        """Whether the call was never made, or its whole bill is another span's, a fee for each call included."""
        if self.state is CallState.COVERED:
            return self.bill.token_usage is None and self.bill.reported_cost is None
        return self.state is CallState.REFUSED or self.state is CallState.REPLAYED


_bill_of = cast("Callable[[Event], PaidCall]", paid_call)


def _id_of(event: StartSpanEvent | EndSpanEvent) -> str:
    return event.span.span_id if event.owns_span and event.span else event.event_id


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
        call: CallEntry[_Note] = CallEntry(_id_of(start), _bill_of(start))
        if not start._refusable:
            call.is_afterwards, call.completes = True, start.replaces
        elif start.replaces and (outer := self._open.get(start.replaces)) and not outer.is_withdrawn:
            outer.is_withdrawn = outer.is_covered = True
            call.withdraws = outer
        if start.owns_span and start.span:
            self._open.add(call.id, call)
        return call

    def close(self, end: Any) -> CallEntry[_Note]:
        """Hear an end, and return its call in its final state."""
        call_id, bill = _id_of(end), _bill_of(end)
        call = self._open.pop(call_id, None) or CallEntry(call_id, bill)
        call.bill, call.withdraws = bill, None
        usage = call.bill.token_usage
        if end.refused:
            call.state = CallState.REFUSED
        elif end.replayed:
            call.state, call.bill = CallState.REPLAYED, PaidCall(call.bill.operation, call.bill.model)
        elif call.is_covered and not call.tokens:
            call.state = CallState.COVERED
        elif usage and usage.total_tokens is not None:
            call.state = CallState.SETTLED
        else:
            self._leave_gap(call, end)
        if call.completes and not end.refused:
            call.corrects = self._correct(call.completes)
        return call

    def _leave_gap(self, call: CallEntry[_Note], end: Any) -> None:
        call.state = CallState.UNBILLED
        call.was_rejected = end.outcome == "error" and not call.tokens and is_rejection(end.exception)
        call.is_pending = getattr(getattr(end, "completion", None), "finish_reason", None) in ("queued", "in_progress")
        if call.bill.operation == "abandoned_attempt" and end.span:
            call.retried_as = self._open.get(end.span.parent_span_id)
        elif end.owns_span and not call.was_rejected and (call.is_pending or end.outcome != "ok" or call.estimate):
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


@attrs.frozen(kw_only=True)
class CallCost:
    """What one paid call, or one charge, added to the spend. It holds no content."""

    #: The id is the same wherever the call is heard or replayed, so it is safe as an idempotency key.
    id: str
    #: When the call ended, in nanoseconds since 1970.
    timestamp: int
    span: Span | None
    #: "chat", "embeddings" and so on, or "charge".
    operation: str
    #: The model that was asked for, or a charge's name.
    model: str
    provider: str | None = None
    usage: TokenUsage | None = None
    #: US dollars, or None if the usage or the price is unknown.
    cost: Decimal | None
    #: Whether `cost` lacks some or all of what the provider bills.
    is_partial: bool = False
    #: For late spend, the id of the call that ended without it. That call's usage and cost are not repeated here.
    completes: str | None = None


class _Billed(NamedTuple):
    """All that has been billed for a call, which late spend must not repeat."""

    usage: TokenUsage | None
    cost: Cost | None


BilledCall = CallEntry[_Billed]


class Biller:
    """Turns what a `CallReader` says into bills. It is safe to call from many threads."""

    def __init__(self, prices: Prices) -> None:
        self._prices = price_list(prices)
        self._reader: CallReader[_Billed] = CallReader()
        self._lock = new_lock()

    def open(self, start: StartSpanEvent) -> BilledCall:
        with self._lock:
            return self._reader.open(start)

    def close(self, end: EndSpanEvent) -> tuple[BilledCall, CallCost | None]:
        """Return the call, and its bill unless it was not paid for or another span has that."""
        # The price is found outside the lock, because the first one loads a library.
        cost = self._prices.cost_at(end)
        with self._lock:
            call = self._reader.close(end)
            call.note = _Billed(usage := call.bill.token_usage, cost)
        is_unpaid = call.was_rejected or call.state is CallState.COVERED
        if call.has_no_bill or (is_unpaid and not (cost and cost.units)):
            return call, None
        is_partial = cost is None or cost.is_partial
        if call.corrects and (before := call.corrects.note):
            usage = _usage_beyond(usage, before.usage) if usage and before.usage else usage
            cost = Cost((cost.units if cost else 0) - before.cost.units, is_partial) if before.cost else cost
        return call, CallCost(
            id=call.id,
            timestamp=end.timestamp,
            span=end.span,
            operation=call.bill.operation,
            model=call.bill.model.model_id,
            provider=call.bill.model.provider,
            usage=usage,
            cost=to_decimal(cost.units) if cost else None,
            is_partial=is_partial,
            completes=call.completes,
        )


def bill_for_charge(charge: ChargeEvent) -> CallCost:
    name, cost = charge.name or "charge", to_decimal(to_units(charge.cost))
    envelope: dict[str, Any] = {"id": charge.event_id, "timestamp": charge.timestamp, "span": charge.span}
    return CallCost(operation="charge", model=name, cost=cost, **envelope)


def _usage_beyond(whole: TokenUsage, part: TokenUsage) -> TokenUsage:
    def rest(count: Any, given: Any) -> Any:
        return count and max(count - (given or 0), 0)

    counts = {name: rest(getattr(whole, name), getattr(part, name)) for name in USAGE_FIELDS}
    details = {name: rest(count, part.details.get(name)) for name, count in whole.details.items()}
    return TokenUsage(**counts, details=details)


class CostListener(eventbus.EventListener):
    """Calls `function` once with a `CallCost` for each paid call or charge. Their costs add up to `RunStats.cost`.

    `prices` are as for `RunStats`. An async function needs `async with register_event_listeners(...)`.
    """

    event_classes = SPEND_EVENTS
    _hears_once = _outlasts_block = True

    def __init__(self, function: Callable[[CallCost], object], *, prices: Prices = None) -> None:
        if not callable(function):
            raise TypeError(f"CostListener takes a function of one CallCost, not {type(function).__name__}")
        self._function = function
        self._biller = Biller(prices)

    def __call__(self, event: Event) -> object:
        bill = None
        if isinstance(event, ChargeEvent):
            bill = bill_for_charge(event)
        elif isinstance(event, StartSpanEvent) and paid_call(event):
            self._biller.open(event)
        elif isinstance(event, EndSpanEvent) and paid_call(event):
            _, bill = self._biller.close(event)
        return self._function(bill) if bill else None


def value_under(prefix: str, own_tags: Iterable[str], run_tags: Iterable[str]) -> str | None:
    """The span's innermost value, so that a job for several tenants is split among them, or else the run's only one."""
    values = _after(prefix, own_tags)[-1:] or _after(prefix, run_tags)
    return values[0] if len(values) == 1 else None


def _after(prefix: str, tags: Iterable[str]) -> list[str]:
    return [tag.removeprefix(prefix) for tag in tags if tag.startswith(prefix)]
