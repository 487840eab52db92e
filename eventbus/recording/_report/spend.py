"""What a run and each of its spans cost, as numbers."""

from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from eventbus import ChargeEvent, Event, JobLostEvent, paid_call
from eventbus._spend.prices import Prices, to_decimal, to_units
from eventbus._spend.stats import RunStats
from eventbus._spend.totals import Totals
from eventbus.recording._report.tree import Node, Run, in_order_heard


class Spend(NamedTuple):
    """Unknown is None, never 0."""

    cost: Decimal | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    #: Some call is not in `cost`, or only a part of it is.
    is_partial: bool = False

    def plus(self, other: "Spend") -> "Spend":
        costs = [to_units(cost) for cost in (self.cost, other.cost) if cost is not None]
        return Spend(
            to_decimal(sum(costs)) if costs else None,
            _known_sum(self.input_tokens, other.input_tokens),
            _known_sum(self.output_tokens, other.output_tokens),
            self.is_partial or other.is_partial,
        )


def _known_sum(one: int | None, other: int | None) -> int | None:
    return one if other is None else (one or 0) + other


def totals_of(events: Iterable[Event], prices: Prices) -> RunStats:
    """The totals that a live listener had. It heard the events in order, and the starts say what replaces what."""
    stats = RunStats(prices=prices)
    for event in sorted(events, key=in_order_heard):
        stats(event)
    return stats


def is_spending(event: Event) -> bool:
    return isinstance(event, ChargeEvent | JobLostEvent) or paid_call(event) is not None


def spending(events: Iterable[Event]) -> list[Event]:
    return list(filter(is_spending, events))


def spend_of(totals: Totals, is_cut: bool = False) -> Spend:
    gaps = totals.calls_missing_price + totals.calls_partly_priced + unfinished_calls(totals)
    return Spend(totals.cost, totals.usage.input_tokens, totals.usage.output_tokens, gaps > 0 or is_cut)


def unfinished_calls(totals: Totals) -> int:
    return totals.llm_calls.unfinished + totals.model_calls.unfinished


def run_spend(run: Run, prices: Prices) -> Spend:
    return spend_of(totals_of(spending(run.events), prices), run.is_cut)


def own_spend(node: Node, prices: Prices) -> Spend:
    """Without its children's, so that the nodes of a run add up to it."""
    is_own = node.is_span or node.end or isinstance(node.start, ChargeEvent | JobLostEvent)
    if not (is_own and (events := spending(node.events))):
        return Spend()
    totals = totals_of(events, prices)
    return Spend() if node.is_covered and totals.calls_missing_usage else spend_of(totals)


def spend_by_node(run: Run, prices: Prices) -> dict[Node, Spend]:
    """Each node's, with everything inside it."""
    spends: dict[Node, Spend] = {}
    nothing = Spend()
    for node in reversed(run.nodes):
        spend = own_spend(node, prices)
        for child in node.children:
            if spends[child] != nothing:
                spend = spend.plus(spends[child])
        spends[node] = spend
    return spends
