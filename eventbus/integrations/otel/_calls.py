"""Exports each paid call, its usage and its cost, once."""

from collections.abc import Sequence

from eventbus import EndSpanEvent, StartSpanEvent
from eventbus._spend.calls import BilledCall, Biller, CallCost, CallState
from eventbus._spend.prices import Prices
from eventbus.integrations.otel._conventions import COUNTS, MODEL, OPERATION, STREAM, USAGE, Attributes, Description
from eventbus.integrations.otel._counters import Counting
from eventbus.integrations.otel._metrics import ModelMetrics


class Settlements:
    def __init__(self, metrics: ModelMetrics, counting: Counting, prices: Prices) -> None:
        self._metrics, self._counting = metrics, counting
        self._biller = Biller(prices)

    def open(self, start: StartSpanEvent, description: Description) -> Description:
        """Return what the call's span should say at its start."""
        return _named(self._biller.open(start), description)

    def close(self, end: EndSpanEvent, ending: Description, times: Sequence[int]) -> tuple[BilledCall, Description]:
        """Record the call's metrics, and return what its span should say. `times` are those of its start and chunks."""
        attributes = ending.attributes
        call, bill = self._biller.close(end)
        if call.state is CallState.REFUSED:
            return call, ending
        if call.state is CallState.COVERED or call.corrects:
            _keep_only_the_usage_of(bill, attributes)
        if bill:
            _add_cost(bill, attributes)
        is_timed = not (call.is_withdrawn or call.is_afterwards)
        if self._metrics.is_on:
            self._metrics.record_call(attributes, end.duration_ns if is_timed else None, times if is_timed else ())
            if bill:
                self._counting.count_bill(bill, attributes)
        if not is_timed:
            return call, _named(call, ending)
        if len(times) > 1:
            attributes[STREAM] = True
            attributes["gen_ai.response.time_to_first_chunk"] = max(times[1] - times[0], 0) / 1e9
        return call, ending


def _named(call: BilledCall, description: Description) -> Description:
    """Back ends count calls by the operation, which cannot be taken off a span once it has started."""
    role = "wrapper" if call.is_withdrawn else "late_usage" if call.completes else None
    if role is None:
        return description
    attributes = description.attributes
    changes = {OPERATION: role, "eventbus.operation": attributes[OPERATION]}
    return Description(f"{role} {attributes.get(MODEL, '')}".strip(), description.kind, attributes | changes)


def _keep_only_the_usage_of(bill: CallCost | None, attributes: Attributes) -> None:
    """Another span has the rest."""
    for ours, theirs in COUNTS.items():
        if attributes.pop(USAGE + theirs, None) is not None and bill and bill.usage:
            attributes[USAGE + theirs] = getattr(bill.usage, ours)


def _add_cost(bill: CallCost, attributes: Attributes) -> None:
    if bill.cost is not None:
        attributes["eventbus.cost"] = float(bill.cost)
    if bill.is_partial:
        attributes["eventbus.cost_is_partial"] = True
