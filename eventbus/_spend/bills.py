"""One bill for each paid call and each charge."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import attrs

import eventbus
from eventbus import ChargeEvent, EndSpanEvent, Event, EventListener, Span, StartSpanEvent, TokenUsage
from eventbus._core.local import current_delivery
from eventbus._spend.calls import SPEND_EVENTS, CallEntry, CallReader, CallState
from eventbus._spend.money import Cost, to_decimal, to_units
from eventbus._spend.prices import Prices, price_list
from eventbus._support.fork import new_lock
from eventbus._text.terminal import USAGE_FIELDS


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
        if call.state is CallState.REFUSED or (is_unpaid and not (cost and cost.units)):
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
            cost=_signed_dollars(cost.units) if cost else None,
            is_partial=is_partial,
            completes=call.completes,
        )


def bill_for_charge(charge: ChargeEvent) -> CallCost:
    name, cost = charge.name or "charge", to_decimal(to_units(charge.cost))
    return CallCost(
        id=charge.event_id, timestamp=charge.timestamp, span=charge.span, operation="charge", model=name, cost=cost
    )


def _signed_dollars(units: int) -> Decimal:
    return to_decimal(units) if units >= 0 else to_decimal(-units).copy_negate()


def _usage_beyond(whole: TokenUsage, part: TokenUsage) -> TokenUsage:
    def rest(count: Any, given: Any) -> Any:
        return count and max(count - (given or 0), 0)

    counts = {name: rest(getattr(whole, name), getattr(part, name)) for name in USAGE_FIELDS}
    details = {name: rest(count, part.details.get(name)) for name, count in whole.details.items()}
    return TokenUsage(**counts, details=details)


class CostListener(EventListener):
    """Calls `function` once with a `CallCost` for each paid call or charge. Their costs add up to `RunStats.cost`.

    `prices` are as for `RunStats`. An async function needs `async with register_event_listeners(...)`.
    """

    event_classes = SPEND_EVENTS

    def __init__(self, function: Callable[[CallCost], object], *, prices: Prices = None) -> None:
        if not callable(function):
            raise TypeError(f"CostListener takes a function of one CallCost, not {type(function).__name__}")
        self._function = function
        self._biller = Biller(prices)

    def __call__(self, event: Event) -> object:
        bill = None
        if self._has_just_heard(event):
            pass
        elif isinstance(event, ChargeEvent):
            bill = bill_for_charge(event)
        elif isinstance(event, StartSpanEvent) and eventbus.paid_call(event):
            self._biller.open(event)
        elif isinstance(event, EndSpanEvent) and eventbus.paid_call(event):
            _, bill = self._biller.close(event)
        return self._function(bill) if bill else None

    def _has_just_heard(self, event: Event) -> bool:
        """A listener that is in two blocks gets each event twice in one delivery."""
        delivery = current_delivery()
        if delivery.event is not event:
            return False
        notes = delivery.notes = delivery.notes or {}
        was_heard, notes[id(self)] = id(self) in notes, True
        return was_heard
